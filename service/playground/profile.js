// A run's profile: a bar and a time beside each line of the expression, and a table of the kernels.

import { byId, html, milliseconds } from "./dom.js";

const gutter = byId("line-times");
const table = byId("profile");

const totalMs = (kernels) => kernels.reduce((sum, { ms }) => sum + ms, 0);
const linesOf = ({ sources }) => [...new Set(sources.flatMap(({ line }) => line ?? []))];

function withBar(node, share) {
  node.style.setProperty("--share", `${100 * share}%`);
  return node;
}

/** A line's row of the gutter. It holds the line's text, unseen, so that it wraps as the editor does. */
function lineRow(text, kernels, wholeMs) {
  const time = withBar(html("b", {}, milliseconds(totalMs(kernels))), totalMs(kernels) / wholeMs);
  return html("div", {}, html("span", {}, kernels.length ? time : ""), html("code", {}, text || " "));
}

function pointAt(lines) {
  [...gutter.children].forEach((row, at) => row.classList.toggle("pointed", lines.includes(at + 1)));
}

function kernelRow(kernel, wholeMs) {
  const lines = linesOf(kernel);
  const row = html(
    "tr",
    { tabindex: 0 },
    html("th", { scope: "row", title: kernel.entry }, kernel.entry.replace(/_[0-9a-f]+$/, "")),
    html("td", {}, lines.join(", ")),
    html("td", {}, kernel.calls.toLocaleString("en")),
    html("td", {}, withBar(html("b", {}, milliseconds(kernel.ms)), kernel.ms / wholeMs)),
  );
  for (const event of ["pointerenter", "focus"]) row.addEventListener(event, () => pointAt(lines));
  for (const event of ["pointerleave", "blur"]) row.addEventListener(event, () => pointAt([]));
  return row;
}

/** Shows a profile or, given none, takes the last one away. */
export function showProfile(kernels, text = "") {
  const wholeMs = totalMs(kernels ?? []) || 1;
  const rowOf = (line, at) => lineRow(line, kernels.filter((one) => linesOf(one).includes(at + 1)), wholeMs);
  gutter.replaceChildren(...(kernels ? text.split("\n").map(rowOf) : []));
  gutter.parentElement.classList.toggle("profiled", Boolean(kernels));
  table.tBodies[0].replaceChildren(...(kernels ?? []).map((kernel) => kernelRow(kernel, wholeMs)));
  table.hidden = !kernels;
}

/** After an edit the times would be beside the wrong lines. Their room stays, so that the text does not jump. */
export const clearLineTimes = () => gutter.replaceChildren();
