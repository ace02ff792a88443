// Ribbons for the KV that has lately moved between workers, as wide as their share of transfers.

import { byId, element, legendEntry, shape, showList } from "./dom.js";
import { count } from "./format.js";

const KINDS = {
  handoff: "Handoffs",
  cache: "Cache fetches",
  migration: "Migrations",
  failed: "Failed",
};
const WIDEST = 16;

const canvas = byId("ribbons");
const kindOf = (flow) => (flow.failed ? "failed" : flow.purpose);

/** `anchors` has the element for each address. With `chosen`, only that worker's are drawn. */
export function drawFlows({ flows, windows }, anchors, chosen) {
  const wanted = flows.filter((flow) => !chosen || [flow.source, flow.reader].includes(chosen));
  const ribbons = merge(wanted, anchors);
  const most = Math.max(...ribbons.map((ribbon) => ribbon.count));
  for (const ribbon of ribbons) ribbon.width = 2 + (WIDEST - 2) * (ribbon.count / most);
  const ends = placeEnds(ribbons);
  showList(canvas, ribbons, (ribbon) => ribbon.label, create, (group, ribbon) => {
    const [title, band, dots] = group.children;
    const d = curve(...ends.get(ribbon));
    title.textContent = `${ribbon.label}: ${count(ribbon.count)}`;
    band.setAttribute("stroke-width", ribbon.width);
    band.setAttribute("d", d);
    dots.setAttribute("d", d);
  });

  const total = (kind) => wanted.reduce((n, flow) => n + (kindOf(flow) === kind) * flow.count, 0);
  const leftOut = wanted.some((flow) => !flow.source);
  const scope = `KV transfers in the last ${windows.flows_s} s${chosen ? ` for ${chosen}` : ""}`;
  byId("flow-legend").replaceChildren(
    element("span", "", leftOut ? `${scope} (only the busiest pairs are drawn)` : scope),
    ...Object.entries(KINDS).map(([kind, name]) => legendEntry(kind, `${name} ${count(total(kind))}`)),
  );
}

/** Workers that share an anchor share their ribbons. */
function merge(flows, anchors) {
  const ribbons = new Map();
  const name = (anchor) => anchor.dataset.key ?? `other ${anchor.parentElement.id} workers`;
  for (const flow of flows) {
    const [from, to, kind] = [anchors.get(flow.source), anchors.get(flow.reader), kindOf(flow)];
    if (!from || !to) continue;
    const label = `${KINDS[kind]} from ${name(from)} to ${name(to)}`;
    if (!ribbons.has(label)) ribbons.set(label, { label, kind, from, to, count: 0 });
    ribbons.get(label).count += flow.count;
  }
  return [...ribbons.values()].sort((a, b) => a.label.localeCompare(b.label));
}

/** Stacks the ends at each anchor in the order of where they lead, so that few ribbons cross. */
function placeEnds(ribbons) {
  const frame = canvas.getBoundingClientRect();
  const middle = (anchor) => {
    const box = anchor.getBoundingClientRect();
    return box.top + box.height / 2 - frame.top;
  };
  const ends = new Map();
  const all = ribbons.flatMap((ribbon) => {
    const { from, to, width } = ribbon;
    ends.set(ribbon, [{ anchor: from, other: to, width }, { anchor: to, other: from, width }]);
    return ends.get(ribbon);
  });
  for (const [anchor, stack] of Map.groupBy(all, (end) => end.anchor)) {
    const height = stack.reduce((total, end) => total + end.width + 1, 0);
    const squeeze = Math.min(1, (0.8 * anchor.offsetHeight) / height);
    let y = middle(anchor) - (squeeze * height) / 2;
    for (const end of stack.sort((a, b) => middle(a.other) - middle(b.other))) {
      end.x = anchor.closest("#prefill") ? 0 : frame.width;
      end.y = y + (squeeze * (end.width + 1)) / 2;
      y += squeeze * (end.width + 1);
    }
  }
  return ends;
}

/** Between two workers of one role, it bends into the gap and back. */
function curve(from, to) {
  const gap = canvas.clientWidth;
  const bend = from.x === to.x ? Math.abs(from.x - gap / 4) : gap / 2;
  return `M${from.x} ${from.y}C${bend} ${from.y} ${bend} ${to.y} ${to.x} ${to.y}`;
}

function create({ kind }) {
  const parts = [shape("title", {}), shape("path", { class: "band" }), shape("path", { class: "dots" })];
  return shape("g", { class: kind }, ...parts);
}
