// What the service makes of the form's program: its inputs, and its kernel.

import { ask } from "./api.js";
import { opOf } from "./form.js";
import { compileBody } from "./requests.js";
import { impliedShapes } from "./samples.js";

let latest = {};

export async function inputNames(state, signal) {
  if (state.kind === "op") return opOf(state)?.inputs ?? [];
  const { expr } = state;
  if (latest.expr !== expr) latest = { expr, ...(await ask("v1/inputs", JSON.stringify({ expr }), signal)) };
  return latest.inputs;
}

/**
 * The requests to try in turn: the form as it stands, which with no shapes asks for the unranked
 * kernel, and then with the shapes that the values imply. Nested values always give theirs.
 */
export function compileBodies(state, names) {
  const hasSizes = names.some((name) => /\d/.test(state[`${name}.shape`] ?? ""));
  const shapes = impliedShapes(state, names, hasSizes ? null : undefined);
  const asTyped = compileBody(state, opOf(state), names);
  const implied = compileBody(state, opOf(state), names, shapes);
  return asTyped === implied || shapes.some((shape) => shape?.length > 1) ? [implied] : [asTyped, implied];
}

/** The first of `bodies` that compiles, and its plan. */
export async function compileFirst([body, ...others], signal) {
  try {
    return { body, plan: await ask("v1/compile", body, signal) };
  } catch (error) {
    if (error.status !== 422 || !others.length) throw error;
    return compileFirst(others, signal);
  }
}
