// Everything that the form holds, as flat text fields, and where they are kept between visits.
//
// Beside those below there are `attr.NAME` for an op's attributes, and `NAME.dtype`, `NAME.shape`
// and `NAME.values` for an input. A missing field is an empty one. Fields outlive their rows, so
// nothing is lost while a name is briefly absent from the program.

import { EXAMPLES } from "./examples.js";

export const INPUT_PARTS = ["dtype", "shape", "values"];

/** A field with this prefix holds a setting that the present op cannot take. */
export const ASIDE = "aside:";

export const fieldsAside = (state) =>
  Object.keys(state).filter((name) => name.startsWith(ASIDE)).map((name) => name.slice(ASIDE.length));

const DEFAULTS = { dtype: "float32", device: "auto", precision: "highest", stages: "tf,hlo,lhlo,scalar,llvm,ptx" };

export function stateOf(fields) {
  return { ...DEFAULTS, op: "Exp", expr: "exp(x)", kind: fields.op ? "op" : "expr", ...fields };
}

/** The state of this entry in the tab's history, which for a new link is what the link says. */
export function savedState() {
  const draft = JSON.parse(sessionStorage.getItem("draft"));
  sessionStorage.removeItem("draft");
  if (history.state) return draft?.href === location.href ? draft.state : history.state;
  const fields = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  delete fields.kind;
  return stateOf("op" in fields || "expr" in fields ? fields : Object.values(EXAMPLES)[0]);
}

/** The fields on show as a URL's fragment, which browsers send to no server. */
function fragment(state, isShown) {
  const fields = Object.entries(state).filter(
    ([name, value]) => name !== "kind" && !name.startsWith(ASIDE) && isShown(name) && (name === "expr" || value !== (DEFAULTS[name] ?? "")),
  );
  return `#${new URLSearchParams(fields)}`;
}

export const save = (state, isShown) => history.replaceState(state, "", fragment(state, isShown));

/** Starts a new entry, so that Back returns to the one before. */
export const branch = () => history.pushState(history.state, "", location.href);

/** Keeps the last edits of a page that is closing. Browsers ration `save`, so it cannot follow every key. */
export const saveDraft = (state) => sessionStorage.setItem("draft", JSON.stringify({ href: location.href, state }));
