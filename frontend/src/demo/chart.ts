/** A chart of how much of the reply has arrived, against the time since the submit. */

import { svg } from "../widget/dom.js";
import type { Run } from "./race.js";

const HEIGHT = 230;
const MARGIN = { top: 26, right: 24, bottom: 42, left: 40 };

export function drawChart(runs: Run[], width: number, untilMs: number): Element {
  const arrivals = runs.flatMap((run) => run.arrivals);
  const times = ticks(Math.max(1, ...arrivals.map(({ ms }) => ms)), Math.max(2, width / 120));
  const lengths = ticks(Math.max(4, ...arrivals.map(({ length }) => length)), 4);
  const x = scale(times, MARGIN.left, width - MARGIN.right);
  const y = scale(lengths, HEIGHT - MARGIN.bottom, MARGIN.top);
  const label = (x: number, y: number, anchor: string, text: string | number) =>
    svg("text", { x, y, "text-anchor": anchor }, String(text));

  const lines = runs.map(({ mode, arrivals }) => {
    const steps = arrivals
      .filter(({ ms }) => ms <= untilMs)
      .map(({ ms, length }) => `H${x(ms)}V${y(length)}`);
    return svg("path", { class: mode, d: `M${x(0)} ${y(0)}${steps.join("")}` });
  });
  const description =
    "Characters of the reply over time, for each mode. The lanes give the figures.";
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": description },
    ...lengths.flatMap((length) => [
      svg("path", { class: "grid", d: `M${x(0)} ${y(length)}H${width - MARGIN.right}` }),
      label(x(0) - 8, y(length) + 4, "end", length),
    ]),
    ...times.map((ms) => label(x(ms), y(0) + 18, "middle", ms)),
    label(0, 12, "start", "characters on screen"),
    label(width - MARGIN.right, HEIGHT - 4, "end", "milliseconds after Enter"),
    ...lines,
  );
}

/** Round numbers from 0 to at least `most`, in at most `steps` steps. */
function ticks(most: number, steps: number): number[] {
  const magnitude = 10 ** Math.max(0, Math.floor(Math.log10(most / steps)));
  const step = magnitude * ([1, 2, 5].find((each) => each * magnitude * steps >= most) ?? 10);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, index) => index * step);
}

function scale(ticks: number[], from: number, to: number): (value: number) => number {
  return (value) => from + ((to - from) * value) / (ticks.at(-1) ?? 1);
}
