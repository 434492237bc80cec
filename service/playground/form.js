// The form: showing a state in its fields, and the rows that depend on the program.

import { byId, choose, html, option } from "./dom.js";
import { opDefaults } from "./examples.js";
import { usualValues } from "./samples.js";
import { fieldsAside, INPUT_PARTS } from "./state.js";

const form = byId("form");

let ops = new Map();
let dtypes = [];
let defaultTarget = "";
let rows = new Map(); // By input name.
let attributesOf; // The op whose attributes have fields.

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

/** The state with a default in each empty field that needs one. `source` is passed to `opDefaults`. */
export function withDefaults(state, source) {
  const op = opOf(state);
  const filled = Object.entries(state).filter(([, value]) => value.trim());
  return { expr: "", target: defaultTarget, ...(op && opDefaults(op, state, source)), ...Object.fromEntries(filled) };
}

export const shownInputs = () => [...rows.keys()];

/** Whether the user can see that field. Until the inputs are known, any of them may count. */
export function isShown(state, field) {
  if (field === "op" || field === "expr") return field === state.kind;
  if (!field.includes(".") || !rows.size) return true;
  return Boolean(form.elements.namedItem(field)) && (state.kind === "op" || !field.startsWith("attr."));
}

/** Fills the form. Fields that already agree are left alone, so that none loses its caret or the focus. */
export function showState(state, names = shownInputs()) {
  const op = opOf(state);
  const meant = withDefaults(state);
  byId("expr-panel").hidden = state.kind !== "expr";
  byId("op-panel").hidden = state.kind !== "op";
  byId("summary").textContent = op?.summary ?? "";
  if (op !== attributesOf) byId("attrs").replaceChildren(...(op?.attrs ?? []).map(attributeField));
  attributesOf = op;
  showRows(names);
  const aside = fieldsAside(state).map((field) => field.replace(/^attr\./, "").replace(".", "'s "));
  byId("aside").hidden = !aside.length;
  byId("aside").textContent = `Set aside until an op can take them: ${aside.join(", ")}.`;

  form.elements.kind.value = state.kind;
  for (const field of form.querySelectorAll("[name]:not([type=radio])")) {
    const value = (field.name === "target" ? meant.target : state[field.name]) ?? "";
    if (field.options) choose(field, value);
    else if (field.value !== value) field.value = value;
    if (field.dataset.usual) field.placeholder = meant[field.name] || field.dataset.usual;
  }
  names.forEach((name, position) => {
    form.elements[`${name}.shape`].placeholder = meant[`${name}.shape`] || meant.shape || "any";
    const usual = usualValues(meant[`${name}.dtype`] ?? meant.dtype, position);
    form.elements[`${name}.values`].placeholder = meant[`${name}.values`] ?? usual;
  });
}

/** Shows the shapes that the kernel was compiled for, where the form left them open. */
export function showShapes(plan) {
  for (const { name, shape } of plan.inputs) {
    const field = form.elements.namedItem(`${name}.shape`);
    if (field && shape) field.placeholder = shape.join("x") || "scalar";
  }
}

function showRows(names) {
  if (String(shownInputs()) === String(names)) return;
  const focused = document.activeElement;
  for (const row of rows.values()) row.remove();
  rows = new Map(names.map((name) => [name, rows.get(name) ?? operandRow(name)]));
  byId("operands").append(...rows.values());
  if (focused !== document.activeElement) focused.focus();
}

function attributeField({ name, description, required, default: usual }) {
  const input = html("input", { name: `attr.${name}`, "data-usual": required ? "required" : String(usual ?? "all") });
  return html("label", { title: description }, name, input);
}

function operandRow(name) {
  const cells = INPUT_PARTS.map((part) => {
    const about = { name: `${name}.${part}`, "aria-label": `${name}: ${part}` };
    const choices = () => [option("", "default"), ...dtypes.map((one) => option(one))];
    return html("td", {}, part === "dtype" ? html("select", about, ...choices()) : html("input", about));
  });
  return html("tr", {}, html("th", { scope: "row", title: name }, name), ...cells);
}
