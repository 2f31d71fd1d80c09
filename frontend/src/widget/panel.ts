/** The chat's whole interface: shows a `Chat`, and passes the user's actions to it. */

import { bindTextarea } from "../client/bind.js";
import type { Chat } from "../client/chat.js";
import type { ChatError } from "../client/error.js";
import { ChatList } from "./chat-list.js";
import { html } from "./dom.js";
import { attachFile, Files } from "./files.js";
import { hideTyping, wrapTab } from "./keyboard.js";
import type { Labels } from "./labels.js";
import { Log } from "./log.js";
import { ProblemBar } from "./problem-bar.js";

interface PanelActions {
  close(): void;
  shareTyping(share: boolean): void;
}

export class Panel {
  readonly element: HTMLElement;
  readonly textarea = html("textarea", {
    part: "box",
    rows: 1,
    dir: "auto",
    "aria-describedby": "privacy",
  });
  readonly #labels: Labels;
  readonly #log: Log;
  readonly #list: ChatList;
  readonly #listButton: HTMLButtonElement;
  readonly #files: Files;
  readonly #send: HTMLButtonElement;
  readonly #stop: HTMLButtonElement;
  readonly #problem: ProblemBar;
  readonly #editing: HTMLElement;
  readonly #switch = html("input", { type: "checkbox", role: "switch", part: "switch" });
  readonly #switchLabel: HTMLElement;
  readonly #privacy = html("span", { id: "privacy" });
  readonly #announcer = html("p", { class: "unseen", "aria-live": "polite" });
  #chat?: Chat;

  constructor(labels: Labels, actions: PanelActions) {
    // These buttons may vanish when pressed, so the focus goes where the user will need it.
    const acting = (act: (chat: Chat, event?: Event) => unknown) => (event?: Event) => {
      this.#problem.clear();
      this.#list.hide();
      if (this.#chat) act(this.#chat, event);
      this.#render();
      this.textarea.focus();
    };
    const toChat = acting(() => {});
    const send = acting((chat, event) => chat.submit(undefined, event?.timeStamp));
    const stop = acting((chat) => chat.cancel());
    const newChat = acting((chat) => chat.newChat());
    const stopEditing = acting((chat) => chat.edit());
    const tryAgain = acting((chat) =>
      chat.failed && chat.state !== "reconnecting" ? chat.resend() : chat.reconnect(),
    );

    this.#labels = labels;
    this.#log = new Log(labels, {
      edit: (id) => acting((chat) => chat.edit(id))(),
      retry: (id) => acting((chat) => chat.retry(id))(),
    });
    this.#list = new ChatList(labels, toChat);
    this.#listButton = labels.button("chats", () => this.#toggleList());
    this.#files = new Files(labels, {
      add: (files) => this.#attach(files),
      remove: (file) => acting((chat) => chat.detach(file))(),
    });
    this.#send = labels.button("send", send, "button send");
    this.#stop = labels.button("stop", stop, "button stop");
    this.#problem = new ProblemBar(labels, tryAgain);
    this.#editing = html(
      "div",
      { class: "bar editing", part: "editing" },
      labels.text(html("span"), "editing"),
      labels.textButton("cancelEdit", stopEditing),
    );
    this.#switchLabel = html("label", {}, this.#switch, labels.text(html("span"), "shareTyping"));
    this.#switch.addEventListener("change", () => actions.shareTyping(this.#switch.checked));

    const attach = labels.button("attach", () => this.#files.picker.click(), "button attach");
    const composer = [attach, this.#files.picker, this.textarea, this.#stop, this.#send];
    this.element = html(
      "section",
      { class: "panel", part: "panel", tabindex: -1 },
      html(
        "div",
        { class: "header", part: "header" },
        labels.text(html("span", { part: "title" }), "title"),
        this.#listButton,
        labels.button("newChat", newChat),
        labels.button("close", actions.close, "button close"),
      ),
      this.#list.element,
      this.#log.element,
      this.#problem.element,
      this.#editing,
      this.#files.element,
      html("div", { class: "composer", part: "composer" }, ...composer),
      html("div", { class: "privacy", part: "privacy" }, this.#switchLabel, this.#privacy),
      this.#announcer,
    );
    labels.name(this.element, "title");
    labels.name(this.textarea, "message");
    const warmUp = () => setTimeout(() => this.#log.warmUp());
    this.textarea.addEventListener("input", warmUp, { once: true });
    this.#files.acceptDropsOn(this.element);
    this.element.addEventListener("click", ignoreSecondClick, { capture: true });
    this.element.addEventListener("keydown", (event) => {
      if (event.key === "Tab" && this.#coversPage) wrapTab(event, this.element);
      if (event.key !== "Escape" || event.isComposing) return;
      if (this.#list.isShown) toChat();
      else if (this.#chat?.editing) this.#chat.edit();
      else actions.close();
    });
  }

  /** Returns a function that lets go of the chat. */
  show(chat: Chat): () => void {
    const showing = new AbortController();
    const sendOnEnter = !matchMedia("(pointer: coarse)").matches; // a phone has no Shift+Enter
    this.#chat = chat;
    this.textarea.value = chat.box;
    this.textarea.enterKeyHint = sendOnEnter ? "send" : "enter";
    hideTyping(this.textarea, showing.signal);
    const stops = [
      bindTextarea(chat, this.textarea, { sendOnEnter }),
      ...this.#problem.follow(chat),
      chat.on("change", () => this.#render()),
      chat.on("ready", () => this.#list.isShown && this.#list.show(chat)), // the user may be new
      chat.on("submit", () => this.#list.hide()),
      chat.on("turn", ({ id }) => this.#announcer.replaceChildren(this.#log.spoken(id))),
      chat.on("signout", () => this.#clear()),
    ];
    this.#clear();
    this.#render();
    return () => {
      showing.abort();
      for (const stop of stops) stop();
    };
  }

  get #coversPage(): boolean {
    return getComputedStyle(this.element).getPropertyValue("--_covers-page") !== "";
  }

  #clear(): void {
    this.#list.hide();
    this.#problem.clear();
    this.#announcer.replaceChildren();
  }

  #toggleList(): void {
    if (this.#list.isShown) this.#list.hide();
    else if (this.#chat) this.#list.show(this.#chat);
    this.#render();
  }

  async #attach(files: File[]): Promise<void> {
    const chat = this.#chat;
    if (!chat) return;
    this.#problem.clear();
    this.textarea.focus();
    for (const file of files) {
      await attachFile(chat, file).catch(({ code }: ChatError) =>
        this.#problem.show(chat, { key: code === "too_long" ? "fileTooLong" : "fileNotText" }),
      );
    }
  }

  #render(): void {
    const chat = this.#chat;
    if (!chat) return;
    this.#stop.hidden = !chat.busy;
    this.#send.disabled = chat.busy || !(chat.box.trim() || chat.attachments.length);
    this.#editing.hidden = !chat.editing;
    this.#listButton.ariaExpanded = String(this.#list.isShown);
    this.#log.element.hidden = this.#list.isShown;

    const canShare = chat.server?.mode !== "off";
    this.#switch.checked = chat.shareTyping;
    this.#switchLabel.hidden = !canShare;
    this.#labels.text(this.#privacy, canShare && chat.shareTyping ? "sharing" : "notSharing");

    this.#problem.render(chat);
    this.#files.render(chat.attachments);
    this.#log.render(chat);
  }
}

/** After the first half of a double click, the button under the pointer may mean something else. */
function ignoreSecondClick(event: MouseEvent): void {
  if (event.detail > 1 && (event.target as Element).closest("button")) event.stopPropagation();
}
