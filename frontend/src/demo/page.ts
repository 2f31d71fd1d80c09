/** The demo page's elements, and how it writes numbers. */

export function element<Found extends HTMLElement = HTMLElement>(id: string): Found {
  const found = document.getElementById(id);
  if (!found) throw new Error(`The page has no #${id}.`);
  return found as Found;
}

const UNMEASURED = "–";

export function milliseconds(ms: number | null | undefined): string {
  if (ms === null || ms === undefined) return UNMEASURED;
  return `${ms.toLocaleString("en", { maximumFractionDigits: ms < 10 ? 1 : 0 })} ms`;
}

export function count(number: number | null | undefined): string {
  return number?.toLocaleString("en") ?? UNMEASURED;
}
