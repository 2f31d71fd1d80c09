/** Shows what the server has done with the text in the box. */

import type { Chat } from "../client/chat.js";
import type { Status } from "../client/protocol.js";
import { commonPrefix } from "../client/typing.js";
import { html } from "../widget/dom.js";
import { network } from "./network.js";
import { boxOf, count, element, follow, isShared, type Widget } from "./page.js";

const MIRROR_CHARS = 320;

/** Returns a function that draws it again. */
export function showLive(widget: Widget): () => void {
  let cached = "";
  let rolledBack = "";
  /** What was cached when the current run of deletions began. The run counts as one edit. */
  let beforeEdit: string | undefined;
  let length = 0;
  let status: Status | undefined;

  function render(chat = widget.chat): void {
    const box = isShared(chat) && !network.holdsTyping ? boxOf(chat) : "";
    if (!box || chat?.state !== "ready") {
      [cached, rolledBack, beforeEdit, status] = ["", "", undefined, undefined];
    }
    if (box.length > length) beforeEdit = undefined;
    length = box.length;
    const kept = commonPrefix(cached, box);
    if (kept !== cached) beforeEdit ??= cached;
    cached = kept;
    // A later backspace may come before the server has cached the text again.
    if (beforeEdit) rolledBack = beforeEdit.slice(commonPrefix(beforeEdit, box).length);
    element("mirror").replaceChildren(html("span", {}, ...mirror(box, cached)));
    element("last-edit").replaceChildren(
      ...(rolledBack ? ["The last edit rolled back ", html("del", {}, rolledBack)] : []),
    );
    element("activity").textContent = activity(chat, status);
    element("cached").textContent = count(status?.prefilled_tokens ?? 0);
    element("rolled-back").textContent = count(status?.rolled_back_tokens ?? 0);
    element("drafted").textContent = count(status?.drafted_tokens ?? 0);
    const blocks = Array.from({ length: status?.drafted_tokens ?? 0 }, () => html("i"));
    element("draft").replaceChildren(...blocks);
  }

  widget.addEventListener("earlyfill-status", ({ detail }) => {
    status = detail;
    cached = [...boxOf(widget.chat)].slice(0, detail.prefilled_chars ?? 0).join("");
    render();
  });
  follow(widget, render);
  render();
  return render;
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

function activity(chat: Chat | undefined, status?: Status): string {
  if (chat?.state !== "ready") return "Not connected.";
  if (chat.busy) return "Writing the reply.";
  if (network.holdsTyping) return "Answering again without earlyfill. Your typing is held back.";
  if (!isShared(chat)) return "Idle. It sees nothing until you send.";
  if (!boxOf(chat)) return "Idle. Type a question in the chat.";
  if (!status) return "Waiting for your next key.";
  return status.drafted_tokens ? "Holding a draft of the reply." : "Reading along.";
}
