/**
 * Stands between this page and its WebSockets, to add a network's delay, and to hold the typing
 * back while the baseline is measured. It must load before the widget connects.
 */

/** Runs each delivery after the delay, and always in order. */
class Line {
  readonly #queue: { due: number; deliver: () => void }[] = [];

  carry(deliver: () => void): void {
    this.#queue.push({ due: performance.now() + network.roundTripMs / 2, deliver });
    if (this.#queue.length === 1) this.#next();
  }

  #next(): void {
    for (let first = this.#queue[0]; first; first = this.#queue[0]) {
      const wait = first.due - performance.now();
      if (wait > 0) {
        setTimeout(() => this.#next(), Math.ceil(wait));
        return;
      }
      try {
        first.deliver();
      } finally {
        this.#queue.shift();
      }
    }
  }
}

const held = new Map<DelayedSocket, string[]>();
let isHolding = false;
let hasSentTyping = false; // since the last submit

class DelayedSocket extends WebSocket {
  readonly #up = new Line();
  readonly #down = new Line();

  constructor(url: string | URL) {
    super(url);
    this.addEventListener("message", (event) => {
      event.stopImmediatePropagation();
      this.#down.carry(() => this.onmessage?.(event));
    });
    this.addEventListener("close", (event) => {
      event.stopImmediatePropagation();
      this.#down.carry(() => this.onclose?.(event));
    });
  }

  override send(frame: string): void {
    const { type, keep, text } = JSON.parse(frame);
    if (type === "submit") {
      network.lastTyping = held.has(this) ? "held" : hasSentTyping ? "sent" : "none";
      hasSentTyping = false;
    }
    // A submit has the whole text, and an emptied box must reach the server at once.
    if (type === "submit" || (type === "input" && !keep && !text)) held.delete(this);
    else if (type === "input" && isHolding) {
      held.set(this, [...(held.get(this) ?? []), frame]);
      return;
    }
    if (type === "input") hasSentTyping = Boolean(keep || text);
    this.#up.carry(() => this.readyState === WebSocket.OPEN && super.send(frame));
  }

  override close(): void {
    held.delete(this);
    this.#up.carry(() => super.close());
  }
}

export const network = {
  roundTripMs: 0,
  /** What became of the typing of the last message that was submitted. */
  lastTyping: "none" as "sent" | "held" | "none",

  get holdsTyping(): boolean {
    return isHolding;
  },

  set holdsTyping(hold: boolean) {
    isHolding = hold;
    if (hold) return;
    for (const [socket, frames] of held) for (const frame of frames) socket.send(frame);
    held.clear();
  },
};

globalThis.WebSocket = DelayedSocket;
