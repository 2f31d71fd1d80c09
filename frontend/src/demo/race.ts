/** Replays one recording in one mode, and measures the reply as it arrives. */

import { Chat } from "../client/chat.js";
import type { Mode } from "../client/protocol.js";
import type { Turn } from "../client/turn.js";
import type { Recording } from "./recording.js";

// Greedy, so that the replies can be compared.
const OPTIONS = { temperature: 0, max_tokens: 48 };

export interface Run {
  mode: Mode;
  turn: Turn;
  /** The reply's length at each moment that it grew, in milliseconds from the submit. */
  arrivals: { ms: number; length: number }[];
}

/** Each run is a new conversation, so it finds only the system prompt cached. */
export async function run(
  recording: Recording,
  mode: Mode,
  showBox: (box: string) => void,
): Promise<Run> {
  const chat = new Chat({ url: "ws", mode, options: OPTIONS });
  // A run that had to reconnect would measure the reconnection.
  const dropped = new Promise<never>((_, reject) => {
    chat.on("change", ({ state }) => {
      if (state === "reconnecting") reject(new Error("The connection to the server was lost."));
    });
    chat.on("error", reject);
  });
  const unlessDropped = <Result>(work: Promise<Result>) => Promise.race([work, dropped]);
  const ready = () => unlessDropped(new Promise((resolve) => chat.on("ready", resolve)));
  const pause = (ms: number) => unlessDropped(new Promise((resolve) => setTimeout(resolve, ms)));

  try {
    await ready();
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
    const turn = await unlessDropped(chat.submit());
    chat.delete();
    await ready();
    return { mode, turn, arrivals };
  } finally {
    chat.close();
  }
}
