/** A race's lanes: the typing while it is measured, and then all the replies side by side. */

import type { Mode } from "../client/protocol.js";
import { html } from "../widget/dom.js";
import { count, milliseconds } from "./page.js";
import type { Run } from "./race.js";

const TAIL_CHARS = 200;

export class Lane {
  readonly element: HTMLElement;
  readonly #clock = html("span", { class: "clock" }, "waiting its turn");
  readonly #text = html("p", { class: "text" });
  readonly #figures = html("dl");
  #run?: Run;

  constructor(mode: Mode) {
    const heading = html("h3", {}, html("span", { class: mode }, mode), this.#clock);
    this.element = html("div", { class: "lane" }, heading, this.#text, this.#figures);
  }

  showTyping(box: string): void {
    this.#clock.textContent = "typing";
    const tail = box.length > TAIL_CHARS ? `…${box.slice(-TAIL_CHARS)}` : box;
    this.#text.replaceChildren(html("em", {}, tail));
  }

  /** The race has ended early. A lane that was measured keeps its figures. */
  stop(): void {
    if (this.#run) return;
    this.#clock.textContent = "stopped";
    this.#text.replaceChildren();
  }

  showResult(run: Run): void {
    const { timings, stats } = run.turn;
    const figures = {
      "first text": milliseconds(timings?.firstTextMs),
      "first line": milliseconds(timings?.firstLineMs),
      "unused tokens": count(stats?.wasted_tokens),
    };
    this.#run = run;
    this.#clock.textContent = "measured";
    this.#figures.replaceChildren(
      ...Object.entries(figures).map(([name, value]) =>
        html("div", {}, html("dt", {}, name), html("dd", {}, value)),
      ),
    );
  }

  /** The reply as it stood `ms` after the submit. */
  showReplyAt(ms: number): void {
    if (!this.#run) return;
    const { turn, arrivals } = this.#run;
    const length = arrivals.findLast((arrival) => arrival.ms <= ms)?.length ?? 0;
    const doneMs = turn.timings?.doneMs ?? 0;
    this.#text.textContent = turn.reply.slice(0, length);
    this.#clock.textContent = ms < doneMs ? milliseconds(ms) : `done in ${milliseconds(doneMs)}`;
  }
}
