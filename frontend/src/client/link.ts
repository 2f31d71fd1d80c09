/** A WebSocket that greets the server, and comes back after a drop. */

import { backoffMs } from "./backoff.js";
import { ChatError } from "./error.js";
import type { ClientMessage, Hello, ServerMessage } from "./protocol.js";

/** A `reconnecting` chat comes back by itself. A `closed` one does only if it was superseded. */
export type State = "connecting" | "ready" | "reconnecting" | "closed";

const FIRST_RETRY_MS = 250;
const LONGEST_RETRY_MS = 8000;
const QUICK_RETRY = -2; // as a count of failures, which makes the first pause a quarter as long
// Pages can't ping, so silence where an answer is due is the only sign of a dead socket.
const PATIENCE_MS = 30_000;
const PASSING_REFUSALS = ["overloaded", "rate_limited", "backend_error"];

interface Owner {
  hello(ifFree?: true): Promise<Hello>;
  receive(message: ServerMessage): void;
  dropped(fatal?: ChatError): void;
}

export class Link {
  state: State = "closed";
  readonly #url: URL;
  readonly #owner: Owner;
  #socket?: WebSocket;
  #timer?: number;
  #failures = 0;
  #tokenWasRefused = false;
  #answerIsDue = false;
  /** Another connection has taken the chat, so we ask for it only if that one has gone. */
  #isYielding?: true;

  constructor(url: string | URL, owner: Owner) {
    this.#url = new URL(url, globalThis.location?.href);
    this.#url.protocol = this.#url.protocol.replace("http", "ws");
    this.#owner = owner;
  }

  open(): void {
    this.close();
    this.state = "connecting";
    this.#startAfresh();
    globalThis.addEventListener?.("online", this.#dial);
    this.#dial();
  }

  close(): void {
    this.state = "closed";
    globalThis.removeEventListener?.("online", this.#dial);
    this.#hangUp();
  }

  /** Whether the message went out. */
  send(message: ClientMessage): boolean {
    if (this.state === "ready") this.#socket?.send(JSON.stringify(message));
    return this.state === "ready";
  }

  awaitAnswer(due: boolean): void {
    if (due === this.#answerIsDue) return;
    this.#answerIsDue = due;
    if (this.state === "ready") this.#watch();
  }

  readonly #dial = (): void => {
    this.#hangUp();
    if (this.state === "ready") {
      this.state = "reconnecting";
      this.#owner.dropped();
      if (this.state !== "reconnecting") return; // a listener has closed or reopened it
    }
    let socket: WebSocket;
    try {
      socket = new WebSocket(this.#url);
    } catch (error) {
      // Such as ws: from an https: page. Reported later, once the owner has listeners.
      this.#timer = setTimeout(() => this.#giveUp(new ChatError("closed", String(error))));
      return;
    }
    this.#socket = socket;
    this.#watch();
    socket.onclose = () => this.#retry();
    socket.onmessage = (event) => this.#receive(JSON.parse(event.data));
    socket.onopen = async () => {
      const hello = await this.#owner.hello(this.#isYielding).catch(console.error);
      if (socket !== this.#socket) return;
      if (hello) socket.send(JSON.stringify(hello));
      else this.#retry();
    };
  };

  #receive(message: ServerMessage): void {
    if (message.type === "ready") {
      this.state = "ready";
      this.#startAfresh();
    }
    this.#watch();
    if (message.type !== "error") {
      this.#owner.receive(message);
    } else if (message.code === "unauthorized" && !this.#tokenWasRefused) {
      this.#tokenWasRefused = true; // it may only have expired: try a fresh one, once
      this.#retry();
    } else if (message.code === "superseded") {
      this.#yield(new ChatError(message.code, message.message));
    } else if (this.state === "ready") {
      this.#owner.receive(message);
    } else if (PASSING_REFUSALS.includes(message.code)) {
      this.#retry();
    } else {
      this.#giveUp(new ChatError(message.code, message.message));
    }
  }

  #startAfresh(): void {
    this.#failures = 0;
    this.#tokenWasRefused = false;
    this.#isYielding = undefined;
  }

  /** The other may be an earlier socket of our own, so it is reported only if it stays. */
  #yield(error: ChatError): void {
    const isNews = this.#isYielding && this.state !== "closed";
    if (isNews) this.state = "closed";
    if (!this.#isYielding) this.#failures = QUICK_RETRY;
    this.#isYielding = true;
    this.#retry(isNews ? error : undefined);
  }

  #watch(): void {
    clearTimeout(this.#timer);
    if (this.#answerIsDue || this.state !== "ready") {
      this.#timer = setTimeout(() => this.#retry(), PATIENCE_MS);
    }
  }

  #retry(fatal?: ChatError): void {
    this.#hangUp();
    if (this.state !== "closed") this.state = "reconnecting";
    const delay = backoffMs(this.#failures++, FIRST_RETRY_MS, LONGEST_RETRY_MS);
    this.#timer = setTimeout(this.#dial, delay);
    this.#owner.dropped(fatal);
  }

  #giveUp(error: ChatError): void {
    this.close();
    this.#owner.dropped(error);
  }

  #hangUp(): void {
    clearTimeout(this.#timer);
    const socket = this.#socket;
    this.#socket = undefined;
    if (!socket) return;
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
  }
}
