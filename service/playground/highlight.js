// One colouring for expressions and for every stage: their words are much alike.

import { html } from "./dom.js";

const KINDS = {
  comment: /(?:\/\/(?<=^\s*\/\/)|#(?!\d)|;(?<=^\s*;)).*/,
  name: /[%@$][\w.$]+/,
  type: /tensor<[^>]*>+|\b(?:ptr|void|half|float|double|bool|pred|i1|(?:bf|[ifusb]|b?float|u?int|complex)(?:8|16|32|64|128))\b/,
  number: /(?<![\w.])(?:0[xfd][\dA-Fa-f]+|\d+\.?\d*(?:e[+-]?\d+)?)/,
  call: /\b[A-Za-z_][\w.]*(?="?\()|\b[a-z](?<=%[\w.]+ = .)[\w.]*|\b[a-z](?<=^\t.)\w*/,
};
const TOKEN = new RegExp(
  Object.entries(KINDS).map(([kind, pattern]) => `(?<${kind}>${pattern.source})`).join("|"),
  "gm",
);
const MOST_COLOURED = 60_000;

/** The text as nodes. Far down a long listing it stays plain, which keeps the page quick. */
export function highlighted(text) {
  const nodes = new DocumentFragment();
  let end = 0;
  for (const match of text.slice(0, MOST_COLOURED).matchAll(TOKEN)) {
    const kind = Object.keys(KINDS).find((name) => match.groups[name]);
    nodes.append(text.slice(end, match.index), html("span", { class: kind }, match[0]));
    end = match.index + match[0].length;
  }
  nodes.append(text.slice(end));
  return nodes;
}
