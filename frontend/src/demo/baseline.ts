/** Measures the wait for a message without earlyfill. */

import { LINE_CHARS } from "../client/stopwatch.js";
import type { Timings } from "../client/turn.js";
import { inTrial } from "./trial.js";

const REST_MS = 300; // so that the engine is as idle as a visitor finds it

/** Call it only while the engine has nothing else of ours to do. */
export function measureBaseline(text: string, signal: AbortSignal): Promise<Timings | undefined> {
  const hasOwnCache = document.documentElement.dataset.backend === "local";
  return inTrial({ mode: "off" }, signal, async ({ chat, waitFor, pause }) => {
    await pause(REST_MS);
    const stop = chat.on("change", ({ turns }) => {
      if ([...(turns[0]?.reply ?? "")].length < LINE_CHARS) return;
      stop();
      chat.cancel();
    });
    return (await waitFor(chat.submit(hasOwnCache ? text : uncached(text)))).timings;
  });
}

/** A remote engine's conversations share a cache, which has this text by now. So it starts otherwise. */
function uncached(text: string): string {
  const [first = "", ...rest] = text.trimStart();
  const other = [first.toLowerCase(), first.toUpperCase()].find((each) => each !== first);
  return (other ?? `.${first}`) + rest.join("");
}
