/** The textarea. Emptying one leaves its undo history, so each user and each chat gets a new one. */

import { bindTextarea } from "../client/bind.js";
import type { Chat } from "../client/chat.js";
import { html } from "./dom.js";
import { hideTyping } from "./keyboard.js";

export class MessageBox {
  element = html("textarea", { part: "box", rows: 1, dir: "auto", "aria-describedby": "privacy" });
  #unbind?: () => void;

  bind(chat: Chat): void {
    this.unbind();
    const old = this.element;
    const hadFocus = old.matches(":focus");
    const typing = new AbortController();
    const sendOnEnter = !matchMedia("(pointer: coarse)").matches; // a phone has no Shift+Enter
    this.element = old.cloneNode() as HTMLTextAreaElement;
    this.element.value = chat.box;
    this.element.enterKeyHint = sendOnEnter ? "send" : "enter";
    old.replaceWith(this.element);
    if (hadFocus) this.element.focus();
    hideTyping(this.element, typing.signal);
    const unbind = bindTextarea(chat, this.element, { sendOnEnter });
    this.#unbind = () => {
      typing.abort();
      unbind();
    };
  }

  unbind(): void {
    this.#unbind?.();
  }
}
