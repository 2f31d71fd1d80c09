/** Attached files travel in the message's text, before the question, so they stay prefilled. */

export interface Attachment {
  readonly name: string;
  readonly text: string;
}

export interface Content {
  readonly files: readonly Attachment[];
  readonly text: string;
}

const FILE = /^File: (.+)\n(`{3,})\n([\s\S]*?)\n\2\n\n/;

export function asText({ files, text }: Content): string {
  return files.map(asBlock).join("") + text;
}

/** The inverse of `asText`. */
export function splitFiles(text: string): Content {
  const [block, name, , inside] = FILE.exec(text) ?? [];
  const file = { name: name ?? "", text: inside ?? "" };
  if (block !== asBlock(file)) return { files: [], text };
  const rest = splitFiles(text.slice(block.length));
  return { files: [file, ...rest.files], text: rest.text };
}

function asBlock({ name, text }: Attachment): string {
  const longest = (text.match(/`{3,}/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `File: ${name}\n${fence}\n${text}\n${fence}\n\n`;
}
