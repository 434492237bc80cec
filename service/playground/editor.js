// The expression's colours, the mark at an error, and the keys that indent.

import { byId, html } from "./dom.js";
import { highlightPython } from "./highlight.js";

const INDENT = "    ";
const textarea = byId("form").elements.expr;

/** The indices of the word at an error. The service counts characters, and they count UTF-16 units. */
export function rangeOf({ line, column }) {
  const lines = textarea.value.split("\n");
  const characters = [...(lines[line - 1] ?? "")].slice(0, column - 1);
  const start = [...lines.slice(0, line - 1), characters.join("")].join("\n").length;
  const word = textarea.value.slice(start).match(/^(?:\p{XID_Continue}+|.)/u)?.[0] ?? "";
  return [start, start + word.length];
}

export function paintEditor(range) {
  const text = textarea.value;
  const [start, end] = range ?? [text.length, text.length];
  textarea.parentElement.classList.toggle("indented", /^[ \t]+\S/m.test(text));
  byId("backdrop").replaceChildren(
    highlightPython(text.slice(0, start)),
    range ? html("mark", {}, text.slice(start, end) || " ") : "",
    highlightPython(text.slice(end)),
    "\n", // Without this, an empty last line would have no height.
  );
}

export function select(start, end) {
  textarea.focus();
  textarea.setSelectionRange(start, end);
}

/** Edits through the browser's own command, as Undo can take back no other edit. */
function replace(start, end, text) {
  select(start, end);
  document.execCommand(text ? "insertText" : "delete", false, text);
}

/** The selection, where its first line starts, and that line's text before it. */
function caret() {
  const { value, selectionStart: start, selectionEnd: end } = textarea;
  const lineStart = value.slice(0, start).lastIndexOf("\n") + 1;
  return { start, end, lineStart, before: value.slice(lineStart, start) };
}

const dedented = (lines) => lines.replace(/^(?: {1,4}|\t)/gm, "");

function breakLine() {
  const { start, end, before } = caret();
  const code = before.replace(/#.*/, "").trim();
  let indent = before.match(/^[ \t]*/)[0];
  if (/[:([]$/.test(code)) indent += indent.includes("\t") ? "\t" : INDENT;
  else if (/^return\b/.test(code)) indent = dedented(indent);
  replace(start, end, `\n${indent}`);
  return true;
}

function deleteIndent() {
  const { start, end, before } = caret();
  if (start !== end || !/^ +$/.test(before)) return false;
  replace(start - (before.length % INDENT.length || INDENT.length), end, "");
  return true;
}

/** Indents or outdents. It gives false if there is nothing to shift, so that Tab moves the focus. */
function shiftLines(isOutward) {
  const { start, end, lineStart, before } = caret();
  const { value } = textarea;
  const isBlock = value.slice(start, end).includes("\n");
  if (!isOutward && !isBlock) {
    if (before.trim() || lineStart === 0) return false;
    replace(start, start, INDENT.slice(before.length % INDENT.length));
    return true;
  }
  const linesEnd = `${value}\n`.indexOf("\n", isBlock ? end - 1 : end);
  const lines = value.slice(lineStart, linesEnd);
  const shifted = isOutward ? dedented(lines) : lines.replace(/^(?=.)/gm, INDENT);
  if (shifted === lines) return false;
  replace(lineStart, linesEnd, shifted);
  const moved = Math.max(lineStart, start + shifted.length - lines.length);
  if (isBlock) select(lineStart, lineStart + shifted.length);
  else select(moved, moved);
  return true;
}

// Someone who is only tabbing through the page, or has pressed Escape, is never held here.
let isEditing = false;
textarea.addEventListener("blur", () => (isEditing = false));
textarea.addEventListener("click", () => (isEditing = true));
textarea.addEventListener("keydown", (event) => {
  if (event.key === "Tab") {
    const isPlain = !(event.ctrlKey || event.altKey || event.metaKey);
    if (isEditing && isPlain && shiftLines(event.shiftKey)) event.preventDefault();
  } else if (event.key !== "Shift") {
    isEditing = event.key !== "Escape";
  }
});
// Phones' keyboards send no keydown for these keys.
textarea.addEventListener("beforeinput", (event) => {
  const edit = { insertLineBreak: breakLine, deleteContentBackward: deleteIndent }[event.inputType];
  if (event.cancelable && edit?.()) event.preventDefault();
});
