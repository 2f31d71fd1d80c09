/**
 * A reply's Markdown as DOM. marked only parses it: every element is made here, so there is no
 * HTML to sanitise. Raw HTML stays text, and an image becomes a link, since loading it could
 * carry the conversation to another host. Where Markdown would drop or change something that the
 * model probably meant as text, it is shown as written.
 */

import { characterEntitiesHtml4 } from "character-entities-html4";
import type { MarkedToken, Token, Tokens } from "marked";
import { parse, UNSPACED } from "./dialect.js";
import { html } from "./dom.js";
import { type Formula, showFormula } from "./formulas.js";
import type { Labels } from "./labels.js";

type Content = (Node | string)[];

const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
// marked decodes numbered references. HTML5's table of names would add half to the bundle.
const ENTITIES = new Map(Object.entries({ ...characterEntitiesHtml4, apos: "'" }));
const OPERAND = /[\p{sc=Latin}\p{sc=Greek}\d)\]}/\\.^=+]$/u; // what a * follows in a sum or a path
const SHOWN = "\0"; // stands for an element, which a sign may join to the next, as in **Yes**/**No**
const PATH = /:$|\\[\w\\]/;
const RIGHT_TO_LEFT = /[\p{sc=Hebrew}\p{sc=Arabic}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}]/u;

export function renderMarkdown(source: string, labels: Labels): HTMLElement {
  let isInCell = false; // where a line break has no other spelling than HTML's

  function all(tokens: Token[]): Content {
    let word = ""; // the source since the last space
    return tokens.flatMap((token) => {
      const content = one(token as MarkedToken, word);
      const raw = content[0] instanceof Element && token.type !== "codespan" ? SHOWN : token.raw;
      word = (word + raw).slice(-100).split(/\s/).at(-1) ?? "";
      return content;
    });
  }

  function one(token: MarkedToken | Formula, word: string): Content {
    switch (token.type) {
      case "paragraph":
        return [html("p", { dir: "auto" }, ...all(token.tokens))];
      case "heading":
        // One level for all, so that a reply can't upset the host page's outline.
        return [html("h2", { dir: "auto", "data-depth": token.depth }, ...all(token.tokens))];
      case "blockquote":
        return [html("blockquote", { dir: direction(token.raw) }, ...all(token.tokens))];
      case "strong":
      case "em":
      case "del": {
        const mark = token.raw.slice(0, (token.raw.length - token.text.length) / 2);
        const isOperator =
          OPERAND.test(word) && word.at(-2) !== SHOWN && !UNSPACED.test(token.text);
        const isText = mark === "~" || isOperator || /^__\w+__$/.test(token.raw);
        if (isText) return [mark, ...all(token.tokens), mark];
        return [html(token.type, {}, ...all(token.tokens))];
      }
      case "br":
        return [...(token.raw.startsWith("\\") ? "\\" : ""), html("br")];
      case "hr":
        return [html("hr")];
      case "list":
        return [list(token)];
      case "checkbox":
        return [token.checked ? "☑ " : "☐ "];
      case "table":
        return [table(token)];
      case "code":
        return [codeBlock(token)];
      case "codespan":
        return [html("code", {}, token.text)];
      case "formula":
        return [showFormula(token)];
      case "link":
      case "image":
        if (!SAFE_LINK.test(token.href)) return [token.raw]; // such as handlers[0](event)
        return [link(token.href, token.tokens.length ? all(token.tokens) : [token.href])];
      case "html":
        if (isInCell && /^<br ?\/?>$/i.test(token.text)) return [html("br")];
        return [token.block ? asWritten(token.text.trim()) : token.text];
      case "text":
        return token.tokens ? all(token.tokens) : [decoded(token.text)];
      case "escape":
        return [/[*_`~#|$]/.test(token.text) && !PATH.test(word) ? token.text : token.raw];
      default:
        return [];
    }
  }

  function list({ ordered, start, items, raw }: Tokens.List): Node {
    // Each item keeps its own number, which may be a year.
    const item = (each: Tokens.ListItem) =>
      html("li", { value: ordered ? each.raw.match(/\d+/)?.[0] : undefined }, ...all(each.tokens));
    const attributes = { dir: direction(raw), start: ordered ? start : undefined };
    return html(ordered ? "ol" : "ul", attributes, ...items.map(item));
  }

  function table({ header, rows, raw }: Tokens.Table): Node {
    const inCells = [header, ...rows].flat().map(({ text }) => text);
    // Cells beyond the header's are dropped.
    if (letters(inCells.join("")).length < letters(raw).length) return asWritten(raw.trim());
    const cell = ({ header, text, align, tokens }: Tokens.TableCell) =>
      html(header && text ? "th" : "td", { class: align ?? undefined }, ...all(tokens));
    const row = (cells: Tokens.TableCell[]) => html("tr", {}, ...cells.map(cell));
    isInCell = true;
    const parts = [html("thead", {}, row(header)), html("tbody", {}, ...rows.map(row))];
    isInCell = false;
    const attributes = { class: "table", tabindex: 0, dir: direction(raw) };
    return html("div", attributes, html("table", { part: "table" }, ...parts));
  }

  function codeBlock({ lang, text }: Tokens.Code): Node {
    const copy = labels.copyButton(
      "copyCode",
      (button) => button.closest(".code")?.querySelector("code")?.textContent ?? "",
    );
    return html(
      "div",
      { class: "code", part: "code", dir: "ltr" },
      html("div", {}, html("span", {}, lang ?? ""), copy),
      html("pre", { tabindex: 0 }, html("code", {}, text)),
    );
  }

  try {
    return html("div", {}, ...all(parse(source)));
  } catch {
    return html("div", {}, asWritten(source)); // nested beyond the stack
  }
}

function asWritten(text: string): Node {
  return html("p", { class: "raw", dir: "auto" }, text);
}

function link(address: string, label: Content): Node {
  const href = decoded(address);
  const rel = "noopener noreferrer nofollow";
  return html("a", { href, title: href, target: "_blank", rel }, ...label);
}

function decoded(text: string): string {
  return text.replace(/&(\w+);/g, (entity, name) => ENTITIES.get(name) ?? entity);
}

function letters(text: string): string[] {
  return text.match(/[\p{L}\p{N}]/gu) ?? [];
}

/** Not `dir="auto"`, which skips paragraphs that have it, and goes by one letter. */
function direction(text: string): "ltr" | "rtl" | undefined {
  const words = text.match(/\p{L}+/gu) ?? [];
  const rightToLeft = words.filter((word) => RIGHT_TO_LEFT.test(word)).length;
  if (!words.length) return undefined;
  return RIGHT_TO_LEFT.test(words[0] ?? "") || rightToLeft * 2 >= words.length ? "rtl" : "ltr";
}
