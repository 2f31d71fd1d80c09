/** The page's text box, which may be mounted late, or replaced at any time. */

const EDITABLE = 'textarea, input[type="text"], input:not([type]), [contenteditable]';
const ANY_GRADIO_FIELD = "[data-testid=textbox]";

export class PageBox {
  readonly #selector: string;
  #box?: HTMLElement;
  #isUsed = false;
  #withheld?: string; // typed in private, or put there by the page, and not changed since

  constructor(selector: string) {
    this.#selector = selector;
  }

  /** A selector may match other fields too. Where the chat's can't be told from them, it is none. */
  find(): HTMLElement | undefined {
    const matches = [...document.querySelectorAll(this.#selector)];
    const fields = matches.map((each) =>
      each.matches(EDITABLE) ? each : each.querySelector(EDITABLE),
    );
    let boxes = [...new Set(fields)].filter((each) => each?.getClientRects()[0]) as HTMLElement[];
    if (boxes.length > 1 || matches[0]?.matches(ANY_GRADIO_FIELD)) {
      const log = document.querySelector("[role=log]");
      const isBelow = (each: Node) =>
        log && log.compareDocumentPosition(each) & Node.DOCUMENT_POSITION_FOLLOWING;
      const below = boxes.filter(isBelow);
      const sending = below.find((each) => each.parentElement?.querySelector(":scope > button"));
      boxes = sending ? [sending] : below;
    }
    this.#box = boxes[0];
    return this.#box;
  }

  /** Whether the event is typing in the box. */
  takeFrom(event: Event): boolean {
    const isTyping = this.isIn(event.composedPath());
    this.#isUsed ||= isTyping;
    return isTyping;
  }

  isIn(path: EventTarget[]): boolean {
    const box = this.find();
    return !!box && path.includes(box);
  }

  /** What may be reported of the box that was last found. */
  text(isShared: boolean): string {
    const box = this.#box;
    const isField = box instanceof HTMLTextAreaElement || box instanceof HTMLInputElement;
    // biome-ignore lint/performance/useDomNodeTextContent: only innerText has the line breaks
    const text = isField ? box.value : (box?.innerText ?? "");
    if (!box) return "";
    if (!isShared || !this.#isUsed) this.#withheld = text;
    if (text !== this.#withheld) this.#withheld = undefined;
    return text.trim() && text !== this.#withheld ? text : ""; // an empty editor holds a line break
  }
}
