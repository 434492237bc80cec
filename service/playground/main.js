// The playground: what each edit, key and button sets off.

import { ask, call, curlCommand } from "./api.js";
import { carrySettings, setAsideMisfits } from "./carrying.js";
import { byId, option } from "./dom.js";
import { paintEditor } from "./editor.js";
import { clearError, revealError, showError } from "./errors.js";
import { EXAMPLES } from "./examples.js";
import { isShown, offer, opOf, showShapes, showState, withDefaults } from "./form.js";
import { clearLineTimes, showProfile } from "./profile.js";
import { compileProgram, inputNames, kernelKey } from "./program.js";
import { hideProgress, showProgress } from "./progress.js";
import { openExport } from "./export.js";
import { executeBody } from "./requests.js";
import { showResult } from "./result.js";
import { inFormTerms, sampleInputs } from "./samples.js";
import { copy, downloadCubin } from "./share.js";
import { chooseStages, showKernel, shownStages } from "./stages.js";
import { ASIDE, branch, save, savedState, saveDraft, stateOf } from "./state.js";
import { parseAnswer } from "./tensors.js";

const TYPING_PAUSE_MS = 400;

let state;
let chosenDtype; // The user's own choice, which comes back after an op that cannot take it.
let hasCatalog = false;
let latest = new AbortController();
let typingTimer;
let compiled; // What `compileProgram` gave for the kernel on show, and its `key`.
let isCarried = false; // Whether the settings are another op's, and have yet to be tried on this one.
let isPickingByKey = false; // Whether the Examples menu is being stepped through.
let isExample = false; // Whether the form holds an example, unedited.
let lastRun; // The body whose result is on show.

const saveState = () => save(state, (field) => isShown(state, field));

function markStale(isStale) {
  byId("stages").classList.toggle("stale", isStale);
  byId("facts").classList.toggle("stale", isStale);
}

/** Only the latest request may change the page. Aborting the others also stops their work. */
function supersede() {
  clearTimeout(typingTimer);
  hideProgress();
  latest.abort();
  latest = new AbortController();
  return latest.signal;
}

/** Does `work` in place of any that is under way. With `reveal`, an error is scrolled into view. */
async function attempt(work, { reveal = false } = {}) {
  const signal = supersede();
  document.body.ariaBusy = true;
  try {
    saveState();
    await loadCatalog(signal);
    await work(signal);
    clearError();
  } catch (error) {
    if (signal.aborted) return;
    showError(error);
    if (reveal) revealError();
  }
  if (signal.aborted) return;
  hideProgress();
  document.body.ariaBusy = false;
}

async function loadCatalog(signal) {
  if (hasCatalog) return;
  const [ops, targets] = await Promise.all(["v1/ops", "v1/targets"].map((path) => ask(path, null, signal)));
  offer({ ...ops, ...targets });
  hasCatalog = true;
  showState(state);
}

async function compile(signal, { again = false } = {}) {
  markStale(true);
  showProgress("Compiling");
  if (isCarried) await setAsideMisfits(state, signal);
  isCarried = false;
  const names = await inputNames(state, signal);
  showState(state, names);
  saveState();
  if (again || !compiled || compiled.key !== kernelKey(state, names, compiled.deciding)) {
    // These two are sent in turn, so that the timings are of a compile that had the service to itself.
    const kernel = await compileProgram(state, names, signal);
    const { stages } = await ask("v1/explain", kernel.body, signal);
    compiled = { ...kernel, key: kernelKey(state, names, kernel.deciding) };
    showKernel(kernel.plan, stages);
  }
  showShapes(compiled.plan);
  markStale(false);
}

const recompile = (signal) => compile(signal, { again: true });

