// The dialog that exports the form's program as a C library.

import { call, Problem } from "./api.js";
import { byId, html } from "./dom.js";
import { saveFile } from "./share.js";

let program, inputs;

/** The first input's first size is taken to be the one that varies, wherever it comes first. */
function suggestedShape({ shape }, batch) {
  if (!shape) return "N";
  return shape.map((size, axis) => (axis === 0 && size === batch ? "N" : size)).join(", ") || "scalar";
}

function parseShape(text) {
  if (/^\s*(scalar|\(\s*\)|\[\s*\])\s*$/i.test(text)) return [];
  const sizes = text.replace(/^\s*[([]|,?\s*[)\]]?\s*$/g, "").split(/[,×]|(?<=[\dA-Z])x(?=[\dA-Z])/);
  if (!sizes.every((size) => /^\s*(\d{1,15}|[A-Za-z]\w*)\s*$/.test(size))) {
    throw new Problem(`“${text}” is not a shape: write N, 512 or scalar`);
  }
  return sizes.map((size) => (/^\s*\d/.test(size) ? Number(size) : size.trim()));
}

/** `body` is a compile request, and `plan` its answer. */
export function openExport({ body, plan }) {
  const { op, attrs, expr } = JSON.parse(body);
  const batch = plan.inputs.find(({ shape }) => shape?.length)?.shape[0];
  program = { op, attrs, expr };
  inputs = plan.inputs.map((input) => ({
    ...input,
    field: html("input", { type: "text", value: suggestedShape(input, batch), spellcheck: "false" }),
  }));
  byId("export-shapes").replaceChildren(...inputs.map(({ name, field }) => html("label", {}, `Shape of ${name}`, field)));
  byId("export-message").replaceChildren();
  byId("export-dialog").showModal();
}

async function download() {
  const [name, targets] = [byId("export-name").value.trim(), [byId("export-targets").value]];
  const types = inputs.map(({ name, dtype, field }) => ({ name, dtype, shape: parseShape(field.value) }));
  byId("export-message").textContent = "Exporting…";
  const response = await call("v1/export", JSON.stringify({ ...program, inputs: types, name, targets }));
  saveFile(`${name}.zip`, await response.blob());
  byId("export-dialog").close();
}

byId("export-form").addEventListener("submit", (event) => {
  if (event.submitter?.value === "cancel") return;
  event.preventDefault();
  download().catch((error) => (byId("export-message").textContent = error.message));
});
