/** Typing that a race can replay: the visitor's own, or a sample. */

import { network } from "./network.js";
import { boxOf, follow, isShared, type Widget } from "./page.js";

/** What the box held, each after a pause; then the pause before the submit. */
export interface Recording {
  steps: { pauseMs: number; box: string }[];
  submitPauseMs: number;
  text: string;
}

const LONGEST_PAUSE_MS = 2000;

/**
 * Calls `recorded` at each submit. There is a recording only if all of it reached the server as it
 * was typed, so a replay reveals nothing new.
 */
export function record(widget: Widget, recorded: (recording?: Recording) => void): void {
  let steps: Recording["steps"] = [];
  let last = 0;
  let before = boxOf(widget.chat);
  function pause(): number {
    const earlier = last;
    last = performance.now();
    return steps.length ? Math.min(last - earlier, LONGEST_PAUSE_MS) : 0;
  }
  follow(widget, (chat) => {
    const box = boxOf(chat);
    if (!isShared(chat) || network.holdsTyping || !box) steps = [];
    else if (box !== before) steps.push({ pauseMs: pause(), box });
    before = box;
  });
  widget.addEventListener("earlyfill-submit", ({ detail: { text } }) => {
    recorded(steps.at(-1)?.box === text ? { steps, submitPauseMs: pause(), text } : undefined);
  });
}

const KEY_MS = 140;
const ENTER_MS = 300; // the median in real typing
const THOUGHT_MS = 700;

class Typist {
  readonly #steps: Recording["steps"] = [];
  #before = "";
  #after = "";
  #pauseMs = 0;

  paste(text: string): this {
    return this.#key(this.#before + text).think();
  }

  type(text: string): this {
    for (const character of text) this.#key(this.#before + character);
    return this;
  }

  think(): this {
    this.#pauseMs = THOUGHT_MS;
    return this;
  }

  /** Select a word, and type over it. */
  replace(word: string, text: string): this {
    const box = this.#before + this.#after;
    const at = box.indexOf(word);
    [this.#before, this.#after] = [box.slice(0, at), box.slice(at + word.length)];
    return this.type(text);
  }

  submit(): Recording {
    return { steps: this.#steps, submitPauseMs: ENTER_MS, text: this.#before + this.#after };
  }

  #key(before: string): this {
    this.#before = before;
    this.#steps.push({ pauseMs: this.#pauseMs, box: before + this.#after });
    this.#pauseMs = KEY_MS;
    return this;
  }
}

const NOTICE = `To all residents of the Mill Lane flats:

The lift in the east block will be out of service from Monday 3 March to Friday 14 March, while its \
motor and doors are replaced. The west lift will run as usual, and the two blocks are joined by the \
corridor on the third floor. Workers will be on site between eight in the morning and five in the \
afternoon. The loudest work, drilling in the shaft, is planned for the first Tuesday and Wednesday.

The six parking spaces next to the east entrance will be taken by a crane, so please use the yard \
behind the library, which the council has opened to us at no charge. Parcels will be held at the \
front desk instead of being brought upstairs. If you find stairs difficult, tell the front desk by \
28 February, and we will arrange help with shopping and rubbish.

`;

export const SAMPLES: Record<string, Recording> = {
  question: new Typist().type("Why is the sky blue?").submit(),
  paste: new Typist().paste(NOTICE).type("Where should residents park, and why?").submit(),
  edit: new Typist().type("Why do cats sleep so much?").think().replace("cats", "koalas").submit(),
};
