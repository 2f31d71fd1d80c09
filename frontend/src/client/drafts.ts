/** The drafts that the server has sent ahead. They stay here, out of the DOM and of storage. */

import type { Message } from "./machine.js";
import type { Draft } from "./protocol.js";

export class Drafts {
  /** Each with the whole text that it answers. */
  readonly #slots = new Map<number, Draft>();
  /** Of the last frame. The next is given as a change to it. */
  #text = "";

  receive(frame: Draft): void {
    this.#text = [...this.#text].slice(0, frame.keep).join("") + frame.text;
    if (frame.reply || frame.reasoning) this.#slots.set(frame.slot, { ...frame, text: this.#text });
    else this.#slots.delete(frame.slot);
  }

  /** The one for exactly this message, after exactly this history. */
  find({ text, after, replaces }: Message): Draft | undefined {
    return [...this.#slots.values()].find(
      (each) =>
        each.text === text && each.after === after && (each.replaces ?? undefined) === replaces,
    );
  }

  clear(): void {
    this.#slots.clear();
  }
}
