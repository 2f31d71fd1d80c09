/** Replays one recording in one mode, and measures the reply as it arrives. */

import type { Mode } from "../client/protocol.js";
import type { Turn } from "../client/turn.js";
import type { Recording } from "./recording.js";
import { inTrial } from "./trial.js";

// Greedy, so that the replies can be compared.
const OPTIONS = { temperature: 0, max_tokens: 48 };

export interface Run {
  mode: Mode;
  turn: Turn;
  /** The reply's length at each moment that it grew, in milliseconds from the submit. */
  arrivals: { ms: number; length: number }[];
}

export function run(
  recording: Recording,
  mode: Mode,
  showBox: (box: string) => void,
  signal: AbortSignal,
): Promise<Run> {
  return inTrial({ mode, options: OPTIONS }, [], signal, async ({ chat, waitFor, pause }) => {
    for (const { pauseMs, box } of recording.steps) {
      await pause(pauseMs);
      chat.input(box);
      showBox(box);
    }
    await pause(recording.submitPauseMs);

    const arrivals: Run["arrivals"] = [];
    const submitted = performance.now();
    chat.on("change", ({ turns }) => {
      const length = turns.at(-1)?.reply.length ?? 0;
      const ms = performance.now() - submitted;
      if (length > (arrivals.at(-1)?.length ?? 0)) arrivals.push({ ms, length });
    });
    return { mode, turn: await waitFor(chat.submit()), arrivals };
  });
}
