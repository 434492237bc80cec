// A matrix as colours. A tensor of higher rank shows its matrices one under another.

import { html } from "./dom.js";
import { asNumber, flatValues, numberText } from "./tensors.js";

const MOST_PIXELS = 640; // Along each side, which is as wide as the form gets.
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

export function heatMap(tensor, title) {
  const values = flatValues(tensor);
  const numbers = values.map(asNumber);
  const columns = tensor.shape.findLast((size) => size > 1);
  const rows = values.length / columns;
  const finite = numbers.filter(Number.isFinite);
  const [low, high] = [Math.min, Math.max].map((pick) => finite.reduce((a, b) => pick(a, b), finite[0] ?? 0));
  const indexAt = (across, down) => Math.floor(down * rows) * columns + Math.floor(across * columns);

  const [width, height] = [columns, rows].map((size) => Math.min(size, MOST_PIXELS));
  const image = new ImageData(width, height);
  for (let pixel = 0; pixel < width * height; pixel++) {
    const value = numbers[indexAt(((pixel % width) + 0.5) / width, (Math.floor(pixel / width) + 0.5) / height)];
    const fraction = (value / 2 - low / 2) / (high / 2 - low / 2 || 1); // The whole span can overflow.
    image.data.set(Number.isFinite(value) ? colour(fraction) : NOT_FINITE, 4 * pixel);
    image.data[4 * pixel + 3] = 255;
  }
  const canvas = html("canvas", { width, height, role: "img", "aria-label": `Heat map of ${title}` });
  canvas.getContext("2d").putImageData(image, 0, 0);
  canvas.style.aspectRatio = Math.min(Math.max(columns / rows, 0.5), 6);

  const notes = [Array.isArray(values[0]) && "magnitude", finite.length < numbers.length && "grey is not finite"];
  const readout = html("span", { class: "readout" }, notes.filter(Boolean).join("; "));
  const read = ({ offsetX, offsetY }) => {
    const within = (offset, size) => Math.min(Math.max(offset / size, 0), 1 - 1e-9);
    const index = indexAt(within(offsetX, canvas.clientWidth), within(offsetY, canvas.clientHeight));
    readout.textContent = `${indexText(index, tensor.shape)} = ${numberText(values[index], tensor.dtype)}`;
  };
  for (const event of ["pointermove", "pointerdown"]) canvas.addEventListener(event, read);
  const [lowText, highText] = [low, high].map((end) => String(Number.isInteger(end) ? end : +end.toPrecision(4)));
  const scale = html("figcaption", {}, lowText, html("span", { class: "ramp" }), highText, readout);
  return html("figure", { class: "heat" }, canvas, scale);
}
