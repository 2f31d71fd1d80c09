/** The chat's whole interface: shows a `Chat`, and passes the user's actions to it. */

import { bindTextarea } from "../client/bind.js";
import type { Chat } from "../client/chat.js";
import type { ChatError } from "../client/error.js";
import type { Submission } from "../client/protocol.js";
import { html } from "./dom.js";
import type { Labels } from "./labels.js";
import { Log } from "./log.js";
import { ENGLISH, type Strings } from "./strings.js";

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
    enterkeyhint: "send",
    "aria-describedby": "privacy",
  });
  readonly #labels: Labels;
  readonly #log: Log;
  readonly #send: HTMLButtonElement;
  readonly #problemText = html("span", { role: "alert" });
  readonly #retry: HTMLElement;
  readonly #problem: HTMLElement;
  readonly #editing: HTMLElement;
  readonly #switch = html("input", { type: "checkbox", role: "switch", part: "switch" });
  readonly #switchLabel: HTMLElement;
  readonly #privacy = html("span", { id: "privacy" });
  readonly #announcer = html("p", { class: "unseen", "aria-live": "polite" });
  #chat?: Chat;
  #error?: ChatError;
  #submitted?: Submission;

  constructor(labels: Labels, actions: PanelActions) {
    // These buttons may vanish when pressed, so the focus goes where the user will need it.
    const acting = (act: (chat: Chat) => unknown) => () => {
      this.#error = undefined;
      if (this.#chat) act(this.#chat);
      this.#render();
      this.textarea.focus();
    };
    const textButton = (key: keyof Strings, act: (chat: Chat) => void) => {
      const button = labels.text(html("button", { type: "button", part: "button" }), key);
      button.addEventListener("click", acting(act));
      return button;
    };
    const bar = (name: string, ...children: Node[]) =>
      html("div", { class: `bar ${name}`, part: name }, ...children);

    this.#labels = labels;
    this.#log = new Log(labels, {
      edit: (id) => acting((chat) => chat.edit(id))(),
      retry: (id) => acting((chat) => chat.retry(id))(),
    });
    const sendOrStop = acting((chat) => (chat.busy ? chat.cancel() : chat.submit()));
    this.#send = labels.button("send", sendOrStop, "button send");
    this.#retry = textButton("retry", (chat) => this.#tryAgain(chat));
    this.#problem = bar("problem", this.#problemText, this.#retry);
    const stopEditing = textButton("cancelEdit", (chat) => chat.edit());
    this.#editing = bar("editing", labels.text(html("span"), "editing"), stopEditing);
    this.#switchLabel = html("label", {}, this.#switch, labels.text(html("span"), "shareTyping"));
    this.#switch.addEventListener("change", () => actions.shareTyping(this.#switch.checked));

    const newChat = acting((chat) => chat.newChat());
    this.element = html(
      "section",
      { class: "panel", part: "panel" },
      html(
        "div",
        { class: "header", part: "header" },
        labels.text(html("span", { part: "title" }), "title"),
        labels.button("newChat", newChat),
        labels.button("close", actions.close, "button close"),
      ),
      this.#log.element,
      this.#problem,
      this.#editing,
      html("div", { class: "composer", part: "composer" }, this.textarea, this.#send),
      html("div", { class: "privacy", part: "privacy" }, this.#switchLabel, this.#privacy),
      this.#announcer,
    );
    labels.name(this.element, "title");
    labels.name(this.textarea, "message");
    this.element.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      if (this.#chat?.editing) this.#chat.edit();
      else actions.close();
    });
  }

  /** Returns a function that lets go of the chat. */
  show(chat: Chat): () => void {
    this.#chat = chat;
    this.#error = undefined;
    this.textarea.value = chat.box;
    const stops = [
      bindTextarea(chat, this.textarea),
      chat.on("change", () => this.#render()),
      chat.on("ready", () => {
        this.#error = undefined;
      }),
      chat.on("submit", (submission) => {
        this.#submitted = submission;
        this.#error = undefined;
      }),
      chat.on("error", (error) => {
        if (error.code !== "cancelled") this.#error = error;
        this.#render();
      }),
      chat.on("turn", ({ id }) => this.#announcer.replaceChildren(this.#log.spoken(id))),
    ];
    this.#render();
    return () => {
      for (const stop of stops) stop();
    };
  }

  #tryAgain(chat: Chat): void {
    const failed = this.#submitted;
    if (chat.state !== "ready") chat.reconnect();
    else if (failed?.replaces && !chat.editing) chat.retry(failed.replaces);
    else chat.submit();
  }

  #render(): void {
    const chat = this.#chat;
    if (!chat) return;
    this.#labels.icon(this.#send, chat.busy ? "stop" : "send");
    this.#send.disabled = !chat.busy && !chat.box.trim();
    this.#editing.hidden = !chat.editing;

    const canShare = chat.server?.mode !== "off";
    this.#switch.checked = chat.shareTyping;
    this.#switchLabel.hidden = !canShare;
    this.#labels.text(this.#privacy, canShare && chat.shareTyping ? "sharing" : "notSharing");

    const problem = chat.state === "reconnecting" ? "reconnecting" : errorString(this.#error?.code);
    this.#problem.hidden = !problem;
    this.#retry.hidden = problem === "error_conversation_lost";
    if (problem === "error" && this.#error?.code === "forbidden") {
      delete this.#problemText.dataset.text; // these are the site's own words
      if (this.#problemText.textContent !== this.#error.message) {
        this.#problemText.textContent = this.#error.message;
      }
    } else if (problem) {
      this.#labels.text(this.#problemText, problem);
    }
    this.#log.render(chat);
  }
}

function errorString(code?: string): keyof Strings | undefined {
  if (code === undefined) return undefined;
  return `error_${code}` in ENGLISH ? (`error_${code}` as keyof Strings) : "error";
}
