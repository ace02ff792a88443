// Asks for the state each second, draws it, and says so when it cannot be had.

import { LockedError, askForKey, call } from "./api.js";
import { drawCharts } from "./charts.js";
import { byId, setText } from "./dom.js";
import { drawFleet } from "./fleet.js";
import { clockTime } from "./format.js";
import "./prompt.js";
import { query } from "./query.js";
import { drawRequests } from "./requests.js";

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 4000;

let paused = false;
let answeredAt = null;
let modelIsKnown = false;
let wake = () => {};
let wanted = true; // Whether a click has asked for new state, which it gets even while paused.

function showLink(condition, text, banner = "") {
  document.body.dataset.link = condition;
  setText(byId("link"), text);
  setText(byId("banner"), banner);
  byId("banner").hidden = !banner;
}

async function get(path) {
  const response = await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.json();
}

async function refresh() {
  let state;
  try {
    if (!modelIsKnown) setText(byId("model"), (await get("v1/models")).data[0].id);
    state = await get(`ui/state?${new URLSearchParams(query)}`);
  } catch (error) {
    modelIsKnown = false; // What comes back may serve another.
    if (!(error instanceof LockedError)) return showLoss(error);
    showLink("lost", "Locked");
    await askForKey();
    return refresh();
  }
  modelIsKnown = true;
  answeredAt = clockTime(0);
  drawCharts(state);
  drawFleet(state);
  drawRequests(state);
  showAge();
}

function showAge() {
  if (paused) showLink("paused", `Paused at ${answeredAt}`);
  else showLink("live", "Live");
}

function showLoss(error) {
  const causes = { TimeoutError: "does not answer", TypeError: "cannot be reached" };
  const cause = causes[error.name] ?? `answers with an error: ${error.message}`;
  const age = answeredAt ? ` What you see is from ${answeredAt}.` : "";
  showLink("lost", "Disconnected", `The coordinator ${cause}.${age} Trying again.`);
}

function refreshNow() {
  wanted = true;
  wake();
}

byId("pause").onclick = (event) => {
  paused = !paused;
  event.target.textContent = paused ? "Resume" : "Pause";
  refreshNow();
};
document.onvisibilitychange = () => wake();
addEventListener("querychange", refreshNow);

for (;;) {
  const isLost = document.body.dataset.link === "lost";
  if (wanted || (!document.hidden && (!paused || isLost))) {
    wanted = false;
    await refresh().catch((error) => showLink("lost", "Broken", `Reload the page: ${error}`));
  }
  if (!wanted) {
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, INTERVAL_MS);
    });
  }
}
