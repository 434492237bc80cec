// Values typed as a list: `1, 2, 3`, `[[1, 2], [3, 4]]` or `1 2; 3 4`.

const CLOSERS = { "[": "]", "(": ")" };
const WRAPPER = /^(?:\w+\.)?(?:array|tensor)\((.*?)(?:,\s*dtype=[\w.]+)?\)$/;

/** The words as nested arrays. A semicolon ends a row. */
function nest(text) {
  const tokens = text.match(/[[\](),;]|[^\s[\](),;]+/g) ?? [];
  let next = 0;
  const listUntil = (closer, depth) => {
    if (depth > 32) throw new SyntaxError("the lists are nested too deeply");
    const rows = [[]];
    for (let token; (token = tokens[next++]) !== closer; ) {
      if (token === undefined || "])".includes(token)) throw new SyntaxError("the brackets do not match");
      if (token === "," && ",;[(".includes(tokens[next - 2] ?? ",")) {
        throw new SyntaxError("a value is missing before a comma");
      }
      if (token === ";") rows.push([]);
      else if (token !== ",") rows.at(-1).push(Object.hasOwn(CLOSERS, token) ? listUntil(CLOSERS[token], depth + 1) : token);
    }
    if (rows.length > 1 && !rows.at(-1).length) rows.pop();
    // 1; 2; 3 is a list, not a column.
    return rows.length === 1 || rows.every((row) => row.length === 1) ? rows.flat() : rows;
  };
  const items = listUntil(undefined, 0);
  return items.length === 1 ? items[0] : items;
}

function shapeOf(items) {
  if (!Array.isArray(items)) return [];
  const [first = [], ...rest] = items.map(shapeOf);
  const odd = rest.findIndex((shape) => String(shape) !== String(first));
  if (odd < 0) return [items.length, ...first];
  const described = (shape) => (shape.length ? `has ${shape.join("x")} value${String(shape) === "1" ? "" : "s"}` : "is a number");
  throw new SyntaxError(`rows must have one shape, but row 1 ${described(first)} and row ${odd + 2} ${described(rest[odd])}`);
}

/** A list's shape, and `read` of each word in row-major order. A SyntaxError says what is wrong. */
export function parseList(text, read = String) {
  const items = nest(text.replace(WRAPPER, "$1").replace(/\(([^(),\s]+j)\)/g, "$1"));
  return { data: [items].flat(Infinity).map((word) => read(word)), shape: shapeOf(items) };
}
