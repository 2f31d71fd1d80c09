/** The list of a user's conversations, to reopen and delete them. */

import type { Chat } from "../client/chat.js";
import type { Listed } from "../client/protocol.js";
import { html } from "./dom.js";
import type { Labels } from "./labels.js";
import type { Strings } from "./strings.js";

const WHEN = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export class ChatList {
  readonly element: HTMLElement;
  readonly #note = html("p", { role: "status" });
  readonly #items = html("ul");
  readonly #labels: Labels;
  readonly #opened: () => void;
  #asked = 0; // an answer for an earlier showing, and so perhaps another user, is ignored

  constructor(labels: Labels, opened: () => void) {
    this.#labels = labels;
    this.#opened = opened;
    const attributes = { class: "chats", part: "chats", tabindex: -1, hidden: "" };
    this.element = labels.name(html("nav", attributes, this.#note, this.#items), "chats");
  }

  get isShown(): boolean {
    return !this.element.hidden;
  }

  async show(chat: Chat): Promise<void> {
    const asked = ++this.#asked;
    this.#items.replaceChildren();
    this.element.hidden = false;
    this.#say("loadingChats");
    const listed = await chat.list().catch(() => undefined);
    if (asked !== this.#asked) return;
    this.#say(listed ? (listed.length ? undefined : "noChats") : "listFailed");
    this.#items.replaceChildren(...(listed ?? []).map((each) => this.#item(chat, each)));
  }

  hide(): void {
    this.#asked++;
    this.element.hidden = true;
    this.#items.replaceChildren();
  }

  #item(chat: Chat, { session, title, updated }: Listed): HTMLElement {
    const labels = this.#labels;
    const open = html(
      "button",
      { type: "button", class: "title", "aria-current": String(session === chat.session) },
      html("span", { dir: "auto" }, title),
      html("small", {}, updated ? WHEN.format(updated * 1000) : ""),
    );
    open.addEventListener("click", () => {
      chat.open(session);
      this.#opened();
    });
    const ask = labels.button("deleteChat", () => offer(cancel, [confirm, cancel]));
    const cancel = labels.textButton("cancelDelete", () => offer(ask, [ask]));
    const confirm = labels.textButton("confirmDelete", async () => {
      offer(this.element, []);
      this.#say("deleting");
      try {
        await chat.delete(session);
        item.remove();
        this.#say("deleted");
      } catch {
        item.append(ask);
        this.#say("deleteFailed");
      }
    });
    const item = html("li", { part: "chat" }, open, ask);
    function offer(focused: HTMLElement, buttons: HTMLElement[]): void {
      item.replaceChildren(open, ...buttons);
      focused.focus();
    }
    return item;
  }

  #say(key?: keyof Strings): void {
    this.#note.hidden = !key;
    if (key) this.#labels.text(this.#note, key);
  }
}
