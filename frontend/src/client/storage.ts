/** JSON in the browser's storage, which a page may forbid, fill or clear. */

export type Area = "sessionStorage" | "localStorage";

// Where storage is forbidden or full, this still lasts as long as the page.
const unsaved = new Map<string, unknown>();

export function read(area: Area, key: string): unknown {
  if (unsaved.has(area + key)) return unsaved.get(area + key);
  try {
    const stored = globalThis[area].getItem(key);
    return stored === null ? undefined : JSON.parse(stored);
  } catch {
    return undefined;
  }
}

export function keys(area: Area): string[] {
  try {
    return Object.keys(globalThis[area]);
  } catch {
    return [];
  }
}

/** Without a value, it erases the key. */
export function write(area: Area, key: string, value?: unknown): void {
  unsaved.set(area + key, value);
  try {
    if (value === undefined) globalThis[area].removeItem(key);
    else globalThis[area].setItem(key, JSON.stringify(value));
    unsaved.delete(area + key);
  } catch {
    // It is in `unsaved`.
  }
}
