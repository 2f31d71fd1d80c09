/**
 * A reply's Markdown as DOM. marked only parses it: every element is made here, so there is no
 * HTML to sanitise. Raw HTML stays text, and an image becomes a link, since loading it could
 * carry the conversation to another host.
 */

import { getDefaults, Lexer, type MarkedToken, type Token, type Tokens } from "marked";
import { html } from "./dom.js";
import type { Labels } from "./labels.js";

type Content = (Node | string)[];

const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
// marked decodes numbered references. The full table of names would double the bundle.
const ENTITIES: Record<string, string> = {
  "&amp;": "&",
  "&lt;": "<",
  "&gt;": ">",
  "&quot;": '"',
  "&apos;": "'",
  "&nbsp;": "\u00a0",
};

export function renderMarkdown(source: string, labels: Labels): HTMLElement {
  function all(tokens: Token[]): Content {
    return tokens.flatMap((token) => one(token as MarkedToken));
  }

  function one(token: MarkedToken): Content {
    switch (token.type) {
      case "paragraph":
        return [html("p", { dir: "auto" }, ...all(token.tokens))];
      case "heading":
        // One level for all, so that a reply can't upset the host page's outline.
        return [html("h2", { dir: "auto", "data-depth": token.depth }, ...all(token.tokens))];
      case "blockquote":
      case "strong":
      case "em":
      case "del":
        return [html(token.type, {}, ...all(token.tokens))];
      case "br":
      case "hr":
        return [html(token.type)];
      case "list": {
        const items = token.items.map((item) => html("li", {}, ...all(item.tokens)));
        const start = token.ordered ? token.start : undefined;
        return [html(token.ordered ? "ol" : "ul", { dir: "auto", start }, ...items)];
      }
      case "checkbox":
        return [token.checked ? "☑ " : "☐ "];
      case "table":
        return [table(token)];
      case "code":
        return [codeBlock(token)];
      case "codespan":
        return [html("code", {}, token.text)];
      case "link":
      case "image":
        return link(token.href, token.tokens.length ? all(token.tokens) : [token.href]);
      case "html":
        return [token.block ? html("p", { class: "raw" }, token.text.trim()) : token.text];
      case "text":
        return token.tokens ? all(token.tokens) : [decoded(token.text)];
      case "escape":
        return [token.text];
      default:
        return [];
    }
  }

  function table({ header, rows }: Tokens.Table): Node {
    const cell = ({ header, text, align, tokens }: Tokens.TableCell) =>
      html(header && text ? "th" : "td", { class: align ?? undefined }, ...all(tokens));
    const row = (cells: Tokens.TableCell[]) => html("tr", {}, ...cells.map(cell));
    const parts = [html("thead", {}, row(header)), html("tbody", {}, ...rows.map(row))];
    return html("div", { class: "table", tabindex: 0 }, html("table", { part: "table" }, ...parts));
  }

  function codeBlock({ lang, text }: Tokens.Code): Node {
    const copy = labels.copyButton(
      "copyCode",
      (button) => button.closest(".code")?.querySelector("code")?.textContent ?? "",
    );
    return html(
      "div",
      { class: "code", part: "code", dir: "ltr" },
      html("div", {}, html("span", {}, lang?.split(/\s/)[0] ?? ""), copy),
      html("pre", { tabindex: 0 }, html("code", {}, text)),
    );
  }

  try {
    return html("div", {}, ...all(Lexer.lex(source, { ...getDefaults(), breaks: true })));
  } catch {
    return html("div", {}, html("p", { class: "raw" }, source)); // nested beyond the stack
  }
}

function link(address: string, label: Content): Content {
  if (!SAFE_LINK.test(address)) return label;
  const href = decoded(address);
  const rel = "noopener noreferrer nofollow";
  return [html("a", { href, title: href, target: "_blank", rel }, ...label)];
}

function decoded(text: string): string {
  return text.replace(/&\w+;/g, (entity) => ENTITIES[entity] ?? entity);
}
