/** TeX as MathML. This is a file of its own, which is fetched when a reply first has a formula. */

import temml from "temml";

const MATHML = "http://www.w3.org/1998/Math/MathML";
const LIMITS = { maxExpand: 200, maxSize: [10, 100] as [number, number] };

/** Undefined if it can't be typeset whole. */
export function typeset(tex: string, displayMode: boolean): Element | undefined {
  const holder = document.createElement("span");
  try {
    // To a model, % is a percent sign. To TeX, it would hide the rest of the line.
    const source = tex.replace(/(?<!\\)%/g, "\\%");
    temml.render(source, holder, { displayMode, throwOnError: true, wrap: "none", ...LIMITS });
  } catch {
    return undefined;
  }
  const isPlain = (each: Element) => each.namespaceURI === MATHML && !each.hasAttribute("href");
  return [...holder.querySelectorAll("*")].every(isPlain) ? holder.children[0] : undefined;
}
