/** Shows what the server has done with the text in the box. */

import type { Chat } from "../client/chat.js";
import type { Status } from "../client/protocol.js";
import { commonPrefix } from "../client/typing.js";
import { html } from "../widget/dom.js";
import { count, element } from "./page.js";

const MIRROR_CHARS = 320;

export function showLive(widget: HTMLElementTagNameMap["earlyfill-chat"]): void {
  let cached = "";
  let rolledBack = "";
  let rollingBack = false;
  let length = 0;
  let status: Status | undefined;

  function render(chat = widget.chat): void {
    const isShared = chat?.shareTyping && chat.server?.mode !== "off";
    const box = chat?.box ?? "";
    if (!isShared || !box || chat?.state !== "ready") {
      [cached, rolledBack, status] = ["", "", undefined];
    }
    if (box.length > length) rollingBack = false;
    length = box.length;
    const kept = commonPrefix(cached, box);
    if (kept !== cached) {
      // A run of backspaces counts as one edit.
      rolledBack = cached.slice(kept.length) + (rollingBack ? rolledBack : "");
      [cached, rollingBack] = [kept, true];
    }
    element("mirror").replaceChildren(html("span", {}, ...mirror(box, cached)));
    element("last-edit").replaceChildren(
      ...(rolledBack ? ["The last edit rolled back ", html("del", {}, rolledBack)] : []),
    );
    element("activity").textContent = activity(chat, Boolean(isShared), status);
    element("cached").textContent = count(status?.prefilled_tokens ?? 0);
    element("rolled-back").textContent = count(status?.rolled_back_tokens ?? 0);
    element("drafted").textContent = count(status?.drafted_tokens ?? 0);
    const blocks = Array.from({ length: status?.drafted_tokens ?? 0 }, () => html("i"));
    element("draft").replaceChildren(...blocks);
  }

  widget.addEventListener("earlyfill-status", ({ detail }) => {
    status = detail;
    cached = [...(widget.chat?.box ?? "")].slice(0, detail.prefilled_chars ?? 0).join("");
    render();
  });
  let stopFollowing = widget.chat?.on("change", render);
  widget.addEventListener("earlyfill-ready", () => {
    stopFollowing?.();
    stopFollowing = widget.chat?.on("change", render);
  });
  render();
}

/** The box with its cached part marked. Of a long text, the stretch where the cache ends. */
function mirror(box: string, cached: string): (Node | string)[] {
  const start = Math.max(0, Math.min(cached.length - MIRROR_CHARS / 2, box.length - MIRROR_CHARS));
  const end = start + MIRROR_CHARS;
  if (!box) return [];
  return [
    html("mark", {}, (start ? "…" : "") + cached.slice(start)),
    box.slice(cached.length, end) + (end < box.length ? "…" : ""),
  ];
}

function activity(chat: Chat | undefined, isShared: boolean, status?: Status): string {
  if (chat?.state !== "ready") return "Not connected.";
  if (chat.busy) return "Writing the reply.";
  if (!isShared) return "Idle. It sees nothing until you send.";
  if (!chat.box) return "Idle. Type a question in the chat.";
  return status?.drafted_tokens ? "Holding a draft of the reply." : "Reading along.";
}
