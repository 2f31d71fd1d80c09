/** Writes to the `/typing` socket, which never answers. api/typing_socket.py reads it. */

import { Typing } from "../client/typing.js";

const LONGEST_TEXT = 32_000; // the server's default limit
const ONE_SEND_MS = 300;
const FIRST_RETRY_MS = 1000;
const LAST_RETRY_MS = 60_000;

export class Reporter {
  readonly #url: string;
  readonly #typing = new Typing((message) => this.#write(message));
  #socket?: WebSocket;
  #retryMs = FIRST_RETRY_MS;
  #retryAt = 0;
  #text = "";
  #sentAt = 0;
  #mayEmpty = false; // whether an empty box would now mean that the page has sent its text
  #mayMove = false; // and whether a new address would be this chat's own

  constructor(url: string) {
    this.#url = url;
  }

  open(): void {
    if (this.#socket || performance.now() < this.#retryAt) return;
    this.#retryAt = performance.now() + this.#retryMs;
    this.#retryMs = Math.min(2 * this.#retryMs, LAST_RETRY_MS);
    const socket = new WebSocket(this.#url);
    this.#socket = socket;
    socket.onopen = () => {
      this.#typing.forget();
      this.#typing.update(this.#text);
    };
    socket.onclose = () => {
      if (this.#socket === socket) this.#socket = undefined;
      if (performance.now() - this.#retryAt > LAST_RETRY_MS) this.#retryMs = FIRST_RETRY_MS;
    };
  }

  /** The server then drops all that it has of the box. */
  close(): void {
    this.#typing.forget();
    this.#socket?.close();
    this.#socket = undefined;
    this.#text = "";
    this.#retryAt = 0;
  }

  text(box: string): void {
    const text = box.length > LONGEST_TEXT ? "" : box;
    if (text === this.#text) return;
    this.#text = text;
    if (text || !this.#mayEmpty) {
      this.#typing.update(text);
    } else {
      this.#typing.forget();
      this.#write({ type: "emptied" });
    }
  }

  /** An Enter or a click. We can't know what the page makes of it, so the server finds out. */
  maybeSend(editor: boolean): void {
    // One send can be a press, a click and a form's event, and the box may empty between them.
    if (!this.#text && performance.now() - this.#sentAt > ONE_SEND_MS) this.notSend();
    if (!this.#text) return;
    this.#mayEmpty = this.#mayMove = true;
    this.#sentAt = performance.now();
    this.#typing.flush(this.#text);
    this.#write({ type: "send", editor });
  }

  notSend(): void {
    this.#mayEmpty = this.#mayMove = false;
  }

  edited(): void {
    this.#mayEmpty = false;
  }

  moved(): void {
    this.#write({ type: this.#mayMove ? "moved" : "leave" });
    this.#mayMove = false;
  }

  #write(report: { type: string; editor?: boolean }): void {
    const socket = this.#socket;
    if (socket && socket.readyState === socket.OPEN) socket.send(JSON.stringify(report));
  }
}
