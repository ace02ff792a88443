// The latency and throughput charts.

import { byId, element, legendEntry, setText, shape } from "./dom.js";
import { clockTime, count, duration, roundUp } from "./format.js";

const WIDTH = 1000;
const HEIGHT = 100;
const SHORTEST_SPAN_S = 60;

const spread = (field) => [
  { name: "median", className: "median", of: (point) => point[field]?.[0] },
  { name: "p95", className: "tail", of: (point) => point[field]?.[1] },
];

class Chart {
  #state = null;
  #pointer = null;

  constructor(title, format, series, idleValue = null) {
    Object.assign(this, { format, series, idleValue });
    this.figures = element("p", "figures");
    this.when = element("span", "muted");
    this.top = element("span", "top");
    this.from = element("span");
    this.plot = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" });
    this.plot.onpointermove = (event) => {
      const box = this.plot.getBoundingClientRect();
      this.#point((event.clientX - box.left) / box.width);
    };
    this.plot.onpointerleave = () => this.#point(null);
    const heading = element("div", "heading", element("h2", "", title), this.when);
    const plot = element("div", "plot", this.plot, this.top);
    const axis = element("div", "axis", this.from, element("span", "", "now"));
    byId("charts").append(element("section", "chart", heading, this.figures, plot, axis));
  }

  draw(state) {
    this.#state = state;
    const { history, windows } = state;
    const oldest = history[0]?.age_s ?? 0;
    const span = Math.max(1, Math.ceil(oldest / SHORTEST_SPAN_S)) * SHORTEST_SPAN_S;
    const highest = Math.max(0, ...this.series.flatMap(({ of }) => history.map((p) => of(p) ?? 0)));
    const top = highest ? roundUp(highest) : 1;
    const x = (point) => WIDTH * (1 - point.age_s / span);
    const y = (value) => HEIGHT * (1 - value / top);

    const shapes = [];
    for (const { of, className } of this.series.toReversed()) {
      for (const run of runs(history.filter((point) => of(point) != null), 2.5 * windows.interval_s)) {
        const line = `M${run.map((point) => `${x(point)} ${y(of(point))}`).join("L")}h0`;
        const area = `${line}V${HEIGHT}H${x(run[0])}z`;
        shapes.push(shape("path", { d: area, class: `area ${className}` }));
        const lone = run.length === 1 ? " lone" : "";
        shapes.push(shape("path", { d: line, class: `line ${className}${lone}` }));
      }
    }
    const shown = this.#shownPoint(span);
    const pointed = shown && this.#pointer != null;
    if (pointed) shapes.push(shape("path", { d: `M${x(shown)} 0V${HEIGHT}`, class: "cursor" }));
    this.plot.replaceChildren(...shapes);

    const isCurrent = shown && shown.age_s < 2.5 * windows.interval_s;
    const isIdle = !pointed && !isCurrent && this.idleValue != null;
    this.figures.replaceChildren(
      ...this.series.flatMap(({ name, className, of }) => [
        element("b", "", this.format(isIdle ? this.idleValue : shown && of(shown))),
        legendEntry(className, name),
      ]),
    );
    setText(this.when, shown && !isIdle && (pointed || !isCurrent) ? `at ${clockTime(shown.age_s)}` : "");
    setText(this.top, highest ? this.format(top) : "");
    setText(this.from, `${span / 60} min ago`);
  }

  /** The one under the pointer, or else the latest. */
  #shownPoint(span) {
    const age = span * (1 - (this.#pointer ?? 1));
    const distance = (point) => Math.abs(point.age_s - age);
    const known = this.#state.history.filter((point) => this.series[0].of(point) != null);
    return known.sort((a, b) => distance(a) - distance(b))[0];
  }

  #point(fraction) {
    this.#pointer = fraction;
    if (this.#state) this.draw(this.#state);
  }
}

/** Splits points where nothing was measured, so that no line is drawn across idle time. */
function runs(points, longestGap) {
  const found = [];
  points.forEach((point, index) => {
    if (!index || points[index - 1].age_s - point.age_s > longestGap) found.push([]);
    found.at(-1).push(point);
  });
  return found;
}

const tokens = [{ name: "tokens/s", className: "output", of: (point) => point.tokens_per_s }];
const charts = [
  new Chart("Time to first token", duration, spread("first_token_s")),
  new Chart("Time between tokens", duration, spread("token_gap_s")),
  new Chart("Output", count, tokens, 0),
];

export function drawCharts(state) {
  for (const chart of charts) chart.draw(state);
}
