// A matrix as colours. A tensor of higher rank shows its matrices one under another.

import { html } from "./dom.js";
import { asNumber, flatValues, numberText } from "./tensors.js";

// Dark to light, so that the order survives colour blindness. style.css has the same ramp.
const RAMP = [[28, 25, 68], [124, 45, 110], [226, 96, 42], [254, 236, 170]];
const NOT_FINITE = [150, 150, 150];

function colour(fraction) {
  const place = fraction * (RAMP.length - 1);
  const stop = Math.min(Math.floor(place), RAMP.length - 2);
  return RAMP[stop].map((from, channel) => from + (RAMP[stop + 1][channel] - from) * (place - stop));
}

function indexText(flat, shape) {
  const strideOf = (axis) => shape.slice(axis + 1).reduce((product, size) => product * size, 1);
  return `[${shape.map((size, axis) => Math.floor(flat / strideOf(axis)) % size).join(", ")}]`;
}

/**
 * For each pixel, the index of the cell to show: of those that it covers, the furthest from the mean.
 * A value that is not finite counts as half as far as the furthest of all.
 */
function outstanding(numbers, columns, [width, height], { low, high, mean }) {
  const rows = numbers.length / columns;
  const notFinite = Math.max(high / 2 - mean / 2, mean / 2 - low / 2) / 2 || Infinity;
  const [cells, furthest] = [new Int32Array(width * height), new Float64Array(width * height).fill(-1)];
  numbers.forEach((value, index) => {
    const [row, column] = [Math.floor(index / columns), index % columns];
    const pixel = Math.floor((row * height) / rows) * width + Math.floor((column * width) / columns);
    const distance = Number.isFinite(value) ? Math.abs(value / 2 - mean / 2) : notFinite;
    if (distance > furthest[pixel]) [cells[pixel], furthest[pixel]] = [index, distance];
  });
  return cells;
}

export function heatMap(tensor, title) {
  const values = flatValues(tensor);
  const numbers = values.map(asNumber);
  const columns = tensor.shape.findLast((size) => size > 1);
  const rows = values.length / columns;
  const finite = numbers.filter(Number.isFinite);
  const [low, high] = [Math.min, Math.max].map((pick) => finite.reduce((a, b) => pick(a, b), finite[0] ?? 0));
  const mean = Math.min(Math.max(finite.reduce((sum, value) => sum + value / finite.length, 0), low), high);

  const canvas = html("canvas", { role: "img", "aria-label": `Heat map of ${title}` });
  canvas.style.aspectRatio = Math.min(Math.max(columns / rows, 0.5), 6);
  let cells;
  // The canvas has no more pixels than it takes on the screen, or the browser would drop some.
  const paint = () => {
    const room = canvas.getBoundingClientRect();
    const [width, height] = [Math.min(columns, Math.floor(room.width)), Math.min(rows, Math.floor(room.height))];
    if (!width || !height || (cells && width === canvas.width && height === canvas.height)) return;
    cells = outstanding(numbers, columns, [width, height], { low, high, mean });
    const image = new ImageData(width, height);
    cells.forEach((cell, pixel) => {
      const fraction = (numbers[cell] / 2 - low / 2) / (high / 2 - low / 2 || 1); // The whole span can overflow.
      image.data.set(Number.isFinite(numbers[cell]) ? colour(fraction) : NOT_FINITE, 4 * pixel);
      image.data[4 * pixel + 3] = 255;
    });
    Object.assign(canvas, { width, height }).getContext("2d").putImageData(image, 0, 0);
  };
  queueMicrotask(paint); // By then the caller has put it on the page.
  new ResizeObserver(paint).observe(canvas);

  const notes = [Array.isArray(values[0]) && "magnitude", finite.length < numbers.length && "grey is not finite"];
  const readout = html("span", { class: "readout" }, notes.filter(Boolean).join("; "));
  const read = ({ offsetX, offsetY }) => {
    const pixel = (offset, size, count) => Math.min(Math.max(Math.floor((offset / size) * count), 0), count - 1);
    const [across, down] = [pixel(offsetX, canvas.clientWidth, canvas.width), pixel(offsetY, canvas.clientHeight, canvas.height)];
    const index = cells[down * canvas.width + across];
    readout.textContent = `${indexText(index, tensor.shape)} = ${numberText(values[index], tensor.dtype)}`;
  };
  for (const event of ["pointermove", "pointerdown"]) canvas.addEventListener(event, read);
  const [lowText, highText] = [low, high].map((end) => String(Number.isInteger(end) ? end : +end.toPrecision(4)));
  const scale = html("figcaption", {}, lowText, html("span", { class: "ramp" }), highText, readout);
  return html("figure", { class: "heat" }, canvas, scale);
}
