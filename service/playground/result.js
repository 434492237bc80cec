// A run's answer: where it ran, its values, and a plot for a function of one input.

import { byId, html, timingFacts } from "./dom.js";
import { drawPlot } from "./plot.js";

const EDGE_ITEMS = 3;
const MOST_SHOWN = 128;
// Enough digits to tell any two values apart.
const DIGITS = { bfloat16: 4, float16: 5, float32: 9, complex64: 9 };

/** Integers past 2^53 are kept as their text. */
export const parseAnswer = (text) => JSON.parse(text.replace(/(?<=[[,:])-?\d{16,}(?=[,\]}])/g, '"$&"'));

function numberText(value, dtype) {
  if (Array.isArray(value)) {
    const [real, imaginary] = value.map((part) => numberText(part, dtype));
    return `${real}${imaginary.startsWith("-") ? "" : "+"}${imaginary}j`;
  }
  if (Object.is(value, -0)) return "-0";
  if (typeof value !== "number" || !DIGITS[dtype]) return String(value);
  let digits = 1;
  while (digits < DIGITS[dtype] && Math.fround(value.toPrecision(digits)) !== value) digits++;
  return String(+value.toPrecision(digits));
}

/** A row to a line, with the middle of a large tensor left out. */
function tensorText({ dtype, shape, data }) {
  const isLarge = shape.reduce((product, size) => product * (size || 1), 1) > MOST_SHOWN;
  const show = (items, depth) => {
    if (depth === shape.length) return numberText(items, dtype);
    const isCut = isLarge && items.length > 2 * EDGE_ITEMS;
    const kept = isCut ? [...items.slice(0, EDGE_ITEMS), null, ...items.slice(-EDGE_ITEMS)] : items;
    const parts = kept.map((item) => (item === null ? "…" : show(item, depth + 1)));
    return `[${parts.join(depth < shape.length - 1 ? `,\n${" ".repeat(depth + 1)}` : ", ")}]`;
  };
  return show(data, 0);
}

const asNumber = (value) => Number(String(value).replace(/^true$/, 1).replace(/^false$/, 0));

function plot(inputs, outputs) {
  const varying = inputs.filter(({ data }) => data.some((value) => value !== data[0]));
  const isReal = ({ dtype }) => !dtype.startsWith("complex");
  const [input] = varying;
  const curves = outputs.filter((one) => isReal(one) && String(one.shape) === String(input?.shape));
  byId("plot").hidden = varying.length !== 1 || !isReal(input) || !curves.length;
  if (byId("plot").hidden) return;
  const series = curves.map(({ dtype, data }) => {
    const values = data.flat(Infinity);
    return { ys: values.map(asNumber), text: (index) => numberText(values[index], dtype) };
  });
  drawPlot(byId("plot"), input.name, input.data.map(asNumber), series);
}

export function showResult(answer, inputs) {
  byId("result").hidden = false;
  const device = `${answer.device.toUpperCase()}${answer.worker === "local" ? "" : ` ${answer.worker}`}`;
  const timings_ms = { run: answer.timings_ms.run };
  byId("run-facts").replaceChildren(html("b", {}, device), ...timingFacts({ ...answer, timings_ms }));
  const block = (title, text) =>
    html("div", {}, html("h3", {}, title), html("pre", { tabindex: 0, role: "region", "aria-label": title }, text));
  const title = ({ dtype, shape }, index) =>
    `Output${answer.outputs.length > 1 ? ` ${index}` : ""}: ${dtype} [${shape.join(", ")}]`;
  byId("values").replaceChildren(...answer.outputs.map((one, i) => block(title(one, i), tensorText(one))));
  plot(inputs, answer.outputs);
}
