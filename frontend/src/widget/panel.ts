/** The chat's whole interface: shows a `Chat`, and passes the user's actions to it. */

import type { Chat } from "../client/chat.js";
import { ChatList } from "./chat-list.js";
import { html } from "./dom.js";
import { attachFile, Files } from "./files.js";
import { ignoreSecondClicks, keepFocus, wrapTab } from "./keyboard.js";
import type { Labels } from "./labels.js";
import { Log } from "./log.js";
import { MessageBox } from "./message-box.js";
import { ProblemBar } from "./problem-bar.js";

interface PanelActions {
  close(): void;
  shareTyping(share: boolean): void;
}

export class Panel {
  readonly element: HTMLElement;
  readonly box = new MessageBox();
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
      this.box.element.focus();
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
    const composer = [attach, this.#files.picker, this.box.element, this.#stop, this.#send];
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
    labels.name(this.box.element, "message");
    const warmUp = () => setTimeout(() => this.#log.warmUp());
    this.element.addEventListener("input", warmUp, { once: true });
    keepFocus(this.element, () => (this.#list.isShown ? this.#list : this.box).element);
    this.#files.acceptDropsOn(this.element);
    ignoreSecondClicks(this.element);
    this.element.addEventListener("keydown", (event) => {
      if (event.key === "Tab" && this.#coversPage) wrapTab(event, this.element);
      if (event.key !== "Escape" || event.isComposing) return;
      if (this.#list.isShown) toChat();
      else if (this.#chat?.editing) this.#chat.setEditAside();
      else actions.close();
    });
  }

  /** Returns a function that lets go of the chat. */
  show(chat: Chat): () => void {
    this.#chat = chat;
    const stops = [
      ...this.#problem.follow(chat),
      chat.on("change", () => this.#render()),
      chat.on("ready", () => this.#list.isShown && this.#list.show(chat)), // the user may be new
      chat.on("submit", () => this.#list.hide()),
      chat.on("turn", ({ id }) => this.#announcer.replaceChildren(this.#log.spoken(id))),
      chat.on("signout", () => this.#clear(chat)),
    ];
    this.#clear(chat);
    this.#render();
    return () => {
      this.box.unbind();
      for (const stop of stops) stop();
    };
  }

  get #coversPage(): boolean {
    return getComputedStyle(this.element).getPropertyValue("--_covers-page") !== "";
  }

  #clear(chat: Chat): void {
    this.box.bind(chat);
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
    this.box.element.focus();
    const problems = [];
    for (const file of files) {
      const key = await attachFile(chat, file);
      if (!key) continue;
      problems.push(this.#labels.strings[key].replace("{name}", () => file.name));
      this.#problem.show(chat, { key, text: problems.join(" ") });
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
