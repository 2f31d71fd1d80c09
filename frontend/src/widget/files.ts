/** The files that are attached to the box: picking, dropping, reading and removing them. */

import { type Attachment, asText } from "../client/attachments.js";
import type { Chat } from "../client/chat.js";
import { ChatError } from "../client/error.js";
import { fits } from "../client/protocol.js";
import { html } from "./dom.js";
import type { Labels } from "./labels.js";
import type { Strings } from "./strings.js";

const MOST_BYTES_A_CHARACTER = 4;
const CHARACTERS_UNTIL_TOLD = 1_000_000;
const BYTE_ORDER_MARKS: Record<string, string> = { "255,254": "utf-16le", "254,255": "utf-16be" };
const UNMARKED_UTF_16 = /^\0?(?:[ -~]\0){4}/;
// Pictures, archives and office files have NULs. A PDF need not.
const BINARY = /\0|^%PDF-/;

interface FileActions {
  add(files: File[]): void;
  remove(file: Attachment): void;
}

export class Files {
  readonly #count = html("span");
  readonly #list = html("ul", { part: "files" });
  readonly element = html("div", { class: "files" }, this.#count, this.#list);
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
    this.#list.replaceChildren(...files.map(item));
    this.#count.dataset.count = String(files.length);
    this.#labels.text(this.#count, "fileCount").hidden = files.length < 2;
    this.element.hidden = files.length === 0;
  }
}

/** Resolves to the string that tells why the file was refused, if it was. */
export async function attachFile(chat: Chat, file: File): Promise<keyof Strings | undefined> {
  const limits = chat.server?.limits;
  const mostBytes = (limits?.message_chars ?? CHARACTERS_UNTIL_TOLD) * MOST_BYTES_A_CHARACTER;
  let text = "";
  try {
    const bytes = new Uint8Array(await file.slice(0, mostBytes).arrayBuffer());
    const encoding = BYTE_ORDER_MARKS[bytes.subarray(0, 2).join()];
    const lenient = new TextDecoder(encoding).decode(bytes);
    if (UNMARKED_UTF_16.test(lenient)) return "fileNotText";
    if (BINARY.test(lenient)) return "fileBinary";
    if (file.size > mostBytes) return "fileTooLong";
    text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    if (!text.trim()) return "fileEmpty";
    chat.attach(file.name, text);
    return undefined;
  } catch (error) {
    if (!(error instanceof ChatError)) return "fileNotText";
    const alone = asText({
      files: [{ name: file.name, text: text.replaceAll("\r", "") }],
      text: "",
    });
    return fits(alone, limits) ? "filesTooLong" : "fileTooLong";
  }
}
