/** Measures the wait for a message without earlyfill: for the same request, and drawn alike. */

import { LINE_CHARS } from "../client/stopwatch.js";
import type { Timings } from "../client/turn.js";
import { html } from "../widget/dom.js";
import { Labels } from "../widget/labels.js";
import { Log } from "../widget/log.js";
import styles from "../widget/styles.css";
import { element, SERVER } from "./page.js";
import { inTrial } from "./trial.js";

const REST_MS = 300; // so that the engine is as idle as a visitor finds it

export interface Sent {
  text: string;
  /** The earlier messages and their replies, in turn. */
  history: string[];
  /** From the key press until the page had sent it. */
  keyDelayMs: number;
}

const pane = element("replay");
const log = new Log(new Labels(), { edit() {}, retry() {} });
const root = pane.attachShadow({ mode: "closed" });
const sheet = new CSSStyleSheet();
sheet.replaceSync(styles);
root.adoptedStyleSheets = [sheet];
root.append(html("section", { class: "panel" }, log.element));

/** Call it only while the engine has nothing else of ours to do. */
export async function measureBaseline(
  { text, history, keyDelayMs }: Sent,
  reply: string,
  signal: AbortSignal,
): Promise<Timings | undefined> {
  const measuring = inTrial({ mode: "off" }, history, signal, async ({ chat, waitFor, pause }) => {
    pane.hidden = false;
    log.warmUp();
    log.render(chat);
    await pause(REST_MS);
    chat.on("change", () => log.render(chat));
    const stop = chat.on("change", ({ turns }) => {
      if ([...(turns[history.length / 2]?.reply ?? "")].length < LINE_CHARS) return;
      stop();
      chat.cancel();
    });
    return (await waitFor(chat.submit(text, performance.now() - keyDelayMs))).timings;
  });
  const timings = await measuring.finally(() => (pane.hidden = true));
  // That may have cut the chat's own reply from the engine's cache, which its next message needs.
  if (SERVER.isRemote) {
    await inTrial({ mode: "off" }, [...history, text, reply], signal, async () => {});
  }
  return timings;
}
