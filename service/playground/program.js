// What the service makes of the form's program: its inputs, and its kernel.

import { ask } from "./api.js";
import { opOf, withDefaults } from "./form.js";
import { compileBody } from "./requests.js";
import { checkValues, decidingValues, impliedShapes, listShape, valueFault } from "./samples.js";
import { subsets } from "./subsets.js";

const ARBITRARY_SHAPE = "2x3x5x7";

let latest = {};

export const isRefusal = (error) => error.status === 422;

export async function inputNames(state, signal) {
  if (state.kind === "op") return opOf(state)?.inputs ?? [];
  const { expr } = withDefaults(state);
  if (latest.expr !== expr) latest = { expr, ...(await ask("v1/inputs", JSON.stringify({ expr }), signal)) };
  return latest.inputs;
}

/**
 * The requests to try in turn: the form as it stands, which with no shapes asks for the unranked
 * kernel, and then with the shapes that the values imply. Nested values always give theirs.
 */
function compileBodies(meant, names) {
  const hasSizes = names.some((name) => /\d/.test(meant[`${name}.shape`] ?? ""));
  const shapes = impliedShapes(meant, names, hasSizes ? null : undefined);
  const asTyped = compileBody(meant, opOf(meant), names);
  const implied = compileBody(meant, opOf(meant), names, shapes);
  return asTyped === implied || shapes.some((shape) => shape?.length > 1) ? [implied] : [asTyped, implied];
}

/** Compiles `body`, adding the values of each input that the service says decides the plan. */
async function compileWithValues(body, meant, names, signal, deciding = []) {
  try {
    return { body, plan: await ask("v1/compile", body, signal), deciding };
  } catch (error) {
    const name = names[error.input];
    if (!name || deciding.includes(name)) throw valueFault(error, names) ?? error;
    const request = JSON.parse(body);
    request.inputs ??= names.map((one) => ({ name: request.op ? undefined : one }));
    const input = request.inputs[error.input];
    Object.assign(input, { dtype: input.dtype ?? request.dtype, shape: input.shape ?? request.shape ?? [] });
    input.values = decidingValues(meant, { ...input, name });
    return compileWithValues(JSON.stringify(request), meant, names, signal, [...deciding, name]);
  }
}

/** What else the empty Shape fields may mean, the likeliest first, once their usual meaning has met `refusal`. */
function otherMeanings(state, names, refusal) {
  if (opOf(state)) return ["values", "op"].map((source) => withDefaults(state, source));
  if (!refusal.message.includes("known when planning")) return [];
  // One value fills a shape, unless the program needs a scalar there, as `range(n)` does.
  const singles = names.filter((name) => !state[`${name}.shape`]?.trim() && listShape(state, name)?.length === 0);
  const asScalars = (some) => Object.fromEntries(some.map((name) => [`${name}.shape`, "scalar"]));
  return subsets(singles).map((some) => ({ ...withDefaults(state), ...asScalars(some) }));
}

/**
 * The error in a Values field, if that explains the refusal. Values that cannot be read imply no
 * shape, so they are at fault unless an arbitrary shape is refused in the same words.
 */
async function valuesToBlame(state, names, refusal, signal) {
  const meant = withDefaults(state);
  for (const name of names.filter((one) => !(state[`${one}.shape`]?.trim() || state.shape?.trim()))) {
    try {
      checkValues(state, { name, dtype: meant[`${name}.dtype`] ?? meant.dtype });
    } catch (fault) {
      const body = compileBodies({ ...meant, [`${name}.shape`]: ARBITRARY_SHAPE }, names).at(-1);
      const answer = await ask("v1/compile", body, signal).catch((error) => (isRefusal(error) ? error : Promise.reject(error)));
      if (answer.message !== refusal.message) return fault;
    }
  }
  return undefined;
}

/** The form's kernel: its request's `body`, its `plan`, and the inputs whose values are `deciding`. */
export async function compileProgram(state, names, signal) {
  const meanings = [withDefaults(state)];
  const tried = new Set();
  let refusal;
  for (const meant of meanings) {
    for (const body of compileBodies(meant, names).filter((one) => !tried.has(one))) {
      tried.add(body);
      try {
        return await compileWithValues(body, meant, names, signal);
      } catch (error) {
        if (!isRefusal(error)) throw error;
        if (meant === meanings[0]) refusal = error;
      }
    }
    if (meant === meanings[0]) meanings.push(...otherMeanings(state, names, refusal));
  }
  throw (await valuesToBlame(state, names, refusal, signal)) ?? refusal;
}

/** Two states with the same key have the same kernel. */
export function kernelKey(state, names, deciding) {
  const lists = names.map((name) => (deciding.includes(name) ? state[`${name}.values`] : listShape(state, name)));
  return JSON.stringify([compileBodies(withDefaults(state), names), lists]);
}
