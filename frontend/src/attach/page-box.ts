/** The page's text box, which may be mounted late, or replaced at any time. */

const EDITABLE = 'textarea, input[type="text"], input:not([type]), [contenteditable]';

export class PageBox {
  readonly #selector: string;
  #match?: Element | null;
  #isUsed = false; // text that the page put there is not reported until the visitor types

  constructor(selector: string) {
    this.#selector = selector;
  }

  /** The one that was last typed in, if the selector matches several. */
  find(): HTMLElement | undefined {
    if (!this.#match?.isConnected) this.#match = document.querySelector(this.#selector);
    const inner = this.#match?.matches(EDITABLE)
      ? this.#match
      : this.#match?.querySelector(EDITABLE);
    return (inner ?? undefined) as HTMLElement | undefined;
  }

  /** Whether the event is typing in a box, which then becomes the current one. */
  takeFrom(event: Event): boolean {
    const match = event
      .composedPath()
      .find((each) => each instanceof Element && each.matches(this.#selector));
    if (!match) return false;
    this.#match = match as Element;
    this.#isUsed = true;
    return true;
  }

  isIn(path: EventTarget[]): boolean {
    const box = this.find();
    return !!box && path.includes(box);
  }

  text(): string {
    const box = this.#isUsed ? this.find() : undefined;
    const isField = box instanceof HTMLTextAreaElement || box instanceof HTMLInputElement;
    // biome-ignore lint/performance/useDomNodeTextContent: only innerText has the line breaks
    const text = isField ? box.value : (box?.innerText ?? "");
    return text.trim() ? text : ""; // an empty editor holds a line break
  }
}
