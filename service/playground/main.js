// The playground: what each edit, key and button sets off.

import { ask, call, curlCommand } from "./api.js";
import { byId, option } from "./dom.js";
import { showError } from "./editor.js";
import { EXAMPLES, startingFields } from "./examples.js";
import { offer, opOf, readForm, updateForm, writeForm } from "./form.js";
import { compileBody, executeBody } from "./requests.js";
import { parseAnswer, showResult } from "./result.js";
import { sampleInputs } from "./samples.js";
import { copy, downloadCubin } from "./share.js";
import { chooseStages, showKernel, shownStages } from "./stages.js";
import { saveToUrl, stateFromUrl, stateOf } from "./state.js";

const TYPING_PAUSE_MS = 400;

let hasCatalog = false;
let latest = new AbortController();
let typingTimer;
let compiled; // { body, plan } for the kernel on show.
let lastRun; // The body whose result is on show.

const currentState = () => ({ ...readForm(), stages: shownStages() });

function markStale(isStale) {
  byId("stages").classList.toggle("stale", isStale);
  byId("facts").classList.toggle("stale", isStale);
  byId("download").disabled = isStale;
}

function report(error) {
  if (error.name === "AbortError") return;
  showError(error);
  if (error.status !== 401) return;
  byId("error").textContent = byId("key").value ? error.message : "This service needs an API key: type one above.";
  byId("key").focus();
}

/** Only the latest request may change the page. Aborting the others also stops their work. */
function supersede() {
  clearTimeout(typingTimer);
  latest.abort();
  latest = new AbortController();
  return latest.signal;
}

async function attempt(work) {
  const signal = supersede();
  document.body.ariaBusy = true;
  try {
    await loadCatalog(signal);
    const state = currentState();
    saveToUrl(state);
    await work(state, signal);
    showError();
  } catch (error) {
    report(error);
  }
  if (!signal.aborted) document.body.ariaBusy = false;
}

async function loadCatalog(signal) {
  if (hasCatalog) return;
  const [ops, targets] = await Promise.all(["v1/ops", "v1/targets"].map((path) => ask(path, null, signal)));
  offer({ ...ops, ...targets });
  hasCatalog = true;
  writeForm(stateFromUrl());
}

async function compile(state, signal) {
  markStale(true);
  const body = compileBody(state, opOf(state));
  // In turn, so that the timings are of a compile that had the service to itself.
  const plan = await ask("v1/compile", body, signal);
  const { stages } = await ask("v1/explain", body, signal);
  compiled = { body, plan };
  showKernel(plan, stages);
  markStale(false);
}

async function compileIfChanged(state, signal) {
  markStale(true);
  if (compiled?.body === compileBody(state, opOf(state))) markStale(false);
  else await compile(state, signal);
}

async function run(state, signal) {
  await compileIfChanged(state, signal);
  const inputs = sampleInputs(state, compiled.plan);
  const body = executeBody(state, opOf(state), inputs);
  const answer = parseAnswer(await (await call("v1/execute", body, signal)).text());
  lastRun = body;
  showResult(answer, inputs);
  byId("result").classList.remove("stale");
}

function load(state) {
  saveToUrl(state);
  writeForm(state);
  chooseStages(state.stages);
  byId("result").hidden = true;
  attempt(compile);
}

function onEdit({ target }) {
  const state = currentState();
  const kept = { target: state.target, device: state.device, stages: state.stages };
  if (target.id === "example") return load(stateOf({ ...EXAMPLES[target.value], ...kept }));
  byId("example").value = "";
  if (opOf(state) && ["op", "kind"].includes(target.name)) {
    return load(stateOf({ ...startingFields(opOf(state), state.dtype), ...kept, expr: state.expr }));
  }
  if (!hasCatalog) saveToUrl({ ...stateFromUrl(), ...state }); // Loading it reads the URL again.
  supersede();
  updateForm(state);
  byId("result").classList.add("stale");
  document.body.ariaBusy = true;
  typingTimer = setTimeout(() => attempt(compileIfChanged), TYPING_PAUSE_MS);
}

function onClick(id, action) {
  byId(id).addEventListener("click", () => action().catch(report));
}

byId("example").append(option("", "Examples…"), ...Object.keys(EXAMPLES).map((name) => option(name)));
byId("example").options[0].disabled = true;
byId("form").addEventListener("input", onEdit);
byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(compile);
});
byId("toggles").addEventListener("input", () => saveToUrl(currentState()));
addEventListener("hashchange", () => load(stateFromUrl()));
addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  attempt(run);
});

onClick("run", () => attempt(run));
onClick("download", () => downloadCubin(compiled.plan));
onClick("run-curl", () => copy(curlCommand("v1/execute", lastRun), "command"));
onClick("curl", async () => {
  const state = currentState();
  await copy(curlCommand("v1/compile", compileBody(state, opOf(state))), "command");
});
onClick("share", async () => {
  saveToUrl(currentState());
  await copy(location.href, "link");
});

// The key lasts as long as the tab, and never goes into a URL.
byId("key").value = sessionStorage.getItem("key") ?? "";
byId("key").addEventListener("change", () => {
  sessionStorage.setItem("key", byId("key").value);
  attempt(compile);
});

load(stateFromUrl());
