/** Times a reply from the key press to the paint. */

import { codePoints } from "./protocol.js";

export const LINE_CHARS = 60;
const HIDDEN_MS = 100; // a page that isn't on show gets no frames

export class Stopwatch {
  firstTextMs?: number;
  firstLineMs?: number;
  readonly #started: number;
  #length = 0;
  #painting?: Promise<void>;

  /** `started` is on the clock of `performance.now`, as an event's `timeStamp` is. */
  constructor(started = performance.now()) {
    this.#started = started;
  }

  get elapsedMs(): number {
    return performance.now() - this.#started;
  }

  /** The page is about to show this much. With `anew`, what it showed before doesn't count. */
  note(reply: string, anew = false): void {
    if (anew) [this.firstTextMs, this.firstLineMs, this.#length] = [undefined, undefined, 0];
    const before = this.#length;
    if (before >= LINE_CHARS) return;
    const length = codePoints(reply);
    this.#length = length;
    if (!length || (before && length < LINE_CHARS)) return;
    const stop = () => {
      if (this.#length) this.firstTextMs ??= this.elapsedMs;
      if (length >= LINE_CHARS && this.#length >= LINE_CHARS) this.firstLineMs ??= this.elapsedMs;
    };
    if (globalThis.document?.visibilityState !== "visible") {
      stop();
      return;
    }
    const painting = painted().then(() => {
      stop();
      if (this.#painting === painting) this.#painting = undefined;
    });
    this.#painting = painting;
  }

  /** Calls at once, unless a figure is waiting for its paint. */
  whenRead(read: () => void): void {
    if (this.#painting) this.#painting.then(read);
    else read();
  }
}

/** A task that a frame's callback posts runs once that frame has been drawn. */
function painted(): Promise<void> {
  return new Promise((resolve) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = () => resolve(port1.close());
    requestAnimationFrame(() => port2.postMessage(0));
    setTimeout(() => port2.postMessage(0), HIDDEN_MS);
  });
}
