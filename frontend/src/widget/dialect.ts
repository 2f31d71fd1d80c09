/**
 * Reads Markdown as models mean it. The standard's rules assume spaces between words, which Chinese
 * and Japanese lack, and split a table's cell even inside a formula.
 */

import { Lexer, type Token, Tokenizer, type TokenizerExtensionFunction, type Tokens } from "marked";
import { FORMULAS } from "./formulas.js";

export const UNSPACED = /[\p{sc=Han}\p{sc=Hira}\p{sc=Kana}\p{sc=Hang}\p{sc=Thai}]/u;
// An address may have such letters too, but only as a whole part of its path or its query.
const ADDRESS_END = new RegExp(
  `[\u3000-\u303f\uff00-\uffef“”…—]|(?<![/=#_+ー-]|${UNSPACED.source})${UNSPACED.source}`,
  "u",
);
// The standard refuses a mark that has punctuation on its inner side and a letter on its outer.
const EMPHASIS = /^(\*\*?|~~)(?![\s*~])([^*~`\n]*\p{L}[^*~`\n]*)(?<![\s\\])\1(?!\*)/u;
const PUNCTUATED = /^\p{P}|\p{P}$/u;
const KINDS: Record<string, string> = { "*": "em", "**": "strong", "~~": "del" };
const UNSPLIT =
  /`[^`\n]+`|\\\(.+?\\\)|(?<![\w$])\$(?=[^$\s][^$]*\w|\w)[^$`\n]*[^\s$`\\]\$(?![\w$])/g;
const PIPE = "\ufdd0"; // no character, so no text has it

const emphasis: TokenizerExtensionFunction = function (source) {
  const [raw, mark = "", text = ""] = EMPHASIS.exec(source) ?? [];
  if (!raw || !PUNCTUATED.test(text) || (mark === "*" && !UNSPACED.test(text))) return undefined;
  return { type: KINDS[mark] ?? "", raw, text, tokens: this.lexer.inlineTokens(text) };
};

class ModelTokenizer extends Tokenizer {
  /** A definition, such as `[Note]: important`, would vanish. */
  override def(): undefined {}

  override url(source: string): Tokens.Link | undefined {
    const whole = super.url(source);
    const end = whole?.raw.search(ADDRESS_END) ?? -1;
    return end < 0 ? whole : super.url(source.slice(0, end));
  }
}

const extensions = {
  ...FORMULAS,
  inline: [emphasis, ...FORMULAS.inline],
  renderers: {},
  childTokens: {},
};

export function parse(source: string): Token[] {
  const unsplit = source.replace(UNSPLIT, (span) => span.replace(/(?<!\\)\|/g, PIPE));
  const tokens = Lexer.lex(unsplit, {
    gfm: true,
    breaks: true,
    extensions,
    tokenizer: new ModelTokenizer(),
  });
  return unsplit === source ? tokens : JSON.parse(JSON.stringify(tokens).replaceAll(PIPE, "|"));
}
