/** The demo page's elements, and how it writes numbers. */

import { asText } from "../client/attachments.js";
import type { Chat } from "../client/chat.js";
import type { Mode } from "../client/protocol.js";

export type Widget = HTMLElementTagNameMap["earlyfill-chat"];

/** What the server has said of itself. api/pages.py writes these. */
export const SERVER = document.documentElement.dataset as {
  mode: Mode;
  sendsDrafts?: string;
  sharesText?: string;
  isRemote?: string;
  hasContext?: string;
};

/** Why no fair comparison can be made on this server, if so. */
export const OBSTACLE =
  SERVER.mode === "off"
    ? "This server's mode is off, so there is nothing to compare. Start it with --mode draft."
    : SERVER.sharesText &&
      "This engine would answer a second copy of the message from its cache, so no comparison would be fair.";

export function element<Found extends HTMLElement = HTMLElement>(id: string): Found {
  const found = document.getElementById(id);
  if (!found) throw new Error(`The page has no #${id}.`);
  return found as Found;
}

/** Calls `changed` at each change of the widget's chat, which is a new one with each mode. */
export function follow(widget: Widget, changed: (chat: Chat) => void): void {
  let stop = widget.chat?.on("change", changed);
  new MutationObserver(() => {
    stop?.();
    stop = widget.chat?.on("change", changed);
    if (widget.chat) changed(widget.chat);
  }).observe(widget, { attributeFilter: ["mode"] });
}

/** The unsent message, with its files. */
export function boxOf(chat?: Chat): string {
  return chat ? asText({ files: chat.attachments, text: chat.box }) : "";
}

/** Whether the server hears of the typing. */
export function isShared(chat?: Chat): boolean {
  return Boolean(chat?.shareTyping && chat.server && chat.server.mode !== "off");
}

export const UNMEASURED = "–";

export function milliseconds(ms: number | null | undefined): string {
  if (ms === null || ms === undefined) return UNMEASURED;
  return `${ms.toLocaleString("en", { maximumFractionDigits: ms < 10 ? 1 : 0 })} ms`;
}

export function count(number: number | null | undefined): string {
  return number?.toLocaleString("en") ?? UNMEASURED;
}
