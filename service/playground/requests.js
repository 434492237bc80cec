// The form's state as the bodies of requests. What they mean is the service's business.

import { Problem } from "./api.js";

const NOT_INPUTS = ["pi", "e", "inf", "nan", "True", "False", "None"];
// A name and the ( or = after it, or else a bracket or the end of a statement.
const TOKEN = /(?<![\p{XIDC}.])([\p{XIDS}_]\p{XIDC}*)(?=[ \t]*(\(|=(?!=))?)|[()[\];\n]/gu;

/** The names that an expression reads before it assigns them. */
function freeNames(expr) {
  const code = expr.normalize("NFKC").replace(/"[^"\n]*"|'[^'\n]*'|#.*|\\\n/g, " ");
  const known = new Set(NOT_INPUTS);
  const free = new Set();
  let depth = 0;
  let assigning;
  for (const [token, name, follower] of code.matchAll(TOKEN)) {
    if (name && !follower && !known.has(name)) free.add(name);
    else if (follower === "=" && depth === 0) assigning = name;
    else if ("([".includes(token)) depth++;
    else if (")]".includes(token)) depth--;
    else if (!name && depth === 0) known.add(assigning);
  }
  return [...free];
}

export function inputNames(state, op) {
  return state.kind === "op" ? (op?.inputs ?? []) : freeNames(state.expr ?? "");
}

function parseShape(text = "") {
  const sizes = text.trim().toLowerCase();
  if (sizes === "") return undefined;
  if (/^(scalar|\(\s*\)|\[\s*\])$/.test(sizes)) return [];
  if (!/^[([]?\s*\d{1,15}(\s*[x×,]\s*\d{1,15})*\s*,?\s*[)\]]?$/.test(sizes)) {
    throw new Problem(`“${text}” is not a shape: write 8x128, or scalar`);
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
  if (state.kind === "expr") return { expr: state.expr ?? "" };
  const attrs = (op?.attrs ?? [])
    .map(({ name }) => [name, state[`attr.${name}`]?.trim()])
    .filter(([, text]) => text)
    .map(([name, text]) => [name, parseAttribute(text)]);
  return { op: state.op, ...(attrs.length && { attrs: Object.fromEntries(attrs) }) };
}

export function compileBody(state, op) {
  const inputs = inputNames(state, op).map((name) => ({
    name: state.kind === "expr" ? name : undefined,
    dtype: state[`${name}.dtype`] || undefined,
    shape: parseShape(state[`${name}.shape`]),
  }));
  return JSON.stringify({
    ...programFields(state, op),
    dtype: state.dtype,
    shape: parseShape(state.shape),
    inputs: inputs.some((input) => input.dtype || input.shape) ? inputs : undefined,
    target: state.target || undefined,
  });
}

/** Each input's `data` is a list of JSON texts: a JavaScript number cannot hold every int64. */
export function executeBody(state, op, inputs) {
  const open = (fields) => JSON.stringify(fields).slice(0, -1);
  const texts = inputs.map(({ data, ...type }) => `${open(type)},"data":[${data}]}`);
  return `${open({ ...programFields(state, op), device: state.device })},"inputs":[${texts}]}`;
}
