// A run's answer: where it ran, its values, and their pictures.

import { byId, html, timingFacts } from "./dom.js";
import { heatMap } from "./heatmap.js";
import { drawPlot } from "./plot.js";
import { sizeOf } from "./samples.js";
import { saveFile } from "./share.js";
import { asNumber, csvText, flatValues, numberText, tensorText } from "./tensors.js";

const MOST_SHOWN = 128;
const MOST_EXPANDED = 2 ** 16; // More text than this makes the page slow.

const longAxes = ({ shape }) => (shape.includes(0) ? 0 : shape.filter((size) => size > 1).length);
const isCurve = (tensor) => longAxes(tensor) === 1 && !tensor.dtype.startsWith("complex");

/** What to plot the vectors against, if anything: the one input that varies, or else their index. */
function abscissa(inputs, vectors, isElementwise) {
  const varying = inputs.filter(({ data }) => data.some((value) => value !== data[0]));
  const [input] = varying;
  if (varying.length === 1 && isCurve(input) && vectors.some(({ shape }) => sizeOf(shape) === input.data.length)) {
    const xs = input.data.map(asNumber);
    const isSorted = xs.every((x, i) => !(x < xs[i - 1]));
    if (isElementwise || isSorted) return { name: input.name, xs, text: (i) => input.data[i] };
  }
  if (isElementwise || !vectors.length) return undefined;
  return { name: "index", xs: [...Array(sizeOf(vectors[0].shape)).keys()], text: String };
}

function plot(inputs, outputs, plan) {
  const vectors = outputs.filter(isCurve);
  const across = abscissa(inputs, vectors, plan.outputs.every(({ shape }) => !shape));
  byId("plot").hidden = !across;
  if (!across) return;
  const series = vectors.filter(({ shape }) => sizeOf(shape) === across.xs.length).map((output) => {
    const values = flatValues(output);
    return { name: output.name, ys: values.map(asNumber), text: (i) => numberText(values[i], output.dtype) };
  });
  drawPlot(byId("plot"), across, series, { hasLegend: outputs.length > 1 });
}

function outputBlock(output) {
  const { name, dtype, shape } = output;
  const title = `${name}: ${dtype} [${shape.join(", ")}]`;
  const items = sizeOf(shape.map((size) => size || 1));
  let isAbridged = items > MOST_SHOWN;
  const about = { tabindex: 0, role: "region", "aria-label": title, class: shape.length > 1 ? "rows" : "" };
  const values = html("pre", about, tensorText(output, isAbridged));

  const expand = html("button", { type: "button", class: "small" }, "Show all");
  expand.hidden = !isAbridged || items > MOST_EXPANDED;
  expand.addEventListener("click", () => {
    isAbridged = !isAbridged;
    expand.textContent = isAbridged ? "Show all" : "Show less";
    values.textContent = tensorText(output, isAbridged);
  });
  const download = html("button", { type: "button", class: "small", "aria-label": `Download ${name} as CSV` }, "CSV");
  download.addEventListener("click", () =>
    saveFile(`${name.toLowerCase().replace(" ", "-")}.csv`, new Blob([csvText(output)], { type: "text/csv" })),
  );
  const heading = html("div", { class: "bar" }, html("h3", {}, title), expand, download);
  return html("div", {}, heading, longAxes(output) > 1 ? heatMap(output, name) : "", values);
}

export function showResult(answer, inputs, plan) {
  byId("result").hidden = false;
  const device = `${answer.device.toUpperCase()}${answer.worker === "local" ? "" : ` ${answer.worker}`}`;
  const timings_ms = { run: answer.timings_ms.run };
  byId("run-facts").replaceChildren(html("b", {}, device), ...timingFacts({ ...answer, timings_ms }));
  const outputs = answer.outputs.map((one, i, all) => ({ ...one, name: all.length > 1 ? `Output ${i}` : "Output" }));
  byId("values").replaceChildren(...outputs.map(outputBlock));
  plot(inputs, outputs, plan);
  byId("run-facts").scrollIntoView({ block: "nearest" }); // Not all of it, which could hide the program.
}
