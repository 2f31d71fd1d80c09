/** Shows the latest message's wait beside its wait without earlyfill, and lists the last few. */

import { html } from "../widget/dom.js";
import { count, element, milliseconds, OBSTACLE, UNMEASURED } from "./page.js";
import { type Figures, isEarly, type Wait } from "./waits.js";

const WAITS_LISTED = 4;
const CLEAR_FACTOR = 1.2; // a smaller difference is within the noise of one message
const MEASURES = { "first-text": "firstTextMs", "first-line": "firstLineMs" } as const;

const listed: Wait[] = [];

export function showWait(wait: Wait): void {
  if (listed[0] !== wait) listed.unshift(wait);
  listed.splice(WAITS_LISTED);
  const [without, early] = sides(wait);
  const longest = Math.max(1, ...[without, early].flatMap((each) => figuresOf(each)));
  const isDue = wait.stage !== "done" && !wait.isRepeat;
  for (const [side, figures, isComing] of [
    ["without", without, isDue],
    ["with", early, isDue && isEarly(wait)],
  ] as const) {
    for (const [name, field] of Object.entries(MEASURES)) {
      const ms = figures?.[field];
      const bar = html("i");
      bar.style.width = ms ? `max(2px, ${(100 * ms) / longest}%)` : "0";
      const figure = ms ? milliseconds(ms) : isComing ? "…" : UNMEASURED;
      element(`${side}-${name}`).replaceChildren(figure, html("div", { class: "bar" }, bar));
    }
  }
  const verdict = verdictOn(wait);
  if (element("saving").textContent !== verdict) element("saving").textContent = verdict;
  element("cause").textContent = cause(wait);
  element("no-waits").hidden = true;
  element("waits").replaceChildren(...listed.map(row));
}

function sides(wait: Wait): [without?: Figures, early?: Figures] {
  if (wait.isRepeat) return [];
  return isEarly(wait) ? [wait.baseline, wait.felt] : [wait.felt];
}

function figuresOf(figures?: Figures): number[] {
  return Object.values(MEASURES).map((field) => figures?.[field] ?? 0);
}

/** Without any, a difference between the two waits is chance. */
function hadEarlyWork({ typing, stats }: Wait): boolean {
  if (typing !== "sent") return false;
  const isUnknown = !stats || stats.speculative_tokens === null;
  return isUnknown || stats.adoption !== "none" || stats.speculative_tokens !== stats.wasted_tokens;
}

function verdictOn(wait: Wait): string {
  const { felt, baseline, stage, problem } = wait;
  if (wait.isRepeat) return "A retry or an edit isn't timed.";
  if (!isEarly(wait)) return "This message was sent without earlyfill.";
  if (stage === "replying") return "The comparison follows when this reply ends.";
  if (stage === "comparing") return "Sending it again, without earlyfill…";
  if (!baseline) return `There is nothing to compare. ${problem ?? ""}`;
  if (!hadEarlyWork(wait)) return "Nothing was ready early, so there is no saving to show.";
  const [before, after] = [baseline.firstTextMs, felt.firstTextMs];
  if (!before || !after) return "One of the replies had no text, so there is nothing to compare.";
  if (Math.max(before, after) / Math.min(before, after) < CLEAR_FACTOR)
    return "The first text took about as long both ways.";
  const change = `${milliseconds(Math.abs(before - after))} ${after < before ? "sooner" : "later"}`;
  return `The first text came ${change}. One measurement can be noise.`;
}

function cause(wait: Wait): string {
  const { stats, mode, roundTripMs } = wait;
  if (wait.isRepeat) return "The server still had its text cached. Send a new message to compare.";
  if (mode === "off") return OBSTACLE || "Choose draft, and send another to compare.";
  if (mode === "private") return "Turn on the chat's switch, and send another to compare.";
  if (wait.typing === "held")
    return "Typing during a reply is held back for its comparison. Wait for that, and type another.";
  if (wait.typing === "none") return "None of the text reached the server before you sent it.";
  if (!stats) return "";
  const work = {
    whole: "The reply was begun while you typed.",
    part: "A draft for slightly other text supplied some of the reply.",
    none: mode === "draft" ? "No draft was ready." : "Your text was read while you typed.",
  }[stats.adoption ?? "none"];
  const { wasted_tokens: wasted } = stats;
  const cost =
    wasted === null
      ? ""
      : ` ${count(wasted)} token${wasted === 1 ? "" : "s"} of early work went unused.`;
  return work + cost + (roundTripMs ? ` Both have a ${roundTripMs} ms round trip.` : "");
}

function row(wait: Wait): HTMLElement {
  const { text, mode, felt, baseline, isRepeat } = wait;
  const without = baseline ? `, against ${milliseconds(baseline.firstTextMs)} without` : "";
  return html(
    "li",
    {},
    html("span", { class: "tag" }, mode === "private" ? "typing not sent" : mode),
    html("q", {}, text.slice(0, 200)),
    html("span", {}, isRepeat ? "not timed" : milliseconds(felt.firstTextMs) + without),
  );
}
