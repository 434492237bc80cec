// The values to run a program on, from what its Values fields say.

import { Problem } from "./api.js";
import { parseList } from "./lists.js";

const MOST_ELEMENTS = 2 ** 20;
const USUAL_LENGTH = 401;
const NUMBER = /^(?:\+|(-))?(?=\.?\d)0*(\d*)(?:\.(\d*))?(e[+-]?\d+)?$/;

export const sizeOf = (shape) => shape.reduce((product, size) => product * size, 1);
const isWhole = (dtype) => /int|bool/.test(dtype);
const fault = (name, cause) => new Problem(`Values of ${name}: ${cause}`, { field: `${name}.values` });
const typed = (state, name) => (state[`${name}.values`] ?? "").trim().toLowerCase().replaceAll("−", "-");
const isRange = (text) => text.includes("..") && !/[[(,]/.test(text);
const isList = (text) => text && text !== "random" && !isRange(text);

function usualRange(dtype) {
  if (dtype === "bool") return [0, 1];
  return dtype.startsWith("uint") ? [0, 200] : isWhole(dtype) ? [-100, 100] : [-4, 4];
}

/** What an empty field means. */
export function usualValues(dtype, position) {
  return position === 0 && dtype !== "bool" ? usualRange(dtype).join("..") : "random";
}

/** A source of random [step, steps] pairs. They are the same on every run, so a shared link shows the same result. */
function randomSteps(seed) {
  let state = 1 + ((seed + 1) * 987654321) % 2147483646;
  return () => [Math.round(((state = (state * 48271) % 2147483647) / 2147483647) * 1000), 1000];
}

/** The number `step` of `steps` of the way from `low` to `high`, as JSON. */
function between([low, high], [step, steps], dtype) {
  if (isWhole(dtype)) {
    // In BigInts, as a JavaScript number cannot hold every int64.
    const [from, to] = [low, high].map((end) => BigInt(/^[+-]?\d+$/.test(end) ? end : Math.round(end)));
    const [sign, count] = [to < from ? -1n : 1n, BigInt(steps)];
    const value = from + sign * ((2n * sign * (to - from) * BigInt(step) + count) / (2n * count));
    return String(dtype === "bool" ? value > 0n : value);
  }
  const value = low * (1 - step / steps) + high * (step / steps);
  const tidy = +value.toPrecision(12); // 0.3, for 0.30000000000000004.
  const isNoise = step % steps && Math.abs(tidy - value) < Math.abs(high / 2 - low / 2) * 1e-15;
  return String(isNoise ? tidy : value);
}

function generated(dtype, count, range, random) {
  const next = (i) => between(range, random?.() ?? [i, Math.max(count - 1, 1)], dtype);
  const isComplex = dtype.startsWith("complex");
  return Array.from({ length: count }, (_, i) => (isComplex ? `[${next(i)},${next(i)}]` : next(i)));
}

/** One typed number as JSON, with its digits kept, or undefined if it is none. */
function realJson(word, dtype) {
  if (/^[+-]?(nan|inf|infinity)$/.test(word)) return `"${word}"`;
  if (/^(true|false)$/.test(word)) return word;
  const number = word.match(NUMBER);
  if (!number) return undefined;
  const [, sign = "", whole, fraction, exponent = ""] = number;
  const text = `${sign}${whole || "0"}${fraction ? `.${fraction}` : ""}${exponent}`;
  return text === "-0" && !isWhole(dtype) ? "-0.0" : text;
}

function wordJson(word, { dtype }) {
  const [, real = "0", imaginary] = word.match(/^(.*[\d.fn](?=[+-]))?(.+)j$/) ?? [, word];
  const parts = [real, imaginary ?? "0"].map((part) => realJson(part, dtype));
  if (parts.includes(undefined)) throw new SyntaxError(`“${word}” is not a number`);
  if (dtype.startsWith("complex")) return `[${parts}]`;
  if (imaginary) throw new SyntaxError(`“${word}” is complex, and the dtype is ${dtype}`);
  return parts[0];
}

function listIn(text, input) {
  try {
    return parseList(text, (word) => wordJson(word, input));
  } catch (error) {
    throw fault(input.name, error.message);
  }
}

function rangeIn(text, { name }) {
  const range = text.split("..").map((end) => end.trim());
  if (range.length !== 2 || text.includes("...") || !range.every((end) => NUMBER.test(end) && isFinite(end))) {
    throw fault(name, `“${text}” is not a range such as -4..4`);
  }
  return range;
}

/** Whether a list of one shape gives the values of an input of the other. */
export const fills = (list, shape) =>
  list.length > 1 ? String(list) === String(shape) : [1, sizeOf(shape)].includes(sizeOf(list));

/** Throws if an input's values cannot be read or, where its `shape` is known, do not fill it. */
export function checkValues(state, input) {
  const { name, shape } = input;
  const text = typed(state, name);
  if (isRange(text)) rangeIn(text, input);
  const list = isList(text) && listIn(text, input);
  if (!list || !shape || fills(list.shape, shape)) return;
  if (list.shape.length > 1) {
    throw fault(name, `they have the shape ${list.shape.join("x")}, but ${name} is ${shape.join("x") || "a scalar"}`);
  }
  throw fault(name, `there are ${list.data.length}, and it needs ${sizeOf(shape)}, or one for all`);
}

/** Whether an input's list, if it has one, is of its dtype's kind: truth values, whole numbers or any. */
export function suitsDtype(state, input) {
  const text = typed(state, input.name);
  if (!isList(text) || !isWhole(input.dtype)) return true;
  const suits = (value) => (input.dtype === "bool" ? value === 0 || value === 1 : Number.isInteger(value));
  return listIn(text, input).data.every((json) => suits(Number(JSON.parse(json))));
}

function dataOf(state, input, position) {
  checkValues(state, input);
  const { name, dtype, shape } = input;
  const [text, count] = [typed(state, name) || usualValues(dtype, position), sizeOf(shape)];
  if (text === "random") return generated(dtype, count, usualRange(dtype), randomSteps(position));
  if (isRange(text)) return generated(dtype, count, rangeIn(text, input));
  const { data } = listIn(text, input);
  return data.length === 1 ? Array(count).fill(data[0]) : data;
}

/** The values of an input that decides the plan. They must be typed, as made-up ones would mean nothing. */
export function decidingValues(state, input) {
  if (["", "random"].includes(typed(state, input.name))) {
    throw fault(input.name, "the program needs them to compile, as they decide a shape, a count or a branch");
  }
  return dataOf(state, input).map((json) => JSON.parse(json));
}

/** The shape of an input's list of values, if it has one. */
export function listShape(state, name) {
  try {
    return isList(typed(state, name)) ? parseList(typed(state, name)).shape : undefined;
  } catch {
    return undefined; // It may be half typed. `checkValues` says what is wrong.
  }
}

/** Each input's shape if the form gives none: its list's, or else the largest list's, or else `usual`. */
export function impliedShapes(state, names, usual = [USUAL_LENGTH]) {
  const own = names.map((name) => listShape(state, name));
  const lists = own.filter((shape) => shape?.length).sort((a, b) => sizeOf(b) - sizeOf(a));
  return own.map((shape) => shape ?? lists[0] ?? usual);
}

/** For a compile answer, each input's name, dtype and shape. An unranked kernel takes one length. */
export function sampleTypes(state, plan) {
  const lengths = impliedShapes(state, plan.inputs.map(({ name }) => name)).map(sizeOf);
  return plan.inputs.map(({ name, dtype, shape }) => ({ name, dtype, shape: shape ?? [Math.max(...lengths)] }));
}

/** For a compile answer, each input with its `data`. */
export function sampleInputs(state, plan) {
  if ([...plan.inputs, ...plan.outputs].some(({ shape }) => shape && sizeOf(shape) > MOST_ELEMENTS)) {
    const most = MOST_ELEMENTS.toLocaleString("en");
    throw new Problem(`this page runs tensors of up to ${most} elements; use the client for more`, { beside: "device" });
  }
  // A list that cannot be read comes first, as it may have left the others with a wrong shape.
  for (const { name, dtype } of plan.inputs) checkValues(state, { name, dtype });
  return sampleTypes(state, plan).map((input, position) => ({ ...input, data: dataOf(state, input, position) }));
}

/** The problem as a Values field's, if it is one. The service names a value by its place in the request. */
export function valueFault(problem, names) {
  const [, position, index, cause] = problem.message.match(/^inputs\[(\d+)\]\.(?:data|values)\[(\d+)\]\S* (.*)/) ?? [];
  return cause && fault(names[position], `value ${+index + 1} ${cause.replace('"inf"', "inf")}`);
}

/** A run's failure, with the field that is at fault, if any is. */
export function inFormTerms(problem, inputs) {
  const inValues = valueFault(problem, inputs.map(({ name }) => name));
  if (inValues) return inValues;
  if (problem.line) return problem;
  const lacksGpu = problem.status === 503 && problem.message.includes("GPU");
  return Object.assign(problem, lacksGpu ? { field: "device" } : { beside: "device" });
}
