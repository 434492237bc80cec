// The expression's colours, and errors at their place in it.

import { byId, html } from "./dom.js";
import { highlighted } from "./highlight.js";

const textarea = byId("form").elements.expr;

/** The service counts characters, where a string's indices count UTF-16 units. */
function rangeOf({ line, column }) {
  const lines = textarea.value.split("\n");
  const characters = [...(lines[line - 1] ?? "")].slice(0, column - 1);
  const start = [...lines.slice(0, line - 1), characters.join("")].join("\n").length;
  const word = textarea.value.slice(start).match(/^(?:\p{XID_Continue}+|.)/u)?.[0] ?? "";
  return [start, start + word.length];
}

export function paintEditor(range) {
  const text = textarea.value;
  const [start, end] = range ?? [text.length, text.length];
  byId("backdrop").replaceChildren(
    highlighted(text.slice(0, start)),
    range ? html("mark", {}, text.slice(start, end) || " ") : "",
    highlighted(text.slice(end)),
    "\n", // Or a last, empty line would have no height.
  );
}

export function showError(problem) {
  const box = byId("error");
  const range = problem?.line && rangeOf(problem);
  box.hidden = !problem;
  box.replaceChildren(problem?.message ?? "");
  textarea.ariaInvalid = Boolean(range);
  paintEditor(range || undefined);
  if (!range) return;
  const jump = html("button", { type: "button", class: "small" }, "Go to the error");
  jump.addEventListener("click", () => {
    textarea.focus();
    textarea.setSelectionRange(...range);
  });
  box.append(jump);
}
