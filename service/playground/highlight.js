// Colours for Python, and for the stages, whose words are much alike.

import { html } from "./dom.js";

const MOST_COLOURED = 60_000;

/** From a pattern for each class, a function that gives a text's nodes. */
function highlighter(kinds) {
  const groups = Object.entries(kinds).map(([kind, pattern]) => `(?<${kind}>${pattern.source})`);
  const token = new RegExp(groups.join("|"), "gmu");
  return (text) => {
    const nodes = new DocumentFragment();
    let end = 0;
    // Far down a long listing it stays plain, which keeps the page quick.
    for (const match of text.slice(0, MOST_COLOURED).matchAll(token)) {
      const kind = Object.keys(kinds).find((name) => match.groups[name]);
      nodes.append(text.slice(end, match.index), html("span", { class: kind }, match[0]));
      end = match.index + match[0].length;
    }
    nodes.append(text.slice(end));
    return nodes;
  };
}

export const highlightStage = highlighter({
  comment: /(?:\/\/(?<=^\s*\/\/)|#(?!\d)|;(?<=^\s*;)).*/,
  name: /[%@$][\w.$]+/,
  type: /tensor<[^>]*>+|\b(?:ptr|void|half|float|double|bool|pred|i1|(?:bf|[ifusb]|b?float|u?int|complex)(?:8|16|32|64|128))\b/,
  number: /(?<![\w.])(?:0[xfd][\dA-Fa-f]+|\d+\.?\d*(?:e[+-]?\d+)?)/,
  call: /\b[A-Za-z_][\w.]*(?="?\()|\b[a-z](?<=%[\w.]+ = .)[\w.]*|\b[a-z](?<=^\t.)\w*/,
});

export const highlightPython = highlighter({
  comment: /#.*/,
  string: /"""[^]*?"""|'''[^]*?'''|"[^"\n]*"|'[^'\n]*'/,
  keyword: /(?<![\p{XIDC}.])(?:def|return|for|in|if|elif|else|and|or|not|is|import|from|as|lambda|while|break|continue|assert|raise|pass|True|False|None)(?!\p{XIDC})/u,
  module: /(?<![\p{XIDC}.])(?:np|numpy|jnp|math|tf|scipy)\.(?:(?:linalg|special|math|nn|raw_ops)\.)?/u,
  type: /\b(?:bool|(?:b?float|u?int|complex)(?:8|16|32|64|128))\b/,
  number: /(?<![\p{XIDC}.])(?:0[xob][\dA-Fa-f_]+|(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?j?)/u,
  call: /(?<!\p{XIDC})[\p{XIDS}_]\p{XIDC}*(?=\()/u,
});
