// Taking the form's settings from one op to the next. Those that an op cannot take are set aside,
// and are offered again to the op after it.

import { Problem } from "./api.js";
import { opDefaults } from "./examples.js";
import { opOf, shownInputs, withDefaults } from "./form.js";
import { compileProgram, isRefusal } from "./program.js";
import { checkValues, sampleTypes, suitsDtype } from "./samples.js";
import { ASIDE, fieldsAside, INPUT_PARTS } from "./state.js";
import { subsets } from "./subsets.js";

/** Ops name their operands differently, so one with no settings takes those of its position. */
export function carrySettings(state) {
  for (const field of fieldsAside(state)) {
    state[field] = state[ASIDE + field];
    delete state[ASIDE + field];
  }
  const op = opOf(state);
  const before = shownInputs();
  op?.inputs.forEach((name, position) => {
    const old = before[position];
    const isIndices = `${name}.dtype` in opDefaults(op, state);
    if (!old || isIndices || op.inputs.includes(old) || INPUT_PARTS.some((part) => state[`${name}.${part}`])) return;
    for (const part of INPUT_PARTS) state[`${name}.${part}`] = state[`${old}.${part}`] ?? "";
  });
}

/** Whether the op compiles with these settings, and its values suit its inputs. */
async function works(state, signal) {
  try {
    const { plan } = await compileProgram(state, opOf(state).inputs, signal);
    const inputs = sampleTypes(withDefaults(state), plan);
    for (const input of inputs) checkValues(state, input);
    return inputs.every((input) => suitsDtype(state, input));
  } catch (error) {
    if (isRefusal(error) || (error instanceof Problem && error.field)) return false;
    throw error;
  }
}

/** Sets aside the fewest kinds of setting that make the state's op work, if any do. */
export async function setAsideMisfits(state, signal) {
  const op = opOf(state);
  if (!op) return;
  const ofInputs = (part) => op.inputs.map((name) => `${name}.${part}`);
  const kinds = [op.attrs.map(({ name }) => `attr.${name}`), ["shape", ...ofInputs("shape")], ofInputs("values"), ofInputs("dtype")]
    .map((fields) => fields.filter((field) => state[field]?.trim()))
    .filter((fields) => fields.length);
  if (!kinds.length || (await works(state, signal))) return;
  for (const some of subsets(kinds)) {
    const changes = Object.fromEntries(some.flat().flatMap((field) => [[field, ""], [ASIDE + field, state[field]]]));
    if (await works({ ...state, ...changes }, signal)) return void Object.assign(state, changes);
  }
}
