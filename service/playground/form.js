// The form: its fields to and from the state, and the rows that depend on the program.

import { byId, choose, html, option } from "./dom.js";
import { paintEditor } from "./editor.js";
import { inputNames } from "./requests.js";
import { usualValues } from "./samples.js";

const form = byId("form");
const MOST_ROWS = 64;

let ops = new Map();
let dtypes = [];
let defaultTarget = "";

export const opOf = (state) => (state.kind === "op" ? ops.get(state.op) : undefined);

export function offer(catalog) {
  ops = new Map(catalog.ops.map((op) => [op.name, op]));
  dtypes = ops.get("Identity").dtypes;
  defaultTarget = catalog.default;
  const families = [...new Set(catalog.ops.map((op) => op.family))].sort();
  const namesIn = (family) => catalog.ops.filter((op) => op.family === family).map((op) => op.name);
  const group = (label) => html("optgroup", { label }, ...namesIn(label).map((name) => option(name)));
  form.elements.op.replaceChildren(...families.map(group));
  form.elements.dtype.replaceChildren(...dtypes.map((dtype) => option(dtype)));
  form.elements.target.replaceChildren(...catalog.targets.map((target) => option(target)));
}

export function readForm() {
  return Object.fromEntries(new FormData(form));
}

/** Sets every field. */
export function writeForm(state) {
  const fields = { op: "Exp", expr: "exp(x)", shape: "", ...state, target: state.target || defaultTarget };
  for (const name of ["op", "dtype", "target", "device"]) choose(form.elements[name], fields[name]);
  for (const name of ["kind", "expr", "shape"]) form.elements[name].value = fields[name];
  byId("operands").replaceChildren();
  byId("attrs").replaceChildren(...(ops.get(fields.op)?.attrs ?? []).map((attr) => attributeField(attr, fields)));
  updateForm(fields);
}

/** Follows an edit. The rows that stay are not rebuilt, so that none loses the focus. */
export function updateForm(state) {
  const op = opOf(state);
  byId("expr-panel").hidden = state.kind !== "expr";
  byId("op-panel").hidden = state.kind !== "op";
  byId("summary").textContent = op?.summary ?? "";
  paintEditor();

  const names = inputNames(state, op).slice(0, MOST_ROWS);
  const body = byId("operands");
  const rows = new Map([...body.rows].map((row) => [row.cells[0].textContent, row]));
  if (String([...rows.keys()]) !== String(names)) {
    body.replaceChildren(...names.map((name) => rows.get(name) ?? operandRow(name, state)));
  }
  names.forEach((name, position) => {
    const dtype = state[`${name}.dtype`] || state.dtype;
    form.elements[`${name}.shape`].placeholder = state.shape || "any";
    form.elements[`${name}.values`].placeholder = usualValues(dtype, position);
  });
}

function attributeField({ name, description, required, default: usual }, state) {
  const field = `attr.${name}`;
  const placeholder = required ? "required" : String(usual ?? "all");
  const input = html("input", { name: field, value: state[field] ?? "", placeholder });
  return html("label", { title: description }, name, input);
}

function operandRow(name, state) {
  const about = (part) => ({ name: `${name}.${part}`, "aria-label": `${name}: ${part}` });
  const text = (part) => html("input", { ...about(part), value: state[`${name}.${part}`] ?? "" });
  const dtype = html("select", about("dtype"), option("", "default"), ...dtypes.map((one) => option(one)));
  choose(dtype, state[`${name}.dtype`] ?? "");
  const cells = [dtype, text("shape"), text("values")].map((field) => html("td", {}, field));
  return html("tr", {}, html("th", { scope: "row", title: name }, name), ...cells);
}
