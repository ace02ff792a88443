// What the page asks the coordinator for, beyond what it always sends.

export const query = { view: "recent", find: "", selected: "", worker: "" };

export function changeQuery(changes) {
  Object.assign(query, changes);
  dispatchEvent(new Event("querychange"));
}