async function run(signal, { profile } = {}) {
  byId("result").classList.add("stale");
  await compile(signal);
  showProgress("Running");
  const meant = withDefaults(state);
  const inputs = sampleInputs(meant, compiled.plan);
  const body = executeBody(meant, opOf(meant), inputs, profile);
  const response = await call("v1/execute", body, signal).catch((error) =>
    Promise.reject(signal.aborted ? error : inFormTerms(error, inputs)),
  );
  const answer = parseAnswer(await response.text());
  lastRun = body;
  showProfile(answer.profile, meant.kind === "expr" ? meant.expr : "");
  showResult(answer, inputs, compiled.plan);
  byId("result").classList.remove("stale");
}

/** The kernel of what the form says now, which may be ahead of the panes. */
async function currentKernel() {
  await loadCatalog();
  return compileProgram(state, await inputNames(state));
}

function load(loaded) {
  state = loaded;
  chosenDtype = state.dtype;
  isCarried = isExample = false;
  clearError();
  showState(state, []);
  paintEditor();
  chooseStages(state.stages);
  byId("result").hidden = true;
  showProfile();
  attempt(recompile);
}

function loadExample(name) {
  const { target = "", device, stages } = state;
  saveState();
  // Each arrow key picks an example, and those that are only passed need no entry of their own.
  if (!(isPickingByKey && isExample)) branch();
  load(stateOf({ ...EXAMPLES[name], target, device, stages }));
  isExample = true;
}

function followProgram() {
  const op = opOf(state);
  state.dtype = op ? [chosenDtype, "float32", "int32", ...op.dtypes].find((one) => op.dtypes.includes(one)) : chosenDtype;
  carrySettings(state);
}

function onEdit({ target }) {
  if (target.id === "example") return loadExample(target.value);
  byId("example").value = "";
  isExample = false;
  state[target.name] = target.value;
  delete state[ASIDE + target.name];
  if (target.name === "dtype") chosenDtype = target.value;
  isCarried = target.name === "op" || target.name === "kind";
  if (isCarried) followProgram();
  supersede();
  showState(state, opOf(state)?.inputs);
  paintEditor();
  clearLineTimes();
  byId("result").classList.add("stale");
  document.body.ariaBusy = true;
  const isTyped = target.type === "text" || target.type === "textarea";
  typingTimer = setTimeout(() => attempt(compile), isTyped ? TYPING_PAUSE_MS : 0);
}

function onClick(id, action) {
  byId(id).addEventListener("click", () =>
    action().catch((error) => {
      showError(error);
      revealError();
    }),
  );
}

byId("example").append(option("", "Examples…"), ...Object.keys(EXAMPLES).map((name) => option(name)));
byId("example").options[0].disabled = true;
for (const event of ["keydown", "pointerdown", "blur"]) {
  byId("example").addEventListener(event, () => (isPickingByKey = event === "keydown"));
}
byId("form").addEventListener("input", onEdit);
byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(recompile, { reveal: true });
});
byId("toggles").addEventListener("input", () => {
  state.stages = shownStages();
  saveState();
});
addEventListener("popstate", () => {
  byId("example").value = "";
  load(savedState());
});
addEventListener("pagehide", () => saveDraft(state));
addEventListener("pageshow", ({ persisted }) => persisted && load(savedState()));
addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  attempt(run, { reveal: true });
});

onClick("run", () => attempt(run, { reveal: true }));
onClick("run-profiled", () => attempt((signal) => run(signal, { profile: true }), { reveal: true }));
onClick("stop", () => attempt(async () => byId("run").focus()));
onClick("download", async () => downloadCubin((await currentKernel()).plan));
onClick("export", async () => openExport(await currentKernel()));
onClick("curl", async () => copy(curlCommand("v1/compile", (await currentKernel()).body), "command"));
onClick("run-curl", () => copy(curlCommand("v1/execute", lastRun), "command"));
onClick("share", async () => {
  saveState();
  await copy(location.href, "link");
});

// The key lasts as long as the tab, and never goes into a URL.
byId("key").value = sessionStorage.getItem("key") ?? "";
byId("key").addEventListener("change", () => {
  sessionStorage.setItem("key", byId("key").value);
  attempt(recompile);
});

load(savedState());
