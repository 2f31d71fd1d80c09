/** Writes to the `/typing` socket, which never answers. proxy/typing_socket.py reads it. */

import { backoffMs } from "../client/backoff.js";
import { Typing } from "../client/typing.js";
import { Screen } from "./screen.js";

const LONGEST_TEXT = 32_000; // the server's default limit
const ONE_SEND_MS = 300;
const RETRY_MS = 2000;
const LONGEST_RETRY_MS = 60_000;
const SERVED_MS = 10_000; // a server that is full accepts a socket, and closes it at once
const LOOK_MS = 400; // between two looks at the screen
const ATTENTION_MS = 30_000; // after a focus, a key or a send, the screen is watched for this long

export class Reporter {
  readonly #url: string;
  readonly #typing = new Typing((message) => this.#write(message));
  #socket?: WebSocket;
  #closedAt = 0;
  #retryAt = 0;
  #failures = 0;
  #text = "";
  #sentAt = 0;
  #mayEmpty = false; // whether an empty box would now mean that the page has sent its text
  #screen = new Screen();
  #seen = ""; // at the last look
  #reported = "";
  #hasLeft = false; // the server has dropped the screen, which may be the last chat's for a moment
  #lookAt = 0;
  #watchUntil = 0;
  #isFocused = false;
  #isEditor = false;

  constructor(url: string) {
    this.#url = url;
  }

  open(): void {
    if (this.#socket || performance.now() < this.#retryAt) return;
    let openedAt = Infinity;
    this.#retryAt = performance.now() + LONGEST_RETRY_MS; // in case this throws
    const socket = new WebSocket(this.#url);
    this.#socket = socket;
    socket.onopen = () => {
      openedAt = performance.now();
      this.#screen = new Screen();
      this.#reported = "";
      this.#isFocused = false;
      this.#typing.forget();
      if (this.#text) this.#look(true);
      this.#typing.update(this.#text);
    };
    socket.onclose = () => {
      if (this.#socket !== socket) return;
      this.#socket = undefined;
      this.#closedAt = performance.now();
      if (this.#closedAt - openedAt > SERVED_MS) this.#failures = 0;
      this.#retryAt = this.#closedAt + backoffMs(this.#failures++, RETRY_MS, LONGEST_RETRY_MS);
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

  /** Called often while there is a box. It reads the screen only while someone is at the box. */
  watch(isFocused: boolean, isEditor: boolean): void {
    this.#isEditor = isEditor;
    if (isFocused && !this.#isFocused) {
      this.#attend();
      this.#look(!this.#hasLeft);
      this.#write({ type: "focus" });
    }
    this.#isFocused = isFocused;
    const now = performance.now();
    if (now >= this.#lookAt && now < this.#watchUntil) this.#look(false);
  }

  text(box: string): void {
    const text = box.length > LONGEST_TEXT ? "" : box;
    if (text === this.#text) return;
    // The first key of a message must not be joined to a chat that is no longer on the screen.
    if (text && (!this.#text || performance.now() >= this.#watchUntil)) this.#look(true);
    // A new message is worth one early try.
    if (!this.#text) this.#retryAt = Math.min(this.#retryAt, this.#closedAt + RETRY_MS);
    this.#attend();
    this.#text = text;
    if (text || !this.#mayEmpty) {
      this.#typing.update(text);
    } else {
      this.#typing.forget();
      this.#write({ type: "emptied" });
    }
  }

  /** An Enter or a click. We can't know what the page makes of it, so the server finds out. */
  maybeSend(): void {
    // One send can be a press, a click and a form's event, and the box may empty between them.
    if (!this.#text && performance.now() - this.#sentAt > ONE_SEND_MS) this.notSend();
    if (!this.#text) return;
    this.#mayEmpty = true;
    this.#sentAt = performance.now();
    this.#typing.flush(this.#text);
    this.#write({ type: "send" });
  }

  notSend(): void {
    this.#mayEmpty = false;
  }

  /** The page has a new address, and so maybe another chat. */
  moved(): void {
    this.#write({ type: "leave" });
    this.#hasLeft = true;
    this.#isFocused = false;
  }

  #attend(): void {
    this.#watchUntil = performance.now() + ATTENTION_MS;
  }

  /** While a reply streams and nobody types, it waits for the screen to stand still. */
  #look(isUrgent: boolean): void {
    if (this.#socket?.readyState !== WebSocket.OPEN) return;
    const began = performance.now();
    const fingerprints = this.#screen.read();
    const isNew = fingerprints !== this.#reported || (isUrgent && this.#hasLeft);
    if (isNew && (isUrgent || this.#text || fingerprints === this.#seen)) {
      if (!this.#text) this.#typing.withdraw(); // erased text must not be joined to the next chat
      this.#write({
        type: "screen",
        salt: this.#screen.salt,
        fingerprints,
        editor: this.#isEditor,
      });
      this.#reported = fingerprints;
      this.#hasLeft = false;
    }
    this.#seen = fingerprints;
    // A very large page is read less often, so that this takes at most a twentieth of its time.
    this.#lookAt = began + Math.max(LOOK_MS, 20 * (performance.now() - began));
  }

  #write(report: object): void {
    const socket = this.#socket;
    if (socket && socket.readyState === socket.OPEN) socket.send(JSON.stringify(report));
  }
}
