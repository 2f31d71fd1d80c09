/** Finds TeX formulas in Markdown, and shows them: as written, until the typesetter has loaded. */

import type { Token } from "marked";
import { html } from "./dom.js";

export interface Formula {
  type: "formula";
  raw: string;
  tex: string;
  display: boolean;
}

// On lines of its own, a formula may hold what Markdown would take for a list or a heading.
const BLOCK = /^ {0,3}(?:\$\$((?:(?!\$\$)[^`])+)\$\$|\\\[((?:(?!\\\])[^`])+)\\\]) *(?:\n|$)/;
const DISPLAY = /^(?:\$\$([^$`]+)\$\$|\\\[(?![\w ,]*\\\])([^`]+?)\\\])/;
// Prices and shell variables have a space before the second $, or a letter or digit after it.
const INLINE = /^(?:\\\(([^`]+?)\\\)|\$([^\s$`](?:[^$`\n]*[^\s$`\\])?)\$(?![\w${(]))/;
// Or they end in a word and an amount, as in "$USER, or 5$".
const PRICE = /^\$[^$]*[ ,][a-z]{2,} \d[\d.,]*\$/i;
const MOST_CACHED = 500;

/** These are extensions of marked's lexer. */
export const FORMULAS = {
  startBlock: [(source: string) => source.match(/\n {0,3}(?:\$\$|\\\[) *\n/)?.index],
  block: [(source: string) => formula(BLOCK.exec(source), true)],
  startInline: [(source: string) => source.match(/\$|\\[([]/)?.index],
  inline: [inlineFormula],
};

function inlineFormula(source: string, before: Token[]): Formula | undefined {
  const endsAWord = source.startsWith("$") && /\w$/.test(before.at(-1)?.raw.slice(-1) ?? "");
  if (endsAWord || PRICE.test(source)) return undefined;
  return formula(DISPLAY.exec(source), true) ?? formula(INLINE.exec(source), false);
}

function formula(match: RegExpExecArray | null, display: boolean): Formula | undefined {
  if (!match) return undefined;
  return { type: "formula", raw: match[0], tex: match[1] ?? match[2] ?? "", display };
}

let typesetter: typeof import("./math.js") | undefined;
let loading: Promise<void> | undefined;
// A reply is rendered again at each of its pieces.
const typesetBefore = new Map<string, Element | undefined>();

export function showFormula({ raw, tex, display }: Formula): Element {
  if (typesetter && !typesetBefore.has(raw)) {
    if (typesetBefore.size >= MOST_CACHED) typesetBefore.clear();
    typesetBefore.set(raw, typesetter.typeset(tex, display));
  }
  const math = typesetBefore.get(raw)?.cloneNode(true);
  const attributes = {
    class: display ? "formula display" : "formula",
    part: "formula",
    dir: "ltr",
  };
  return html("span", { ...attributes, tabindex: display ? 0 : undefined }, math ?? raw.trim());
}

/** If `shown` has a formula that waits for the typesetter, fetch that and then call `loaded`. */
export function loadTypesetter(shown: Element, loaded: () => void): void {
  if (typesetter || !shown.querySelector(".formula")) return;
  loading ??= import("./math.js").then((module) => {
    typesetter = module;
  });
  loading.then(loaded, () => {}); // without it, formulas stay as they were written
}
