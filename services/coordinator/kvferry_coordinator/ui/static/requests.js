// The waterfall of requests, and the phases of the chosen one.

import { byId, element, legendEntry, segment, setText, showList } from "./dom.js";
import { clockTime, count, duration, roundUp } from "./format.js";
import { changeQuery, query } from "./query.js";

const STAGES = {
  queue: "Waiting for a worker, and for room on it",
  prefill: "Computing the prompt, or waiting for its turn to",
  fetch: "Waiting for room on this worker, and for KV from another",
  decode: "Generating",
  migration: "Paused while it moves to another worker",
  failover: "Its worker failed",
  recompute: "Computing the KV that could not be fetched",
};
const DISTURBANCES = ["failover", "recompute", "migration"];
const NOTHING = {
  recent: "No requests yet.",
  slowest: "No requests in the last few minutes.",
  disturbed: "No recent request has failed, failed over, moved or been recomputed.",
};

const rows = byId("rows");
let drawnFor = "";
let listed = [];

function select(id) {
  changeQuery({ selected: id });
  markSelected();
  drawDetail(listed.find((request) => request.id === id)); // The coordinator may have let it go.
}

export function drawRequests({ requests, selected }) {
  if (selected?.id === query.selected) drawDetail(selected);
  // Rows hold still under a mouse, or the one aimed at would be gone before the click.
  const isHeld = matchMedia("(hover: hover)").matches && rows.matches(":hover");
  rows.classList.toggle("held", isHeld);
  if (isHeld && drawnFor === query.view + query.find) return;
  drawnFor = query.view + query.find;

  listed = requests;
  showList(rows, requests, (request) => request.id, createRow, updateRow);
  drawBars();
  markSelected();
  byId("no-requests").hidden = requests.length > 0;
  setText(byId("no-requests"), query.find ? "No request on record matches." : NOTHING[query.view]);
}

/** The scale fits the rows in sight, so one long request further down does not squash them. */
function drawBars() {
  const height = rows.firstElementChild?.offsetHeight;
  const bottom = rows.scrollTop + rows.clientHeight;
  const inSight = listed.slice(Math.floor(rows.scrollTop / height), Math.ceil(bottom / height));
  const scale = roundUp(Math.max(0.01, ...inSight.map((request) => request.elapsed_s)));
  const ticks = listed.length ? ["0", duration(scale / 2), duration(scale)] : [];
  byId("axis").replaceChildren(...ticks.map((text) => element("span", "", text)));
  listed.forEach((request, index) => {
    const pieces = phasesOf(request).map((phase) => piece(phase, scale));
    rows.children[index].querySelector(".bar").replaceChildren(...pieces);
  });
}

/** Each phase lasts until the next one starts. */
function phasesOf({ phases, elapsed_s: end }) {
  return phases.map((phase, index) => ({
    ...phase,
    length_s: (phases[index + 1]?.start_s ?? end) - phase.start_s,
  }));
}

const piece = (phase, scale) => segment(phase.stage, phase.start_s / scale, phase.length_s / scale);

function markSelected() {
  for (const row of rows.children) row.ariaPressed = row.dataset.key === query.selected;
}

function createRow(request) {
  const cells = ["muted", "id", "number", "number", "number", "bar", "outcome"];
  const row = element("button", "row", ...cells.map((name) => element("span", name)));
  row.children[0].textContent = clockTime(request.age_s);
  row.children[1].textContent = request.trace_id.slice(0, 8);
  row.onclick = () => select(request.id);
  return row;
}

function updateRow(row, request) {
  const [, , tokens, first, total, , outcome] = row.children;
  setText(tokens, `${count(request.prompt_tokens)} → ${count(request.output_tokens)}`);
  setText(first, duration(request.first_token_s));
  setText(total, duration(request.elapsed_s));
  const failed = !["ok", "running", "closed"].includes(request.outcome);
  const event = DISTURBANCES.find((stage) => request.phases.some((each) => each.stage === stage));
  const name = request.outcome.replaceAll("_", " ");
  outcome.className = `outcome ${failed ? "failed" : (event ?? "")}`;
  setText(outcome, event && !failed ? `${name}, ${event}` : name);
}

function drawDetail(request) {
  const panel = byId("detail");
  panel.querySelector(".empty").hidden = true;
  panel.querySelector("dl").hidden = false;
  const prompt = `${count(request.prompt_tokens)} in (${count(request.cached_tokens)} cached)`;
  const outcome = request.outcome.replaceAll("_", " ");
  setText(byId("detail-summary"), `${outcome} · ${prompt} · ${count(request.output_tokens)} out`);
  setText(byId("detail-trace"), request.trace_id);
  setText(byId("detail-id"), request.id);
  byId("phases").replaceChildren(
    ...phasesOf(request).flatMap((phase) => [
      stageEntry(phase.stage),
      element("span", "id", phase.worker),
      element("span", "bar", piece(phase, request.elapsed_s)),
      element("span", "number", duration(phase.length_s)),
    ]),
  );
}

function stageEntry(stage) {
  return Object.assign(legendEntry(stage, stage), { title: STAGES[stage], className: "stage" });
}

rows.onscroll = drawBars;
byId("stage-legend").append(...Object.keys(STAGES).map(stageEntry));
for (const button of byId("views").children) {
  button.onclick = () => {
    for (const each of byId("views").children) each.ariaPressed = each === button;
    changeQuery({ view: button.value });
  };
}
byId("request-filter").oninput = (event) => changeQuery({ find: event.target.value.trim() });
