// The compiled kernel: its id and timings, and a pane for each stage of its lowering.

import { byId, html, timingFacts } from "./dom.js";
import { highlightStage } from "./highlight.js";

const STAGES = {
  tf: "typed graph of ops",
  hlo: "StableHLO primitives",
  lhlo: "fused loops over buffers",
  scalar: "loop body, math expanded",
  llvm: "tiled and vectorised",
  ptx: "what the GPU is given",
  plan: "how to launch it",
};

const panes = Object.entries(STAGES).map(([name, about]) => {
  const toggle = html("input", { type: "checkbox" });
  const size = html("span", { class: "note size" });
  const code = html("pre", { tabindex: 0, role: "region", "aria-label": `${name} stage` });
  const heading = html("div", {}, html("h3", {}, name), html("span", { class: "note" }, about), size);
  const pane = html("article", { class: "pane" }, heading, code);
  byId("toggles").append(html("label", {}, toggle, name));
  byId("stages").append(pane);
  toggle.addEventListener("input", () => (pane.hidden = !toggle.checked));
  return { name, toggle, size, code, pane };
});

export const shownStages = () => String(panes.filter((one) => one.toggle.checked).map((one) => one.name));

export function chooseStages(names) {
  for (const { name, toggle, pane } of panes) {
    toggle.checked = names.split(",").includes(name);
    pane.hidden = !toggle.checked;
  }
}

function planText({ inputs, outputs, alignment, scratch_bytes, status, faults, launches, steps, abi }) {
  const text = JSON.stringify({ inputs, outputs, alignment, scratch_bytes, status, faults, launches, steps, abi }, null, 2);
  return text.replace(/\[[\d\s,]*\]|\{[^{}[\]]*\}/g, (innermost) => innermost.replace(/\s+/g, " "));
}

export function showKernel(plan, stages) {
  const shortId = plan.id.replace(/(?<=-[0-9a-f]{8})[0-9a-f]+$/, "");
  byId("facts").replaceChildren(html("code", { title: plan.id }, shortId), ...timingFacts(plan));
  for (const { name, size, code } of panes) {
    const text = (stages[name] ?? planText(plan)).trim();
    const lines = text.split("\n").length;
    size.textContent = `${lines.toLocaleString("en")} line${lines > 1 ? "s" : ""}`;
    code.replaceChildren(highlightStage(text));
  }
}
