/** The race's controls: measure each mode in turn, then play the results together. */

import type { Mode } from "../client/protocol.js";
import { drawChart } from "./chart.js";
import { Lane } from "./lanes.js";
import { element } from "./page.js";
import { type Run, run } from "./race.js";
import { type Recording, record, SAMPLES } from "./recording.js";

const SLOW_MOTION = 5;

export function showRace(
  widget: HTMLElementTagNameMap["earlyfill-chat"],
  modes: readonly Mode[],
): void {
  const buttons = [...element("recordings").querySelectorAll("button")];
  const recordings = { ...SAMPLES };
  let lanes = new Map<Mode, Lane>();
  let runs: Run[] = [];
  let racing = false;
  let frame = 0;
  let shownMs = 0;

  function enableButtons(): void {
    // Not `disabled`, which would take the focus from the button just pressed.
    for (const button of buttons) button.ariaDisabled = String(racing || !recordings[button.value]);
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

  async function race(recording: Recording): Promise<void> {
    cancelAnimationFrame(frame);
    runs = [];
    lanes = new Map(modes.map((mode) => [mode, new Lane(mode)]));
    element("lanes").replaceChildren(...[...lanes.values()].map((lane) => lane.element));
    element("results").hidden = true;
    for (const [mode, lane] of lanes) {
      element("verdict").textContent = `Measuring mode ${mode}…`;
      const result = await run(recording, mode, (box) => lane.showTyping(box));
      runs.push(result);
      lane.showResult(result);
    }
    const same = new Set(runs.map(({ turn }) => turn.reply)).size === 1;
    element("verdict").textContent = same
      ? "Every mode gave the same reply, character for character."
      : "The replies differ, as an engine's rounding can make them.";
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
      if (racing || !recording) return;
      racing = true;
      enableButtons();
      await race(recording).catch((error: Error) => {
        element("verdict").textContent = `The race stopped. ${error.message} Try it again.`;
      });
      racing = false;
      enableButtons();
    });
  }
  element("play").addEventListener("click", () => play(1));
  element("play-slowly").addEventListener("click", () => play(SLOW_MOTION));
  addEventListener("resize", () => element("results").hidden || show(shownMs));
  enableButtons();
}
