/** Sends what changed in the box. */

import { type ClientMessage, codePoints } from "./protocol.js";

// Frames leave on a fixed tick and not at each key, which blurs the typist's rhythm.
const TICK_MS = 40;

export class Typing {
  /** A busy server asks to hear only of pauses this long. */
  debounceMs = 0;
  readonly #send: (message: ClientMessage) => void;
  #sent = "";
  #sentReplaces?: string;
  #timer?: number;

  constructor(send: (message: ClientMessage) => void) {
    this.#send = send;
  }

  update(box: string, replaces?: string): void {
    clearTimeout(this.#timer);
    const wait = this.debounceMs || TICK_MS - (performance.now() % TICK_MS);
    this.#timer = setTimeout(() => this.flush(box, replaces), wait);
  }

  /** Have the server drop what it holds, and send nothing that was waiting. */
  withdraw(): void {
    clearTimeout(this.#timer);
    if (this.#sent) this.flush("");
  }

  /** The server no longer has the box, so the next update carries all of it. */
  forget(): void {
    clearTimeout(this.#timer);
    this.debounceMs = 0;
    this.#sent = "";
    this.#sentReplaces = undefined;
  }

  /** Send now, without waiting for the tick. */
  flush(text: string, replaces?: string): void {
    clearTimeout(this.#timer);
    const box = text.toWellFormed();
    if (box === this.#sent && replaces === this.#sentReplaces) return;
    const kept = commonPrefix(box, this.#sent);
    this.#send({ type: "input", keep: codePoints(kept), text: box.slice(kept.length), replaces });
    this.#sent = box;
    this.#sentReplaces = replaces;
  }
}

/** Never ends in half of a surrogate pair. */
export function commonPrefix(a: string, b: string): string {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return a.slice(0, length).replace(/[\ud800-\udbff]$/, "");
}
