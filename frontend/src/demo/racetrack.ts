/** The race's controls: measure each mode in turn, then play the results together. */

import type { Mode } from "../client/protocol.js";
import { drawChart } from "./chart.js";
import { Lane } from "./lanes.js";
import { element, OBSTACLE, type Widget } from "./page.js";
import { type Run, run } from "./race.js";
import { type Recording, record, SAMPLES } from "./recording.js";

const SLOW_MOTION = 5;
const CHAT_FIRST = "The chat needs the model.";

/** `allow` says whether the chat has left the engine to us. Taking that back stops a race. */
export function showRace(widget: Widget, modes: readonly Mode[]): { allow(may: boolean): void } {
  const buttons = [...element("recordings").querySelectorAll<HTMLButtonElement>("[value]")];
  const recordings: Record<string, Recording | undefined> = { ...SAMPLES };
  let lanes = new Map<Mode, Lane>();
  let runs: Run[] = [];
  let racing: AbortController | undefined;
  let isAllowed = !OBSTACLE;
  let frame = 0;
  let shownMs = 0;

  function enableButtons(): void {
    // Not `disabled`, which would take the focus from the button just pressed.
    for (const button of buttons) {
      button.ariaDisabled = String(Boolean(racing || !isAllowed || !recordings[button.value]));
    }
    element("stop-race").ariaDisabled = String(!racing);
  }

  function show(ms: number): void {
    shownMs = ms;
    for (const lane of lanes.values()) lane.showReplyAt(ms);
    element("chart").replaceChildren(drawChart(runs, element("chart").clientWidth, ms));
  }

  function play(slowness: number): void {
    const started = performance.now();
    const end = Math.max(...runs.map(({ turn }) => turn.timings?.doneMs ?? 0));
    function step(): void {
      const ms = (performance.now() - started) / slowness;
      show(ms);
      if (ms < end) frame = requestAnimationFrame(step);
    }
    cancelAnimationFrame(frame);
    step();
  }

  async function race(recording: Recording, signal: AbortSignal): Promise<void> {
    cancelAnimationFrame(frame);
    runs = [];
    lanes = new Map(modes.map((mode) => [mode, new Lane(mode)]));
    element("lanes").replaceChildren(...[...lanes.values()].map((lane) => lane.element));
    element("results").hidden = true;
    for (const [mode, lane] of lanes) {
      element("verdict").textContent = `Measuring mode ${mode}…`;
      const result = await run(recording, mode, (box) => lane.showTyping(box), signal);
      runs.push(result);
      lane.showResult(result);
    }
    element("verdict").textContent = verdict(runs);
    element("results").hidden = false;
    play(1);
  }

  record(widget, (recording) => {
    recordings.own = recording;
    enableButtons();
  });
  for (const button of buttons) {
    button.addEventListener("click", async () => {
      const recording = recordings[button.value];
      if (racing || !isAllowed || !recording) return;
      racing = new AbortController();
      enableButtons();
      await race(recording, racing.signal).catch((error: Error) => {
        element("verdict").textContent = `The race stopped. ${error.message}`;
        for (const lane of lanes.values()) lane.stop();
      });
      racing = undefined;
      enableButtons();
    });
  }
  element("stop-race").addEventListener("click", () => racing?.abort(new Error("")));
  widget.addEventListener("input", () => racing?.abort(new Error(CHAT_FIRST)));
  element("play").addEventListener("click", () => play(1));
  element("play-slowly").addEventListener("click", () => play(SLOW_MOTION));
  addEventListener("resize", () => element("results").hidden || show(shownMs));
  element("verdict").textContent = OBSTACLE ?? "";
  enableButtons();
  return {
    allow(may) {
      isAllowed = may && !OBSTACLE;
      if (!may) racing?.abort(new Error(CHAT_FIRST));
      enableButtons();
    },
  };
}

function verdict(runs: Run[]): string {
  return new Set(runs.map(({ turn }) => turn.reply)).size === 1
    ? "Every mode gave the same reply, character for character."
    : "The replies differ, as an engine's rounding can make them.";
}
