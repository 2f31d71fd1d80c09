/** Tells visitors that their typing is shared, beside the box, and lets them turn that off. */

import { html } from "../widget/dom.js";

const LABEL = "Share what I type before I send it, for faster replies";
const STYLES = `
:host { all: initial; }
label { display: flex; align-items: center; gap: 6px; width: max-content; max-width: 90vw;
  padding: 4px 8px; border-radius: 10px; font: 11px/1.2 system-ui, sans-serif; color: #fff;
  background: #3d3d3d; cursor: pointer; }
.floating { position: fixed; z-index: 2147483647; }
input { margin: 0; }
[hidden] { display: none; }`;
const CONTROLS = "a, button, input, select, textarea, img, svg, [contenteditable], [role=button]";
const GAP_PX = 4;
const STEP_PX = 10;
const FARTHEST_STEPS = 12;
const LOOK_MS = 1000; // between two searches for a place, unless the box has moved

/** By a dialog, say. A box that can be typed in always has its notice. */
function isCovered(box: HTMLElement, { x, y, width, height }: DOMRect): boolean {
  const top = document.elementFromPoint(x + width / 2, y + height / 2);
  return !(box.matches(":focus-within") || box.contains(top) || top?.contains(box));
}

/** The places of the page's controls and words. Only their elements' own text counts. */
function takenBy(element: Element): DOMRect[] {
  if (element.matches(CONTROLS)) return [element.getBoundingClientRect()];
  return [...element.childNodes].flatMap((node) => {
    if (!(node instanceof Text && node.data.trim())) return [];
    const range = new Range();
    range.selectNode(node);
    return [...range.getClientRects()];
  });
}

export class Notice {
  readonly element = document.createElement("earlyfill-notice");
  readonly #switch = html("input", { type: "checkbox" });
  readonly #bar: HTMLElement;
  readonly #place?: string;
  #sharing?: boolean;
  #looked = "";

  /** `place` selects an element to stand in. Without it, the notice floats near the box. */
  constructor(choose: (sharing: boolean) => void, label = LABEL, place?: string) {
    this.#place = place;
    this.#bar = html("label", {}, this.#switch, label);
    this.#switch.onchange = () => choose(this.#switch.checked);
    const root = this.element.attachShadow({ mode: "open" });
    const sheet = new CSSStyleSheet(); // unlike a <style>, this passes a strict CSP
    sheet.replaceSync(STYLES);
    root.adoptedStyleSheets = [sheet];
    root.append(this.#bar);
  }

  show(box: HTMLElement | undefined, sharing: boolean): void {
    const bar = this.#bar;
    const around = box?.getBoundingClientRect();
    if (sharing !== this.#sharing) this.#switch.checked = this.#sharing = sharing;
    bar.hidden = !box || !around?.width || isCovered(box, around);
    if (bar.hidden || !around) return;
    const chosen = this.#place ? document.querySelector(this.#place) : null;
    // Outside the body, a flex or grid layout of the page gets no extra item.
    const parent = chosen ?? box?.closest("dialog") ?? document.documentElement;
    if (this.element.parentNode !== parent) parent.append(this.element);
    bar.classList.toggle("floating", !chosen);
    const look = JSON.stringify([around, Math.floor(performance.now() / LOOK_MS)]);
    if (!chosen && look !== this.#looked) this.#float(around);
    this.#looked = look;
  }

  /** It takes the nearest place above or below the box where it covers nothing. */
  #float(around: DOMRect): void {
    const { offsetWidth: width, offsetHeight: height, style } = this.#bar;
    const places = Array.from({ length: FARTHEST_STEPS }, (_, steps) => GAP_PX + steps * STEP_PX)
      .flatMap((gap) => [around.top - height - gap, around.bottom + gap])
      .filter((y) => y >= 0 && y + height <= innerHeight)
      .flatMap((y) =>
        [around.right - width, around.left].map(
          (x) => new DOMRect(Math.max(0, Math.min(x, innerWidth - width)), y, width, height),
        ),
      );
    const { x = 0, y = 0 } = places.find((each) => this.#isFree(each)) ?? places[0] ?? {};
    style.left = `${x}px`;
    style.top = `${y}px`;
  }

  #isFree({ left, right, top, bottom }: DOMRect): boolean {
    const overlaps = (taken: DOMRect) =>
      taken.left < right && taken.right > left && taken.top < bottom && taken.bottom > top;
    for (let x = left; x < right + STEP_PX; x += STEP_PX) {
      for (const y of [top + 1, (top + bottom) / 2, bottom - 1]) {
        const [under] = document.elementsFromPoint(x, y).filter((each) => each !== this.element);
        if (under && takenBy(under.closest(CONTROLS) ?? under).some(overlaps)) return false;
      }
    }
    return true;
  }
}
