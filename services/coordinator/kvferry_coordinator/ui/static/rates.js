// Turns the workers' totals into rates.

const COUNTERS = ["prefill_tokens", "generated_tokens", "kv_bytes_sent", "kv_bytes_received"];
const WINDOW_S = 5;

let earlier = [];

/** Adds `rates` to each worker. One is null until it has two readings, as after a restart. */
export function addRates({ workers, clock_s: now }) {
  earlier = earlier.filter(({ at }) => at < now && now - at < WINDOW_S);
  const oldest = earlier[0];
  for (const worker of workers) {
    const before = oldest?.workers.get(worker.address);
    const known = before && now - oldest.at > 0.5 && COUNTERS.every((n) => worker[n] >= before[n]);
    const rate = (name) => (known ? (worker[name] - before[name]) / (now - oldest.at) : null);
    worker.rates = Object.fromEntries(COUNTERS.map((name) => [name, rate(name)]));
  }
  earlier.push({ at: now, workers: new Map(workers.map((worker) => [worker.address, worker])) });
}
