/** A conversation of the demo's own, for one measurement. Only its history is cached. */

import { Chat, type ChatOptions } from "../client/chat.js";

export interface Trial {
  chat: Chat;
  /** These reject if the trial is stopped, or if it has to reconnect and would measure that. */
  waitFor<Result>(work: Promise<Result>): Promise<Result>;
  pause(ms: number): Promise<unknown>;
}

const DELETE_MS = 2000;

export async function inTrial<Result>(
  options: Omit<ChatOptions, "url">,
  history: string[],
  signal: AbortSignal,
  measure: (trial: Trial) => Promise<Result>,
): Promise<Result> {
  signal.throwIfAborted();
  const chat = new Chat({ url: "ws", trial: { history }, ...options });
  const stopped = new Promise<never>((_, reject) => {
    chat.on("change", ({ state }) => {
      if (state === "reconnecting") reject(new Error("The connection to the server was lost."));
    });
    chat.on("error", reject);
    signal.addEventListener("abort", () => reject(signal.reason));
  });
  const waitFor = <Result>(work: Promise<Result>) => Promise.race([work, stopped]);
  const pause = (ms: number) => waitFor(new Promise((resolve) => setTimeout(resolve, ms)));
  try {
    await waitFor(new Promise((resolve) => chat.on("ready", resolve)));
    return await measure({ chat, waitFor, pause });
  } finally {
    // Deleting also ends a reply that is still running.
    if (chat.state === "ready") {
      const patience = new Promise((resolve) => setTimeout(resolve, DELETE_MS));
      await Promise.race([chat.delete().catch(() => {}), patience]);
    }
    chat.close();
  }
}
