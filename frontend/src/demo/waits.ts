/** Lists the wait of each message that was sent, split by where the time went. */

import type { Turn } from "../client/turn.js";
import { html } from "../widget/dom.js";
import { count, element, milliseconds } from "./page.js";

const WAITS_SHOWN = 3;

export function showWaits(widget: HTMLElementTagNameMap["earlyfill-chat"]): void {
  const waits: { turn: Turn; mode: string }[] = [];
  let mode = "";
  widget.addEventListener("earlyfill-submit", () => {
    mode = widget.chat?.shareTyping ? (widget.chat.server?.mode ?? "") : "typing not sent";
  });
  widget.addEventListener("earlyfill-turn", ({ detail: turn }) => {
    if (!turn.timings || turn.timings.firstTextMs === null) return;
    waits.unshift({ turn, mode });
    waits.splice(WAITS_SHOWN);
    const longest = Math.max(...waits.map(({ turn }) => turn.timings?.firstTextMs ?? 0));
    element("no-waits").hidden = true;
    element("waits").replaceChildren(...waits.map(({ turn, mode }) => row(turn, mode, longest)));
  });
}

function row({ text, stats, timings }: Turn, mode: string, longest: number): HTMLElement {
  const total = timings?.firstTextMs ?? 0;
  const [queue, prefill] = [stats?.queue_ms ?? null, stats?.prefill_ms ?? null];
  const delivery = queue === null || prefill === null ? null : Math.max(0, total - queue - prefill);
  const bar = html("div", { class: "bar", "aria-hidden": "true" });
  const parts = html("p", { class: "parts" });
  for (const [name, ms] of Object.entries({ queue, prefill, delivery })) {
    const segment = html("i", { class: name });
    segment.style.width = `${(100 * (ms ?? 0)) / longest}%`;
    bar.append(segment);
    parts.append(html("span", { class: name }, `${name} ${milliseconds(ms)}`));
  }
  parts.append(html("span", {}, `${count(stats?.wasted_tokens)} tokens wasted`));
  const heading = html(
    "p",
    { class: "sent" },
    html("strong", {}, milliseconds(total)),
    html("span", { class: "tag" }, mode),
    html("q", {}, text),
  );
  return html("li", {}, heading, bar, parts);
}
