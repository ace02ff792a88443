// Calls the coordinator with the API key, which is kept only for as long as the tab.

import { byId } from "./dom.js";

const KEY = "kvferry-api-key";
const dialog = byId("key-dialog");

export class LockedError extends Error {}

export async function call(path, options = {}) {
  const key = sessionStorage.getItem(KEY);
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) throw new LockedError("the API key is missing or wrong");
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `HTTP ${response.status}`);
  }
  return response;
}

/** Resolves once a key has been entered. */
export function askForKey() {
  byId("key-note").textContent = sessionStorage.getItem(KEY)
    ? "The coordinator refused that key."
    : "This coordinator needs a key. It is kept until you close this tab.";
  sessionStorage.removeItem(KEY);
  const form = dialog.querySelector("form");
  dialog.onclose = () => dialog.open || dialog.showModal(); // Nothing behind it works without one.
  dialog.showModal();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY, form.elements.key.value.trim());
      form.reset();
      dialog.onclose = null;
      dialog.close();
      resolve();
    };
  });
}
