// The form's state as the bodies of requests. What they mean is the service's business.

import { Problem } from "./api.js";

function parseShape(state, field) {
  const text = state[field] ?? "";
  const sizes = text.trim().toLowerCase();
  if (sizes === "") return undefined;
  if (/^(scalar|\(\s*\)|\[\s*\])$/.test(sizes)) return [];
  if (!/^[([]?\s*\d{1,15}(\s*[x×,]\s*\d{1,15})*\s*,?\s*[)\]]?$/.test(sizes)) {
    throw new Problem(`“${text}” is not a shape: write 8x128, or scalar`, { field });
  }
  return sizes.match(/\d+/g).map(Number);
}

function parseAttribute(text) {
  const bare = text.replace(/^[(["']|,?[)\]"']$/g, "");
  try {
    return JSON.parse(/[,([]/.test(text) ? `[${bare}]` : bare.toLowerCase().replace("none", "null"));
  } catch {
    return bare;
  }
}

function programFields(state, op) {
  const precision = state.precision === "highest" ? undefined : state.precision;
  if (state.kind === "expr") return { expr: state.expr ?? "", precision };
  const attrs = (op?.attrs ?? [])
    .map(({ name }) => [name, state[`attr.${name}`]?.trim()])
    .filter(([, text]) => text)
    .map(([name, text]) => [name, parseAttribute(text)]);
  return { op: state.op, ...(attrs.length && { attrs: Object.fromEntries(attrs) }), precision };
}

/** `impliedShapes` are for the inputs whose Shape fields are empty. */
export function compileBody(state, op, names, impliedShapes = []) {
  const inputs = names.map((name, position) => ({
    name: state.kind === "expr" ? name : undefined,
    dtype: state[`${name}.dtype`],
    shape: parseShape(state, `${name}.shape`) ?? (state.shape ? null : impliedShapes[position]) ?? undefined,
  }));
  return JSON.stringify({
    ...programFields(state, op),
    dtype: state.dtype,
    shape: parseShape(state, "shape"),
    inputs: inputs.some((input) => input.dtype || input.shape) ? inputs : undefined,
    target: state.target || undefined,
  });
}

/** The body of a run. Each input's `data` is a list of JSON texts: a JavaScript number cannot hold every int64. */
export function executeBody(state, op, inputs, profile) {
  const open = (fields) => JSON.stringify(fields).slice(0, -1);
  const texts = inputs.map(({ data, ...type }) => `${open(type)},"data":[${data}]}`);
  return `${open({ ...programFields(state, op), device: state.device, profile })},"inputs":[${texts}]}`;
}
