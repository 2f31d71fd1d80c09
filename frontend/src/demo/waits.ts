/** Times each message that is sent, and then the same message without earlyfill. */

import type { Mode, Stats } from "../client/protocol.js";
import { Stopwatch } from "../client/stopwatch.js";
import { measureBaseline, type Sent } from "./baseline.js";
import { network } from "./network.js";
import { follow, isShared, OBSTACLE, SERVER, type Widget } from "./page.js";

export interface Figures {
  firstTextMs?: number | null;
  firstLineMs?: number;
}

export interface Wait extends Sent {
  id: string;
  /** `private` if the switch was off. */
  mode: Mode | "private";
  /** An edit or a retry, whose text the server had cached whatever the mode. */
  isRepeat: boolean;
  roundTripMs: number;
  typing: typeof network.lastTyping;
  stage: "replying" | "comparing" | "done";
  felt: Figures;
  baseline?: Figures;
  stats?: Stats;
  /** Why it has no baseline. */
  problem?: string;
}

/** Whether earlyfill had any part in it, so that there is something to compare. */
export function isEarly({ mode, isRepeat }: Wait): boolean {
  return !isRepeat && mode !== "off" && mode !== "private";
}

/** A trial has the turns that the page shows, so it can't repeat any other request. */
function obstacleTo({ history, stats }: Wait): string | undefined {
  if (OBSTACLE) return OBSTACLE;
  if (stats?.dropped_turns) return "The chat's oldest turns were left out. Start a new chat.";
  if (SERVER.hasContext && history.length) {
    return "The earlier turns had documents that this page can't repeat. Start a new chat.";
  }
  return undefined;
}

/** `changed` is called with the latest wait, each time that more is known of it. */
export function timeWaits(widget: Widget, changed: (wait: Wait) => void): void {
  let pressedAt = 0;
  let latest:
    | { wait: Wait; stopwatch: Stopwatch; stop: AbortController; shown: string }
    | undefined;

  function settle(wait: Wait, found: Partial<Wait>): void {
    if (wait !== latest?.wait || wait.stage === "done") return;
    network.holdsTyping = false;
    latest.stop.abort();
    changed(Object.assign(wait, found, { stage: "done" }));
  }

  for (const type of ["keydown", "click"]) {
    addEventListener(type, ({ timeStamp }) => (pressedAt = timeStamp), { capture: true });
  }

  widget.addEventListener("earlyfill-submit", ({ detail: { id, text, replaces } }) => {
    if (latest) settle(latest.wait, { problem: "The next message came first." });
    const { chat } = widget;
    const wasPressed = performance.now() - pressedAt < 1000; // or a script has sent it
    const wait: Wait = {
      id,
      text,
      history: (chat?.turns ?? []).slice(0, -1).flatMap((turn) => [turn.text, turn.reply]),
      keyDelayMs: wasPressed ? performance.now() - pressedAt : 0,
      mode: chat?.shareTyping ? (chat.server?.mode ?? "off") : "private",
      isRepeat: Boolean(replaces),
      roundTripMs: network.roundTripMs,
      typing: network.lastTyping,
      stage: "replying",
      felt: {},
    };
    const stopwatch = new Stopwatch(wasPressed ? pressedAt : undefined);
    latest = { wait, stopwatch, stop: new AbortController(), shown: "" };
    // Drafts for the next message would compete with the baseline.
    network.holdsTyping = isEarly(wait) && isShared(chat) && !obstacleTo(wait);
    changed(wait);
  });

  // Not the turn's own timings, which come only at its end, and not at all after a change of mode.
  follow(widget, (chat) => {
    if (latest?.wait.stage !== "replying") return;
    const { wait, stopwatch } = latest;
    const turn = chat.turns.find(({ id }) => id === wait.id);
    if (!turn && chat.state !== "connecting") {
      settle(wait, { felt: {}, problem: "The reply failed, or its chat was left." });
    }
    if (!turn?.reply) return;
    const wasWithdrawn = !turn.reply.startsWith(latest.shown);
    latest.shown = turn.reply;
    if (wasWithdrawn) wait.felt = {};
    if (wait.felt.firstLineMs !== undefined) return;
    stopwatch.note(turn.reply, wasWithdrawn);
    stopwatch.whenRead(() => {
      const { firstTextMs, firstLineMs = wait.felt.firstLineMs } = stopwatch;
      if (wait.stage === "done" || (firstTextMs === wait.felt.firstTextMs && !firstLineMs)) return;
      wait.felt = { firstTextMs, firstLineMs };
      if (wait === latest?.wait) changed(wait);
    });
  });

  widget.addEventListener("earlyfill-turn", ({ detail: { id, stats, reason, reply } }) => {
    if (latest?.wait.id !== id || latest.wait.stage !== "replying") return;
    const { wait, stopwatch, stop } = latest;
    Object.assign(wait, { stats, stage: "comparing" });
    stopwatch.whenRead(() => {
      const isWhole = reason !== "cancelled" && stopwatch.firstTextMs !== undefined;
      wait.felt.firstLineMs ??= isWhole ? stopwatch.elapsedMs : undefined;
      if (!isEarly(wait)) return settle(wait, {});
      if (stopwatch.firstTextMs === undefined) return settle(wait, { problem: "It got no reply." });
      if (obstacleTo(wait)) return settle(wait, { problem: obstacleTo(wait) });
      if (wait.stage === "comparing") changed(wait);
      measureBaseline(wait, reply, stop.signal).then(
        (baseline) => settle(wait, { baseline }),
        (error: Error) => settle(wait, { problem: error.message }),
      );
    });
  });
}
