/** The scrolling list of turns. */

import type { Chat } from "../client/chat.js";
import { html } from "./dom.js";
import type { Labels } from "./labels.js";
import { type TurnActions, TurnView } from "./turn-view.js";

const AT_END_PX = 4;
// A regular expression is compiled at its second use, and apart for text beyond Latin-1.
const SAMPLES = ["It's", "It's **so**.\n\n1. `a`, b", "It’s", "It’s **so**.\n\n1. `a`, b"];

export class Log {
  // Not live: a screen reader would speak at every token. The panel announces whole replies.
  readonly element = html("div", {
    class: "log",
    part: "log",
    role: "log",
    "aria-live": "off",
    tabindex: 0,
  });
  readonly #views = new Map<string, TurnView>();
  readonly #greeting: HTMLElement;
  readonly #labels: Labels;
  readonly #actions: TurnActions;
  #following = true;
  #lastTop = 0;

  constructor(labels: Labels, actions: TurnActions) {
    this.#labels = labels;
    this.#actions = actions;
    this.#greeting = labels.text(html("p", { class: "greeting", part: "greeting" }), "greeting");
    labels.name(this.element, "conversation").append(this.#greeting);
    this.element.addEventListener("scroll", () => this.#noticeScrolling());
    new ResizeObserver(() => this.#follow()).observe(this.element);
  }

  render({ turns, busy, editing, unsentEdits }: Chat): void {
    this.#noticeScrolling(); // its event may still be on the way
    this.#greeting.hidden = turns.length > 0;
    // The history comes back after a reload, and belongs before a turn that was restored sooner.
    let kept = 0;
    for (const [id, view] of this.#views) {
      if (turns[kept]?.id === id && turns[kept]?.text === view.text) {
        kept++;
      } else {
        view.element.remove();
        this.#views.delete(id);
      }
    }
    for (const turn of turns) {
      let view = this.#views.get(turn.id);
      if (!view) {
        view = new TurnView(turn, this.#labels, this.#actions);
        this.#views.set(turn.id, view);
        this.element.append(view.element);
        this.#following = true;
      }
      const edits = { editing: turn.id === editing, hasUnsentEdit: unsentEdits.includes(turn.id) };
      view.update(turn, { last: turn === turns.at(-1), busy, ...edits });
    }
    this.#follow();
  }

  /** A first reply would wait for the browser to compile all this, so one is built off the page. */
  warmUp(): void {
    const turn = { id: "", text: "Hi", reply: "" };
    const view = new TurnView(turn, this.#labels, this.#actions);
    for (const reply of SAMPLES) {
      view.update({ ...turn, reply }, { last: true, busy: true });
    }
  }

  /** A reply without its Markdown marks. */
  spoken(id: string): string {
    // biome-ignore lint/performance/useDomNodeTextContent: textContent runs paragraphs together
    return this.#views.get(id)?.reply.innerText ?? "";
  }

  #noticeScrolling(): void {
    const { scrollTop, scrollHeight, clientHeight } = this.element;
    if (scrollHeight - scrollTop - clientHeight <= AT_END_PX) this.#following = true;
    else if (scrollTop < this.#lastTop) this.#following = false;
    this.#lastTop = scrollTop;
  }

  #follow(): void {
    if (this.#following) this.element.scrollTop = this.element.scrollHeight;
    this.#lastTop = this.element.scrollTop;
  }
}
