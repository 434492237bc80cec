// Copying text to the clipboard, and saving files.

import { call } from "./api.js";
import { byId, html } from "./dom.js";

let toastTimer;

export async function copy(text, what) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Browsers give the clipboard to loopback and HTTPS pages only.
    const dialog = byId("manual-copy");
    dialog.querySelector("textarea").value = text;
    dialog.showModal();
    dialog.querySelector("textarea").select();
    return;
  }
  byId("toast").textContent = `Copied the ${what}`;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => byId("toast").replaceChildren(), 2000);
}

export function saveFile(name, blob) {
  const href = URL.createObjectURL(blob);
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Saves a kernel's cubin. It is fetched, as a plain link could not carry the API key. */
export async function downloadCubin({ id }) {
  const response = await call(`v1/kernels/${id}/cubin`);
  saveFile(`${id}.cubin`, await response.blob());
}
