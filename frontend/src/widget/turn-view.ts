/** One message and its reply, with their buttons. */

import { type Attachment, splitFiles } from "../client/attachments.js";
import type { Turn } from "../client/turn.js";
import { html, patch } from "./dom.js";
import { loadTypesetter } from "./formulas.js";
import type { Labels } from "./labels.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = { stop: undefined, length: "cutOff", cancelled: "stopped" } as const;

export interface TurnActions {
  edit(id: string): void;
  retry(id: string): void;
}

interface TurnState {
  last: boolean;
  busy: boolean;
  editing?: boolean;
  hasUnsentEdit?: boolean;
}

export class TurnView {
  readonly element: HTMLElement;
  readonly text: string;
  readonly reply = html("div", { class: "reply", part: "message reply" });
  readonly #labels: Labels;
  readonly #thoughts = html("div", { dir: "auto" });
  readonly #reasoning: HTMLElement;
  readonly #waiting: HTMLElement;
  readonly #note = html("span");
  readonly #forgot = html("span");
  readonly #edit: HTMLButtonElement;
  readonly #resumeEdit: HTMLButtonElement;
  readonly #retry: HTMLButtonElement;
  readonly #footer: HTMLElement;
  #turn?: Turn;

  constructor({ id, text }: Turn, labels: Labels, actions: TurnActions) {
    const speaker = (key: "you" | "assistant") => labels.text(html("p", { class: "unseen" }), key);
    const summary = labels.text(html("summary"), "reasoning");
    const dots = [html("i"), html("i"), html("i")];
    const copy = labels.copyButton("copy", () => this.#turn?.reply ?? "");
    const sent = splitFiles(text);
    const content = [...sent.files.map(folded), sent.text];
    const message = html("div", { class: "user", part: "message user", dir: "auto" }, ...content);
    this.text = text;
    this.#labels = labels;
    this.#edit = labels.button("edit", () => actions.edit(id));
    this.#resumeEdit = labels.textButton("resumeEdit", () => actions.edit(id));
    this.#retry = labels.button("retry", () => actions.retry(id));
    this.#reasoning = html("details", { part: "reasoning" }, summary, this.#thoughts);
    this.#waiting = labels.name(html("div", { class: "dots", role: "img" }, ...dots), "writing");
    this.#footer = html(
      "div",
      { class: "actions", part: "actions" },
      copy,
      this.#retry,
      this.#note,
      labels.text(this.#forgot, "forgot"),
    );
    this.element = html(
      "div",
      { class: "turn", part: "turn" },
      speaker("you"),
      html("div", { class: "asked" }, message, this.#edit),
      this.#resumeEdit,
      speaker("assistant"),
      this.#reasoning,
      this.reply,
      this.#waiting,
      this.#footer,
    );
  }

  update(turn: Turn, state: TurnState): void {
    this.#edit.disabled = this.#resumeEdit.disabled = state.busy;
    this.#resumeEdit.hidden = !state.hasUnsentEdit;
    this.#retry.hidden = !state.last;
    this.element.classList.toggle("editing", Boolean(state.editing));
    if (turn === this.#turn) return;
    this.#turn = turn;
    this.#showReply();
    loadTypesetter(this.reply, () => turn === this.#turn && this.#showReply());
    patch(this.#thoughts, html("div", {}, turn.reasoning?.trim() ?? ""));
    this.#reasoning.hidden = !turn.reasoning;
    this.#waiting.hidden = Boolean(turn.reply || turn.reason);
    this.#footer.hidden = !turn.reason;
    const ending = turn.reason && (ENDINGS[turn.reason] ?? (!turn.reply.trim() && "noReply"));
    this.#note.hidden = !ending;
    if (ending) this.#labels.text(this.#note, ending);
    this.#forgot.hidden = !turn.stats?.dropped_turns;
  }

  #showReply(): void {
    patch(this.reply, renderMarkdown(this.#turn?.reply ?? "", this.#labels));
  }
}

function folded({ name, text }: Attachment): HTMLElement {
  const summary = html("summary", {}, name);
  return html("details", { part: "file", dir: "auto" }, summary, html("div", {}, text));
}
