// A run's answer: where it ran, its values, and their pictures.

import { byId, html, timingFacts } from "./dom.js";
import { heatMap } from "./heatmap.js";
import { plotFigure } from "./plot.js";
import { sizeOf } from "./samples.js";
import { saveFile } from "./share.js";
import { asNumber, csvText, flatValues, numberText, tensorText } from "./tensors.js";

const MOST_SHOWN = 128;
const MOST_EXPANDED = 2 ** 16; // More text than this makes the page slow.

const longAxes = ({ shape }) => (shape.includes(0) ? 0 : shape.filter((size) => size > 1).length);
const isCurve = (tensor) => longAxes(tensor) === 1 && !tensor.dtype.startsWith("complex");

/** What to plot vectors of this length against, if anything: the one input that varies, or else their index. */
function abscissa(inputs, length, isElementwise) {
  const varying = inputs.filter(({ data }) => data.some((value) => value !== data[0]));
  const [input] = varying;
  if (varying.length === 1 && isCurve(input) && input.data.length === length) {
    const xs = input.data.map(asNumber);
    const isSorted = xs.every((x, i) => !(x < xs[i - 1]));
    if (isElementwise || isSorted) return { name: input.name, xs, text: (i) => input.data[i] };
  }
  return isElementwise ? undefined : { name: "index", xs: [...Array(length).keys()], text: String };
}

/** The vectors of each length share a plot. */
function plot(inputs, outputs, plan) {
  const series = outputs.filter(isCurve).map((output, index) => {
    const values = flatValues(output);
    return { name: output.name, index, ys: values.map(asNumber), text: (i) => numberText(values[i], output.dtype) };
  });
  const isElementwise = plan.outputs.every(({ shape }) => !shape);
  const figures = [...Map.groupBy(series, ({ ys }) => ys.length)].flatMap(([length, alike]) => {
    const across = abscissa(inputs, length, isElementwise);
    return across ? [plotFigure(byId("result").clientWidth, across, alike, { hasLegend: outputs.length > 1 })] : [];
  });
  byId("plot").hidden = !figures.length;
  byId("plot").replaceChildren(...figures);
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
