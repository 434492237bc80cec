// Calls to the service. Paths are relative, so the page also works behind a proxy's prefix.

import { byId } from "./dom.js";

/**
 * A failure to show: the service's problem, or a fault that the page found in the form's `field`.
 * If no field is at fault, `beside` may name the one to show it next to.
 */
export class Problem extends Error {
  constructor(detail, { status, line, column, input, field, beside } = {}) {
    super(detail);
    Object.assign(this, { status, line, column, input, field, beside });
  }
}

const apiKey = () => byId("key").value.trim();

/** Posts `body`, which is JSON text, or gets the path if there is none. */
export async function call(path, body, signal) {
  if (/[^!-~]/.test(apiKey())) {
    throw new Problem("an API key is printable ASCII with no spaces", { status: 401 });
  }
  const headers = {
    ...(body && { "Content-Type": "application/json" }),
    ...(apiKey() && { Authorization: `Bearer ${apiKey()}` }),
  };
  const response = await fetch(path, { method: body ? "POST" : "GET", body, headers, signal }).catch(
    (error) => Promise.reject(signal?.aborted ? error : new Problem("the service is not answering")),
  );
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Problem(problem.detail ?? `the service answered ${response.status}`, problem);
}

export const ask = async (path, body, signal) => (await call(path, body, signal)).json();

/** The same request for a shell. The key stays out of it, as it may be pasted anywhere. */
export function curlCommand(path, body) {
  const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const key = apiKey() ? ' -H "Authorization: Bearer $KERNELMILL_API_KEY"' : "";
  const url = quoted(new URL(path, location.origin + location.pathname).href);
  // An argument may be 128 KiB at most, and a here-document any length.
  const data = body.length < 8000 ? quoted(body) : `@- <<'JSON'\n${body}\nJSON`;
  return `curl -sS --fail-with-body ${url}${key} \\\n  -H 'Content-Type: application/json' -d ${data}`;
}
