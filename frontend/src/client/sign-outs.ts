/**
 * Carries a sign-out to every tab of the site. It is a mark in localStorage and not a message, so a
 * tab that was frozen, or is reloaded later, finds it too.
 */

import type { Claim } from "./claim.js";
import { read, write } from "./storage.js";

const KEY = "earlyfill:sign-outs";
const EVENT = "earlyfill-sign-outs"; // `storage` events reach only the other tabs
const MOST = 50;

/** Without the checksum of a subject, it is for everyone. */
interface Mark {
  at: number;
  sum?: number;
}

// A host page may clear its storage as it signs out, so this page's marks are written back.
const ours: Mark[] = [];

function marks(): Mark[] {
  const stored = read("localStorage", KEY) as { version: 1; marks: Mark[] } | undefined;
  const found = stored?.version === 1 && Array.isArray(stored.marks) ? stored.marks : [];
  const missing = ours.filter(({ at }) => !found.some((each) => each?.at >= at));
  const all = [...found, ...missing].filter((each) => each?.at > 0).slice(-MOST);
  if (missing.length) write("localStorage", KEY, { version: 1, marks: all });
  return all;
}

function latest(): number {
  return marks().at(-1)?.at ?? 0;
}

/** Tells one holder of a user's text or token which sign-outs it has missed. */
export class SignOuts {
  /** `seen` is the time of the last one that its text is newer than. */
  constructor(public seen = latest()) {}

  announce(claim?: Claim): void {
    this.seen = Math.max(Date.now(), latest() + 1);
    ours.push({ at: this.seen, sum: claim?.isSubject ? claim.sum : undefined });
    marks();
    globalThis.addEventListener?.("pagehide", marks);
    queueMicrotask(() => {
      marks();
      globalThis.dispatchEvent?.(new Event(EVENT));
    });
  }

  /** Whether any since the last call may have been this user's. */
  missed(claim?: Claim): boolean {
    const news = marks().filter(({ at }) => at > this.seen);
    this.seen = news.at(-1)?.at ?? this.seen;
    return news.some(({ sum }) => sum === undefined || !claim?.isSubject || sum === claim.sum);
  }
}

/** Calls whenever there may have been one. Returns a function that stops listening. */
export function onSignOut(listener: () => void): () => void {
  const listening = new AbortController();
  for (const type of [EVENT, "storage", "pageshow", "resume"]) {
    globalThis.addEventListener?.(type, listener, { signal: listening.signal, capture: true });
  }
  return () => listening.abort();
}
