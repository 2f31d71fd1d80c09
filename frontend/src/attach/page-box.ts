/** The page's text box, which may be mounted late, or replaced at any time. */

const EDITABLE = 'textarea, input[type="text"], input:not([type]), [contenteditable]';
const ANY_GRADIO_FIELD = "[data-testid=textbox]";
const ONE_ID = /^#[\w-]+$/;

const isShown = (element?: Element) => Boolean(element?.getClientRects()[0]);

/** What tells a field from the page's others, and stays when it is mounted again. */
function look(field: HTMLElement): string {
  const name = field.getAttribute("name") || field.id;
  const words = ["placeholder", "aria-label"].map((each) => field.getAttribute(each));
  const place = [field.closest("label")?.textContent, field.closest("[id]")?.id];
  return JSON.stringify([field.localName, name || [words, place]]);
}

/** Of the fields after the chat's log, it is the nearest, and of those, one with a button. */
function besideLog(fields: HTMLElement[]): HTMLElement | undefined {
  const log = [...document.querySelectorAll("[role=log]")].find(isShown);
  const below = fields.filter(
    (each) => log?.compareDocumentPosition(each) === Node.DOCUMENT_POSITION_FOLLOWING, // not in it
  );
  for (let around = log?.parentElement; around; around = around.parentElement) {
    const near = below.filter((each) => around.contains(each));
    const sending = near.find((each) => each.parentElement?.querySelector(":scope > button"));
    if (near[0]) return sending ?? near[0];
  }
  return undefined;
}

export class PageBox {
  readonly #selector: string;
  #box?: HTMLElement;
  #chats?: { field: HTMLElement; look: string }; // the last field that was taken for the chat's
  #matchesOthers = false;
  #isUsed = false;
  #withheld?: string; // typed in private, or put there by the page, and not changed since

  constructor(selector: string) {
    this.#selector = selector;
  }

  /**
   * A selector may match other fields too, now or on another screen. So the choice ignores which
   * are on show, and no other field can take the place of the chat's. In doubt, it is none.
   */
  find(): HTMLElement | undefined {
    const matches = [...document.querySelectorAll(this.#selector)];
    const inside = matches.map((each) =>
      each.matches(EDITABLE) ? each : each.querySelector(EDITABLE),
    );
    const fields = [...new Set(inside)].filter(Boolean) as HTMLElement[];
    const isNamed = fields.length < 2 && ONE_ID.test(this.#selector);
    this.#matchesOthers ||= fields.length > 1 || Boolean(matches[0]?.matches(ANY_GRADIO_FIELD));
    const known = this.#chats;
    const typedIn = () => {
      const alike = fields.filter((each) => this.#isUsed && look(each) === known?.look);
      return alike.length === 1 ? alike[0] : alike.find((each) => each === known?.field);
    };
    const field = this.#matchesOthers && !isNamed ? (besideLog(fields) ?? typedIn()) : fields[0];
    // While a page is being built, a better fit may yet be mounted beside the first one.
    const isOpen = !known || (!this.#isUsed && fields.includes(known.field));
    const isChats =
      field && (isNamed || isOpen || field === known.field || look(field) === known.look);
    if (isChats) this.#chats = { field, look: look(field) };
    this.#box = isChats && isShown(field) ? field : undefined;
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
