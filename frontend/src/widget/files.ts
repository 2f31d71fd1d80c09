/** The files that are attached to the box: picking, dropping, reading and removing them. */

import type { Attachment } from "../client/attachments.js";
import type { Chat } from "../client/chat.js";
import { ChatError } from "../client/error.js";
import { html } from "./dom.js";
import type { Labels } from "./labels.js";

const MOST_BYTES_A_CHARACTER = 4;
const CHARACTERS_UNTIL_TOLD = 1_000_000;

interface FileActions {
  add(files: File[]): void;
  remove(file: Attachment): void;
}

export class Files {
  readonly element = html("ul", { class: "files", part: "files" });
  readonly picker = html("input", { type: "file", multiple: "", hidden: "" });
  readonly #labels: Labels;
  readonly #actions: FileActions;
  #shown?: readonly Attachment[];

  constructor(labels: Labels, actions: FileActions) {
    this.#labels = labels;
    this.#actions = actions;
    this.picker.addEventListener("change", () => {
      actions.add([...(this.picker.files ?? [])]);
      this.picker.value = ""; // so that the same file can be picked again
    });
  }

  acceptDropsOn(target: HTMLElement): void {
    for (const type of ["dragover", "drop"] as const) {
      target.addEventListener(type, (event) => {
        if (!event.dataTransfer?.types.includes("Files")) return;
        event.preventDefault();
        event.stopPropagation(); // the page may upload what is dropped on it
        if (type === "drop") this.#actions.add([...event.dataTransfer.files]);
      });
    }
  }

  render(files: readonly Attachment[]): void {
    if (files === this.#shown) return;
    this.#shown = files;
    const item = (file: Attachment) =>
      html(
        "li",
        { part: "file" },
        html("bdi", { title: file.name }, file.name),
        this.#labels.button("detach", () => this.#actions.remove(file)),
      );
    this.element.replaceChildren(...files.map(item));
    this.element.hidden = files.length === 0;
  }
}

/** Rejects with the code `too_long` or `not_text`. */
export async function attachFile(chat: Chat, file: File): Promise<void> {
  const limit = chat.server?.limits.message_chars ?? CHARACTERS_UNTIL_TOLD;
  if (file.size > limit * MOST_BYTES_A_CHARACTER) throw new ChatError("too_long", "Too large.");
  const reader = new FileReader(); // unlike `file.text()`, it follows a UTF-16 byte order mark
  await new Promise((resolve) => {
    reader.onloadend = resolve;
    reader.readAsText(file);
  });
  const text = reader.result;
  if (typeof text !== "string" || !text.trim() || /[\0\ufffd]/.test(text)) {
    throw new ChatError("not_text", "The file is empty, or isn't Unicode text.");
  }
  chat.attach(file.name, text);
}
