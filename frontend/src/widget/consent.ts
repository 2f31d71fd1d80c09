/** The position of the privacy switch. It holds for the whole site, in every tab. */

const KEY = "earlyfill:v1:share-typing";
const EVENT = "earlyfill-consent"; // `storage` events reach only the other tabs

let unsaved: boolean | undefined;

/** Undefined until the visitor has used the switch. */
export function consent(): boolean | undefined {
  try {
    const stored = localStorage.getItem(KEY);
    return unsaved ?? (stored === null ? undefined : stored === "true");
  } catch {
    return unsaved;
  }
}

export function setConsent(share: boolean): void {
  try {
    localStorage.setItem(KEY, String(share));
    unsaved = undefined;
  } catch {
    unsaved = share;
  }
  dispatchEvent(new Event(EVENT));
}

/** Returns a function that stops listening. */
export function onConsent(listener: () => void): () => void {
  const listening = new AbortController();
  const { signal } = listening;
  addEventListener(EVENT, listener, { signal });
  // Not when the host page clears its storage: that must not switch sharing back on.
  addEventListener("storage", (event) => event.key === KEY && event.newValue && listener(), {
    signal,
  });
  return () => listening.abort();
}
