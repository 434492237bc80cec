// Everything that the form holds, as flat text fields, which is also its form in the URL.
//
// Beside those below there are `attr.NAME` for an op's attributes, and `NAME.dtype`, `NAME.shape`
// and `NAME.values` for an input. A missing field is an empty one.

import { EXAMPLES } from "./examples.js";

const DEFAULTS = { dtype: "float32", device: "auto", stages: "tf,hlo,lhlo,scalar,llvm,ptx" };

export function stateOf(fields) {
  return { ...DEFAULTS, kind: fields.op ? "op" : "expr", ...fields };
}

export function stateFromUrl() {
  const fields = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return stateOf("op" in fields || "expr" in fields ? fields : Object.values(EXAMPLES)[0]);
}

/** In the fragment, which browsers send to no server. */
export function saveToUrl(state) {
  const unused = state.kind === "op" ? "expr" : "op";
  const fields = Object.entries(state).filter(
    ([name, value]) => name !== "kind" && name !== unused && (name === "expr" || value !== (DEFAULTS[name] ?? "")),
  );
  history.replaceState(null, "", `#${new URLSearchParams(fields)}`);
}
