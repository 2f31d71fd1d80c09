/** The position of the privacy switch. It holds for the whole site, in every tab. */

import { read, write } from "../client/storage.js";

const KEY = "earlyfill:v1:share-typing";
const EVENT = "earlyfill-consent"; // `storage` events reach only the other tabs

// A host page may clear its storage, which must not switch sharing on. So a refusal is also kept
// in the tab and here, and is written back wherever it has gone missing.
let refused = false;

/** Undefined until the visitor has used the switch. */
export function consent(): boolean | undefined {
  const stored = read("localStorage", KEY);
  const isStored = typeof stored === "boolean";
  refused = isStored ? !stored : refused || read("sessionStorage", KEY) === false;
  if (refused && !isStored) write("localStorage", KEY, false);
  write("sessionStorage", KEY, refused ? false : undefined);
  return isStored ? stored : refused ? false : undefined;
}

export function setConsent(share: boolean): void {
  write("localStorage", KEY, share);
  consent();
  dispatchEvent(new Event(EVENT));
}

/** Returns a function that stops listening. */
export function onConsent(listener: () => void): () => void {
  const listening = new AbortController();
  const { signal } = listening;
  addEventListener(EVENT, listener, { signal });
  addEventListener("storage", ({ key }) => (key ?? KEY) === KEY && listener(), { signal });
  addEventListener("pagehide", consent, { signal });
  document.addEventListener("visibilitychange", consent, { signal });
  return () => listening.abort();
}
