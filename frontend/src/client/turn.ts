/** A message and its reply. */

import { deferred } from "./deferred.js";
import {
  codePoints,
  type Done,
  type Piece,
  type Reason,
  type Stats,
  type Submission,
} from "./protocol.js";

const LINE_CHARS = 60;

/** Milliseconds from the submit, on the browser's clock. */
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

/** The turn that has been submitted and isn't done. It outlives connections. */
export class OpenTurn {
  readonly result = deferred<Turn>();
  turn: Turn;
  #streamed = { reply: "", reasoning: "" };
  readonly #submitted?: number;
  #firstTextMs?: number;
  #firstLineMs?: number;

  constructor(submission: Submission, { resumed }: { resumed: boolean }) {
    this.turn = { id: submission.id, text: submission.text, reply: "" };
    if (!resumed) this.#submitted = performance.now();
  }

  /** The server will stream the reply from its start. */
  rewind(): void {
    this.#streamed = { reply: "", reasoning: "" };
  }

  receive({ type, text }: Piece): void {
    const field = type === "delta" ? "reply" : "reasoning";
    this.#streamed[field] += text;
    // What is on show stays there while a replay catches up with it.
    if (!this.turn[field]?.startsWith(this.#streamed[field])) {
      this.turn = { ...this.turn, [field]: this.#streamed[field] };
    }
    if (field === "reply" && this.#firstLineMs === undefined) {
      this.#firstTextMs ??= this.#elapsed();
      if (codePoints(this.turn.reply) >= LINE_CHARS) this.#firstLineMs = this.#elapsed();
    }
  }

  finish({ text, reason, stats }: Done): Turn {
    const doneMs = this.#elapsed();
    const timings =
      doneMs === undefined
        ? undefined
        : {
            firstTextMs: this.#firstTextMs ?? null,
            firstLineMs: this.#firstLineMs ?? doneMs,
            doneMs,
          };
    this.turn = { ...this.turn, reply: text, reason, stats, timings };
    this.result.resolve(this.turn);
    return this.turn;
  }

  #elapsed(): number | undefined {
    return this.#submitted === undefined ? undefined : performance.now() - this.#submitted;
  }
}

/** Not `crypto.randomUUID`, which plain http pages lack. */
export function newTurnId(): string {
  return Array.from(crypto.getRandomValues(new Uint32Array(4)), (n) => n.toString(36)).join("");
}
