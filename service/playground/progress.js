// What a slow request is doing, and for how long.

import { byId } from "./dom.js";

const TICK_MS = 250; // Quicker work ends before it is shown, so the page does not flicker.

let ticker;

export function hideProgress() {
  clearInterval(ticker);
  byId("progress").hidden = true;
}

export function showProgress(activity) {
  clearInterval(ticker);
  const started = performance.now();
  byId("activity").textContent = activity;
  ticker = setInterval(() => {
    byId("elapsed").textContent = `${((performance.now() - started) / 1000).toFixed(1)} s`;
    byId("progress").hidden = false;
  }, TICK_MS);
}
