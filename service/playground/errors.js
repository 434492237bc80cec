// The one error on show, beside whatever it is about.

import { byId, html } from "./dom.js";
import { paintEditor, rangeOf, select } from "./editor.js";

const box = byId("error");
const row = html("tr", {}, html("td", { colspan: 4 }));
let faulty;

function action(label, act) {
  const button = html("button", { type: "button", class: "small" }, label);
  button.addEventListener("click", act);
  box.append(button);
}

export function clearError() {
  box.hidden = true;
  box.replaceChildren();
  byId("op-panel").after(box);
  row.remove();
  faulty?.removeAttribute("aria-invalid");
  faulty?.removeAttribute("aria-errormessage");
  paintEditor();
}

/** Shows a problem without taking the focus, as the user may be typing. */
export function showError(problem) {
  clearError();
  const range = problem.line && rangeOf(problem);
  const needsKey = problem.status === 401;
  faulty = needsKey ? byId("key") : byId("form").elements.namedItem(range ? "expr" : problem.field);
  if (faulty?.closest("#operands")) {
    row.cells[0].append(box);
    faulty.closest("tr").after(row);
  } else if (problem.field ?? problem.beside) {
    byId("form").elements.namedItem(problem.field ?? problem.beside)?.closest(".fields, .bar")?.after(box);
  }
  faulty?.setAttribute("aria-invalid", true);
  faulty?.setAttribute("aria-errormessage", box.id);
  box.hidden = false;
  box.append(needsKey && !faulty.value ? "This service needs an API key." : problem.message);
  if (needsKey) action("Enter the key", () => byId("key").focus());
  if (range) action("Go to the error", () => select(...range));
  paintEditor(range || undefined);
}

export const revealError = () => box.scrollIntoView({ block: "nearest" });
