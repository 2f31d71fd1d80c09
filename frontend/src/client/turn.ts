/** A message and its reply. */

import { deferred } from "./deferred.js";
import type { Done, Draft, Piece, Reason, Stats, Submission } from "./protocol.js";
import { Stopwatch } from "./stopwatch.js";

/** Milliseconds from the key press to the paint; for `doneMs`, to the end's arrival. */
export interface Timings {
  /** Null for an empty reply. */
  firstTextMs: number | null;
  /** To the first 60 characters, or to the end of a shorter reply. */
  firstLineMs: number;
  doneMs: number;
}

/** Never changed in place: a turn that has grown is a new object. */
export interface Turn {
  readonly id: string;
  readonly text: string;
  readonly reply: string;
  readonly reasoning?: string;
  /** Why the reply ended; absent while it is running. */
  readonly reason?: Reason;
  readonly stats?: Stats;
  /** Only if this page saw the submit. */
  readonly timings?: Timings;
}

const NOTHING = { reply: "", reasoning: "" };

/** The turn that has been submitted and isn't done. It outlives connections. */
export class OpenTurn {
  readonly result = deferred<Turn>();
  turn: Turn;
  /** What a draft has put on show, until the stream has said anything. */
  draft?: string;
  /** Whether the stream, and not just a draft, has had any of the reply. */
  hasText = false;
  #streamed = NOTHING;
  readonly #stopwatch?: Stopwatch;

  /** A turn that was `resumed` wasn't sent from here, so it has no timings. */
  constructor({ id, text }: Submission, resumed: boolean, pressedAt?: number) {
    this.turn = { id, text, reply: "" };
    if (!resumed) this.#stopwatch = new Stopwatch(pressedAt);
  }

  /** The server will stream the reply from its start. */
  rewind(): void {
    this.#streamed = NOTHING;
  }

  /** Begin with a draft, or with more of it. */
  show({ reply, reasoning }: Draft): void {
    if (this.#streamed !== NOTHING || this.hasText) return;
    this.draft = reply;
    this.#replace({ reply, reasoning });
  }

  withdraw(): void {
    if (this.draft !== undefined) this.#replace(NOTHING);
    this.draft = undefined;
  }

  receive({ type, text }: Piece): void {
    const field = type === "delta" ? "reply" : "reasoning";
    const [shown, streamed] = [this.turn[field] ?? "", this.#streamed[field] + text];
    this.#streamed = { ...this.#streamed, [field]: streamed };
    this.draft = undefined;
    this.hasText ||= Boolean(this.#streamed.reply.trim());
    // What is on show stays there while the stream catches up with it.
    if (shown.startsWith(streamed)) return;
    this.#replace(
      streamed.startsWith(shown) ? { ...this.turn, [field]: streamed } : this.#streamed,
    );
  }

  /** Calls once the timings are known, which may take until the next frame. */
  whenTimed(call: () => void): void {
    if (this.#stopwatch) this.#stopwatch.whenRead(call);
    else call();
  }

  finish({ text, reason, stats }: Done): Turn {
    const watch = this.#stopwatch;
    const doneMs = watch?.elapsedMs ?? 0;
    const stood = text.startsWith(this.turn.reply);
    const timings = watch && {
      firstTextMs: (stood && watch.firstTextMs) || (text ? doneMs : null),
      firstLineMs: (stood && watch.firstLineMs) || doneMs,
      doneMs,
    };
    const reasoning = this.#streamed.reasoning || undefined;
    this.turn = { ...this.turn, reply: text, reasoning, reason, stats, timings };
    this.result.resolve(this.turn);
    return this.turn;
  }

  #replace({ reply, reasoning }: Pick<Turn, "reply" | "reasoning">): void {
    this.#stopwatch?.note(reply, !reply.startsWith(this.turn.reply));
    this.turn = { ...this.turn, reply, reasoning: reasoning || undefined };
  }
}

/** Not `crypto.randomUUID`, which plain http pages lack. */
export function newTurnId(): string {
  return Array.from(crypto.getRandomValues(new Uint32Array(4)), (n) => n.toString(36)).join("");
}
