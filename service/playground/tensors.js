// An answer's tensors as text.

import { sizeOf } from "./samples.js";

const EDGE_ITEMS = 3;
// This many digits tell any two values of a dtype apart.
const DIGITS = { bfloat16: 4, float16: 5, float32: 9, complex64: 9 };

/** Parses an answer, keeping as text the integers that may be past 2^53. */
export const parseAnswer = (text) => JSON.parse(text.replace(/(?<=[[,:])-?\d{16,}(?=[,\]}])/g, '"$&"'));

/** The values in row-major order. A complex value is a pair. */
export const flatValues = ({ shape, data }) => (shape.length ? data.flat(shape.length - 1) : [data]);

/** A value as a number to draw. A complex value gives its magnitude. */
export function asNumber(value) {
  if (Array.isArray(value)) return Math.hypot(...value.map(asNumber));
  return typeof value === "string" ? Number({ true: 1, false: 0 }[value] ?? value) : Number(value);
}

/** A whole number in full, and any other with the fewest digits that identify it. */
export function numberText(value, dtype) {
  if (Array.isArray(value)) {
    const [real, imaginary] = value.map((part) => numberText(part, dtype));
    return `${real}${imaginary.startsWith("-") ? "" : "+"}${imaginary}j`;
  }
  if (typeof value !== "number") return String(value);
  if (Object.is(value, -0)) return "-0";
  const isHuge = Math.abs(value) > 2 ** 64;
  if (Number.isInteger(value) && !isHuge) return String(BigInt(value));
  let short = value;
  for (let digits = 1; digits <= DIGITS[dtype]; digits++) {
    short = +value.toPrecision(digits);
    if (Math.fround(short) === value) break;
  }
  return isHuge ? short.toExponential() : String(short);
}

/** A tensor's text, with a line for each row. With `isAbridged`, the middle of each long axis is left out. */
export function tensorText({ dtype, shape, data }, isAbridged) {
  const texts = (items, depth) => {
    if (depth === shape.length) return numberText(items, dtype);
    const isCut = isAbridged && items.length > 2 * EDGE_ITEMS;
    const kept = isCut ? [...items.slice(0, EDGE_ITEMS), null, ...items.slice(-EDGE_ITEMS)] : items;
    return kept.map((item) => (item === null ? "…" : texts(item, depth + 1)));
  };
  const nested = texts(data, 0);
  const width = shape.length > 1 ? nested.flat(Infinity).reduce((most, text) => Math.max(most, text.length), 0) : 0;
  const show = (item, depth) => {
    if (!Array.isArray(item)) return item === "…" ? item : item.padStart(width);
    const separator = depth < shape.length - 1 ? `,\n${" ".repeat(depth + 1)}` : ", ";
    return `[${item.map((inner) => show(inner, depth + 1)).join(separator)}]`;
  };
  return show(nested, 0);
}

/** CSV with the last axis across, or a vector down. Each value is exact as a float64. */
export function csvText(tensor) {
  const texts = flatValues(tensor).map((value) => numberText(value, "float64"));
  const columns = tensor.shape.length > 1 ? tensor.shape.at(-1) : 1;
  const line = (_, row) => `${texts.slice(row * columns, (row + 1) * columns)}\n`;
  return Array.from({ length: sizeOf(tensor.shape) / columns }, line).join("");
}
