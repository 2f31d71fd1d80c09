/** Puts strings and icons on elements, and remembers which, so that strings can change later. */

import { html, svg } from "./dom.js";
import { ENGLISH, type Strings } from "./strings.js";

type Key = keyof Strings;

const ICONS = {
  open: "M4 7a3 3 0 0 1 3-3h10a3 3 0 0 1 3 3v7a3 3 0 0 1-3 3h-7l-4 4v-4a3 3 0 0 1-2-3z",
  close: "M6 6l12 12M18 6L6 18",
  newChat: "M12 5v14M5 12h14",
  chats: "M4 6h16M4 12h16M4 18h10",
  deleteChat: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  attach: "M18 8v8a6 6 0 0 1-12 0V6a4 4 0 0 1 8 0v10a2 2 0 0 1-4 0V8",
  detach: "M8 8l8 8M16 8l-8 8",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  copy: "M9 9h11v11H9zM15 5V4H4v11h1",
  copyCode: "M9 9h11v11H9zM15 5V4H4v11h1",
  copied: "M5 13l5 5 9-11",
  edit: "M4 20l1-5L16 4l4 4L9 19zM13 7l4 4",
  retry: "M19 14a7.5 7.5 0 1 1-1-6.5L20 10M20 4v6h-6",
} satisfies Partial<Record<Key, string>>;

const COPIED_MS = 1500;

export class Labels {
  #strings: Strings = ENGLISH;

  get strings(): Strings {
    return this.#strings;
  }

  replace(strings: Partial<Strings>, root: ParentNode): void {
    this.#strings = { ...ENGLISH, ...strings };
    for (const element of root.querySelectorAll<HTMLElement>("[data-text], [data-name]")) {
      const { text, name } = element.dataset;
      if (text) this.text(element, text as Key);
      if (name) this.name(element, name as Key);
    }
  }

  text<Labelled extends HTMLElement>(element: Labelled, key: Key): Labelled {
    element.dataset.text = key;
    element.dir = "auto";
    const text = String(this.#strings[key] ?? "").replace("{count}", element.dataset.count ?? "");
    // Writing the same text again would make a live region repeat it.
    if (element.textContent !== text) element.textContent = text;
    return element;
  }

  /** The accessible name. */
  name<Labelled extends HTMLElement>(element: Labelled, key: Key): Labelled {
    element.dataset.name = key;
    element.setAttribute("aria-label", this.#strings[key]);
    if (element instanceof HTMLButtonElement) element.title = this.#strings[key];
    return element;
  }

  icon(button: HTMLButtonElement, key: keyof typeof ICONS): HTMLButtonElement {
    if (button.dataset.name === key) return button;
    const path = svg("path", { d: ICONS[key] });
    button.replaceChildren(svg("svg", { viewBox: "0 0 24 24", "aria-hidden": "true" }, path));
    return this.name(button, key);
  }

  button(key: keyof typeof ICONS, act: (click: Event) => void, part = "button"): HTMLButtonElement {
    const button = this.icon(html("button", { type: "button", class: "icon", part }), key);
    button.addEventListener("click", act);
    return button;
  }

  textButton(key: Key, act: () => void): HTMLButtonElement {
    const button = this.text(html("button", { type: "button", part: "button" }), key);
    button.addEventListener("click", act);
    return button;
  }

  copyButton(key: "copy" | "copyCode", text: (button: HTMLElement) => string): HTMLButtonElement {
    const button = this.button(key, async () => {
      if (!(await copy(text(button)))) return;
      this.icon(button, "copied");
      setTimeout(() => this.icon(button, key), COPIED_MS);
    });
    return button;
  }
}

async function copy(text: string): Promise<boolean> {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Plain http pages and most frames have only the older way.
    const supply = (event: ClipboardEvent) => {
      event.clipboardData?.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", supply);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    return copied;
  }
}
