/** What a chat keeps in the tab's sessionStorage, to go on after a reload. */

import type { Submission } from "./protocol.js";

const VERSION = 1;

export interface Saved {
  session?: string;
  box: string;
  /** The turn that the box will replace, and what the box held before. */
  editing?: { id: string; setAside: string };
  open?: Submission;
}

// Where storage is forbidden or full, this still carries a chat over a remount.
const unsaved = new Map<string, Saved>();

export function load(key: string): Saved | undefined {
  try {
    const stored = unsaved.get(key) ?? JSON.parse(sessionStorage.getItem(key) ?? "");
    return stored.version === VERSION && typeof stored.box === "string" ? stored : undefined;
  } catch {
    return undefined;
  }
}

export function save(key: string, saved: Saved): void {
  const stored = { version: VERSION, ...saved };
  try {
    sessionStorage.setItem(key, JSON.stringify(stored));
    unsaved.delete(key);
  } catch {
    unsaved.set(key, stored);
  }
}
