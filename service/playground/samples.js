// The values to run a program on, from what its Values fields say.

import { Problem } from "./api.js";

const MOST_ELEMENTS = 2 ** 20;
const UNRANKED_ELEMENTS = 401;

const sizeOf = (shape) => shape.reduce((product, size) => product * size, 1);
const isWhole = (dtype) => /int|bool/.test(dtype);

function usualRange(dtype) {
  if (dtype === "bool") return [0, 1];
  return dtype.startsWith("uint") ? [0, 200] : isWhole(dtype) ? [-100, 100] : [-4, 4];
}

/** What an empty field means. */
export function usualValues(dtype, position) {
  return position === 0 && dtype !== "bool" ? usualRange(dtype).join("..") : "random";
}

/** The same fractions on every run, so that a shared link shows the same result. */
function fractions(seed) {
  let state = 1 + ((seed + 1) * 987654321) % 2147483646;
  return () => (state = (state * 48271) % 2147483647) / 2147483647;
}

function generated(dtype, count, [low, high], random) {
  const at = (fraction) => {
    const value = low * (1 - fraction) + high * fraction;
    if (dtype === "bool") return String(value >= 0.5);
    return isWhole(dtype) ? String(BigInt(Math.round(value))) : String(+value.toPrecision(12));
  };
  const next = (i) => at(random ? Math.round(random() * 1000) / 1000 : i / Math.max(count - 1, 1));
  const isComplex = dtype.startsWith("complex");
  return Array.from({ length: count }, (_, i) => (isComplex ? `[${next(i)},${next(i)}]` : next(i)));
}

/** One typed number as JSON, with its digits kept. The service explains anything that is not one. */
function asJson(word) {
  const number = word.match(/^(?:\+|(-))?(?=\.?\d)0*(\d*)(?:\.(\d*))?(e[+-]?\d+)?$/);
  if (!number) return /^(true|false)$/.test(word) ? word : JSON.stringify(word);
  const [, sign = "", whole, fraction, exponent = ""] = number;
  return `${sign}${whole || "0"}${fraction ? `.${fraction}` : ""}${exponent}`;
}

function listed(text, dtype) {
  const words = text.split(/[\s,;[\]()]+/).filter(Boolean);
  if (!dtype.startsWith("complex")) return words.map(asJson);
  return words.map((word) => {
    const [, real = "0", imaginary] = word.match(/^(.*[\d.](?=[+-]))?(.+)j$/) ?? [, word, "0"];
    return `[${asJson(real)},${asJson(imaginary)}]`;
  });
}

/** A list of values, or a function from a count to that many. */
function source(typed, { name, dtype }, position) {
  const text = typed.trim().toLowerCase().replaceAll("−", "-") || usualValues(dtype, position);
  if (text === "random") {
    return (count) => generated(dtype, count, usualRange(dtype), fractions(position));
  }
  if (!text.includes("..")) return listed(text, dtype);
  const range = text.split("..").map((end) => (end.trim() ? Number(end) : NaN));
  if (range.length !== 2 || !range.every(Number.isFinite) || text.includes("...")) {
    throw new Problem(`the values of ${name}, “${typed}”, are not a range such as -4..4`);
  }
  return (count) => generated(dtype, count, range);
}

/** For a compile answer, each input with its `data`. With no shapes, a list sets the size. */
export function sampleInputs(state, plan) {
  const tensors = [...plan.inputs, ...plan.outputs];
  if (tensors.some(({ shape }) => shape && sizeOf(shape) > MOST_ELEMENTS)) {
    const most = MOST_ELEMENTS.toLocaleString("en");
    throw new Problem(`this page runs tensors of up to ${most} elements; use the client for more`);
  }
  const sources = plan.inputs.map((one, i) => source(state[`${one.name}.values`] ?? "", one, i));
  const lengths = sources.filter(Array.isArray).map((list) => list.length);
  const longest = Math.max(1, ...lengths);
  const anySize = longest > 1 || lengths.length === sources.length ? longest : UNRANKED_ELEMENTS;
  return plan.inputs.map(({ name, dtype, shape }, position) => {
    const count = sizeOf((shape ??= [anySize]));
    const values = sources[position];
    if (!Array.isArray(values)) return { name, dtype, shape, data: values(count) };
    if (values.length !== 1 && values.length !== count) {
      throw new Problem(`${name} has ${values.length} values, and needs ${count}, or one for all`);
    }
    return { name, dtype, shape, data: values.length === 1 ? Array(count).fill(values[0]) : values };
  });
}
