/** The files that are attached to the box: picking, dropping, reading and removing them. */

import type { Attachment } from "../client/attachments.js";
import type { Chat } from "../client/chat.js";
import { ChatError } from "../client/error.js";
import { html } from "./dom.js";
import type { Labels } from "./labels.js";
import type { Strings } from "./strings.js";

const MOST_BYTES_A_CHARACTER = 4;
const CHARACTERS_UNTIL_TOLD = 1_000_000;
const BYTE_ORDER_MARKS: Record<string, string> = { "255,254": "utf-16le", "254,255": "utf-16be" };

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

/** Resolves to the string that tells why the file was refused, if it was. */
export async function attachFile(chat: Chat, file: File): Promise<keyof Strings | undefined> {
  const limit = chat.server?.limits.message_chars ?? CHARACTERS_UNTIL_TOLD;
  if (file.size > limit * MOST_BYTES_A_CHARACTER) return "fileTooLong";
  try {
    const bytes = new Uint8Array(await file.arrayBuffer());
    const encoding = BYTE_ORDER_MARKS[bytes.subarray(0, 2).join()];
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    if (text.includes("\0")) return "fileNotText";
    if (!text.trim()) return "fileEmpty";
    chat.attach(file.name, text);
    return undefined;
  } catch (error) {
    return error instanceof ChatError ? "fileTooLong" : "fileNotText";
  }
}
