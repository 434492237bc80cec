// Outputs against an input or their index, as SVG.

import { html, svg } from "./dom.js";

const HEIGHT = 190;
const MARGIN = { left: 46, right: 14, top: 8, bottom: 20 };
const MOST_POINTS = 2000; // A longer curve is drawn by the extremes in each column of pixels.
const FEWEST_FOR_A_LINE = 32;

/** Maps the finite values onto [from, to], and picks round numbers to mark. */
function axis(values, from, to) {
  const finite = values.filter(Number.isFinite);
  let low = finite.reduce((a, b) => Math.min(a, b), finite[0] ?? 0);
  let high = finite.reduce((a, b) => Math.max(a, b), finite[0] ?? 0);
  if (high - low <= Math.max(Math.abs(high) * 1e-12, 1e-300)) {
    const margin = Math.abs(high) / 2 || 1;
    [low, high] = [low - margin, Math.min(high + margin, Number.MAX_VALUE)];
  }
  const halfSpan = high / 2 - low / 2; // The whole span can overflow.
  const power = 10 ** Math.floor(Math.log10(halfSpan / 3));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor * 3 >= halfSpan * 0.999);
  const first = Math.ceil(low / step);
  const ticks = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
  return { ticks, at: (value) => Math.round(10 * (from + ((value / 2 - low / 2) / halfSpan) * (to - from))) / 10 };
}

function tickText(value) {
  const rounded = +value.toPrecision(12);
  const isPlain = rounded === 0 || (Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e5);
  return isPlain ? String(rounded) : rounded.toExponential().replace("+", "");
}

const seriesClass = (index) => `series-${index % 4} dashes-${Math.floor(index / 4) % 3}`;

/** Of the points in each column, the first, the last, the lowest, the highest and one in a gap. */
function extremes(order, ys, columnOf) {
  if (order.length <= MOST_POINTS) return order;
  return [...Map.groupBy(order, columnOf).values()].flatMap((points) => {
    const finite = points.filter((i) => Number.isFinite(ys[i]));
    const furthest = (sign) => finite.reduce((best, i) => (sign * ys[i] > sign * ys[best] ? i : best), finite[0]);
    const kept = [points[0], points.at(-1), furthest(1), furthest(-1), points.find((i) => !Number.isFinite(ys[i]))];
    return points.filter((i) => kept.includes(i));
  });
}

/** Each of `series` has its `name`, the `index` of its colour, its `ys`, and `text(i)` to read one out. */
export function plotFigure(width, { name, xs, text: xText }, series, { hasLegend }) {
  const order = [...xs.keys()].filter((i) => Number.isFinite(xs[i])).sort((a, b) => xs[a] - xs[b]);
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, HEIGHT - MARGIN.bottom];
  const x = axis(xs, left, right);
  const drawn = series.map(({ ys }) => extremes(order, ys, (i) => Math.floor(x.at(xs[i]))));
  const y = axis(series.flatMap(({ ys }, k) => drawn[k].map((i) => ys[i])), bottom, top);

  const rule = (tick, d) => svg("path", { class: tick === 0 ? "axis" : "grid", d });
  const label = (tick, place) => svg("text", place, tickText(tick));
  const grid = [
    ...x.ticks.flatMap((tick) => [
      rule(tick, `M${x.at(tick)} ${top}V${bottom}`),
      label(tick, { x: x.at(tick), y: HEIGHT - 5, "text-anchor": "middle" }),
    ]),
    ...y.ticks.flatMap((tick) => [
      rule(tick, `M${left} ${y.at(tick)}H${right}`),
      label(tick, { x: left - 6, y: y.at(tick) + 4, "text-anchor": "end" }),
    ]),
  ];
  const asDots = order.length < FEWEST_FOR_A_LINE;
  const curves = series.map(({ ys, index }, number) => {
    const points = drawn[number];
    // The line breaks at each value that is not finite.
    const steps = points.map((i, k) => {
      const pen = asDots || !Number.isFinite(ys[points[k - 1]]) ? "M" : "L";
      return Number.isFinite(ys[i]) ? `${pen}${x.at(xs[i])} ${y.at(ys[i])}h0` : "";
    });
    return svg("path", { class: `curve ${seriesClass(index)}${asDots ? " dots" : ""}`, d: steps.join("") });
  });

  const about = `The output${series.length > 1 ? "s" : ""} against ${name}`;
  const cursor = svg("path", { class: "axis" });
  const caption = html("figcaption", {}, about);
  const attributes = { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": about };
  const chart = svg("svg", attributes, ...grid, cursor, ...curves);
  const read = ({ offsetX, offsetY }) => {
    const [across, down] = [offsetX, offsetY].map((offset) => (offset * width) / chart.clientWidth);
    // Height counts a little, so that a spike can be pointed at among the points beside it.
    const distance = (i, value) => Math.abs(x.at(xs[i]) - across) + (Math.abs(y.at(value) - down) || 0) / 50;
    const near = series.flatMap(({ ys }, k) => drawn[k].map((i) => [distance(i, Number.isFinite(ys[i]) ? ys[i] : NaN), i]));
    if (!near.length) return;
    const [, nearest] = near.reduce((best, one) => (one[0] < best[0] ? one : best));
    cursor.setAttribute("d", `M${x.at(xs[nearest])} ${top}V${bottom}`);
    caption.textContent = `${name} = ${xText(nearest)} → ${series.map(({ text }) => text(nearest)).join(", ")}`;
  };
  for (const event of ["pointermove", "pointerdown"]) chart.addEventListener(event, read);
  const swatch = (index) => svg("svg", { viewBox: "0 0 22 8" }, svg("path", { class: `swatch ${seriesClass(index)}`, d: "M1 4h20" }));
  const legend = html("ul", { class: "legend" }, ...series.map((one) => html("li", {}, swatch(one.index), one.name)));
  return html("figure", {}, hasLegend ? legend : "", chart, caption);
}
