/** Tells visitors that their typing is shared, beside the box, and lets them turn that off. */

import { html } from "../widget/dom.js";

const LABEL = "Share what I type before I send it, for faster replies";
// Only the switch takes clicks, so that the text can't cover a control of the page.
const STYLES = `
:host { all: initial; }
div { display: flex; align-items: center; width: max-content; max-width: 90vw;
  font: 11px/1.2 system-ui, sans-serif; color: #fff; background: #3d3d3d;
  border-radius: 10px; padding-inline-end: 8px; }
.floating { position: fixed; z-index: 2147483647; pointer-events: none; }
label { display: flex; padding: 4px 6px; pointer-events: auto; cursor: pointer; }
input { margin: 0; }
[hidden] { display: none; }`;

/** By a dialog, say. A box that can be typed in always has its notice. */
function isCovered(box: HTMLElement, { x, y, width, height }: DOMRect): boolean {
  const top = document.elementFromPoint(x + width / 2, y + height / 2);
  return !(box.matches(":focus-within") || box.contains(top) || top?.contains(box));
}

export class Notice {
  readonly element = document.createElement("earlyfill-notice");
  readonly #switch = html("input", { type: "checkbox", "aria-labelledby": "text" });
  readonly #bar: HTMLElement;
  readonly #place?: string;
  #sharing?: boolean;

  /** `place` selects an element to stand in. Without it, the notice floats above the box. */
  constructor(choose: (sharing: boolean) => void, label = LABEL, place?: string) {
    this.#place = place;
    this.#bar = html(
      "div",
      {},
      html("label", {}, this.#switch),
      html("span", { id: "text" }, label),
    );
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
    const above = around.top - bar.offsetHeight - 4;
    bar.style.top = `${above < 0 ? around.bottom + 4 : above}px`;
    bar.style.left = `${Math.max(0, around.right - bar.offsetWidth)}px`;
  }
}
