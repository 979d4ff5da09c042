// Named items in the browser's local storage, which may be full or forbidden.
//
// Tabs cannot lock it, so an item is as small as one edit: a prompt, a reply, a draft or a setting.
// No tab ever writes back what another may have changed.

import { useSyncExternalStore } from "react";

const PREFIX = "mlxcluster.";
const FORMAT = 2;

const items = new Map<string, unknown>();
/** Changed here, but refused by the browser. They are tried again after every change. */
const unsaved = new Set<string>();
const listeners = new Set<() => void>();
let revision = 0;

readAll();
addEventListener("pageshow", readAll);
addEventListener("storage", ({ key }) => {
  if (key === null) return readAll();
  read(key);
  commit();
});
addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

/** Renders again after every change, in this tab or another. */
export function useStorage(): { isSaved: boolean } {
  useSyncExternalStore(subscribe, () => revision);
  return { isSaved: !unsaved.size };
}

export function get<T>(name: string): T | undefined {
  return items.get(name) as T | undefined;
}

/** The items whose names begin with `prefix`. */
export function all<T>(prefix: string): T[] {
  return [...items].flatMap(([name, value]) => (name.startsWith(prefix) ? [value as T] : []));
}

/** With no value, the item is deleted. */
export function put(name: string, value?: unknown) {
  if (value === undefined) items.delete(name);
  else items.set(name, value);
  if (!write(name)) unsaved.add(name);
  commit();
}

function commit() {
  unsaved.forEach(write);
  revision++;
  listeners.forEach((listener) => listener());
}

/** Whether it worked. */
function write(name: string): boolean {
  try {
    const value = items.get(name);
    if (value === undefined) localStorage.removeItem(PREFIX + name);
    else localStorage.setItem(PREFIX + name, JSON.stringify({ format: FORMAT, value }));
    unsaved.delete(name);
    return true;
  } catch {
    return false;
  }
}

function read(key: string) {
  const name = key.slice(PREFIX.length);
  if (!key.startsWith(PREFIX) || unsaved.has(name)) return;
  items.delete(name);
  try {
    const stored = JSON.parse(localStorage.getItem(key) ?? "null");
    if (stored?.format <= FORMAT) items.set(name, stored.value);
  } catch {
    // A damaged item is left as it is.
  }
}

function readAll() {
  for (const name of [...items.keys()]) read(PREFIX + name);
  try {
    Object.keys(localStorage).forEach(read);
  } catch {
    // Storage is forbidden.
  }
  commit();
}

function subscribe(listener: () => void) {
  listeners.add(listener);
  return () => void listeners.delete(listener);
}
