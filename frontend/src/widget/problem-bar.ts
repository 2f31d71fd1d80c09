/** Says what went wrong, for as long as it matters, and offers a way on. */

import type { Chat } from "../client/chat.js";
import { html } from "./dom.js";
import type { Labels } from "./labels.js";
import { ENGLISH, type Strings } from "./strings.js";

// The same message would only fail again.
const FINAL = ["error_too_long", "error_conversation_changed"];

interface Problem {
  key: keyof Strings;
  /** Words in place of that string: the site's own, or ours with a file's name. */
  text?: string;
  /** The id of the message that it is about. */
  failed?: string;
}

export class ProblemBar {
  readonly element: HTMLElement;
  readonly #text = html("span", { role: "alert" });
  readonly #retry: HTMLElement;
  readonly #labels: Labels;
  #problem?: Problem;

  constructor(labels: Labels, retry: () => void) {
    this.#labels = labels;
    this.#retry = labels.textButton("retry", retry);
    this.element = html("div", { class: "bar problem", part: "problem" }, this.#text, this.#retry);
  }

  /** Returns functions that stop listening. */
  follow(chat: Chat): (() => void)[] {
    this.clear();
    return [
      chat.on("ready", () => this.clear()),
      chat.on("submit", () => this.clear()),
      chat.on("error", ({ code, message }) => {
        if (code === "cancelled") return;
        const key = `error_${code}` in ENGLISH ? (`error_${code}` as keyof Strings) : "error";
        const text = code === "forbidden" ? message : undefined;
        this.show(chat, { key, text, failed: chat.failed });
      }),
    ];
  }

  show(chat: Chat, problem: Problem): void {
    this.#problem = problem;
    this.render(chat);
  }

  clear(): void {
    this.#problem = undefined;
  }

  render(chat: Chat): void {
    const { key, failed } = this.#problem ?? {};
    const isOver = failed ? failed !== chat.failed : key === "error_busy" && !chat.busy;
    if (isOver) this.clear();
    const isAway = chat.state === "reconnecting";
    const problem: Problem | undefined = isAway ? { key: "reconnecting" } : this.#problem;
    this.element.hidden = !problem;
    if (!problem) return;
    const canResend = problem.failed && !FINAL.includes(problem.key);
    this.#retry.hidden = !(canResend || isAway || chat.state === "closed");
    if (problem.text === undefined) {
      this.#labels.text(this.#text, problem.key);
    } else if (this.#text.textContent !== problem.text) {
      delete this.#text.dataset.text;
      this.#text.textContent = problem.text;
    }
  }
}
