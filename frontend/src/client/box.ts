/** The unsent text: the next message, and any edits of earlier ones that have set it aside. */

import { asText, type Content, splitFiles } from "./attachments.js";
import type { Submission } from "./protocol.js";
import type { Turn } from "./turn.js";

export interface Unsent extends Content {
  /** The turn that this is an edit of. */
  readonly replaces?: string;
}

/** The first is on show. Only the last is no edit. */
export type Box = readonly [Unsent, ...Unsent[]];

const NOTHING: Unsent = { files: [], text: "" };
export const EMPTY: Box = [NOTHING];

export function withShown([shown, ...setAside]: Box, change: Partial<Content>): Box {
  return [{ ...shown, ...change }, ...setAside];
}

/** What was on show has been sent or cancelled. */
export function withoutShown([, next, ...others]: Box): Box {
  return next ? [next, ...others] : EMPTY;
}

/** An edit that was set aside comes back. Others stay, unless they have changed nothing. */
export function editing(box: Box, turn: Turn, history: readonly Turn[]): Box {
  const begun = box.find(({ replaces }) => replaces === turn.id);
  const isIdle = (each: Unsent) =>
    history.some(({ id, text }) => id === each.replaces && text === asText(each));
  const others = box.filter((each) => each !== begun && !isIdle(each));
  return [begun ?? { ...splitFiles(turn.text), replaces: turn.id }, ...others];
}

/** Older text goes before what has been typed since. */
export function withOlder(box: Box, older: Unsent): Box {
  if (!box.some(({ replaces }) => replaces === older.replaces)) return [older, ...box];
  const join = (each: Unsent) => (each.replaces === older.replaces ? joined(older, each) : each);
  return [join(box[0]), ...box.slice(1).map(join)];
}

export function withFailed(box: Box, { text, replaces }: Submission): Box {
  return withOlder(box, { ...splitFiles(text), replaces });
}

/** Undoes `withFailed`, as far as the message is still there. */
export function withoutFailed(box: Box, { text, replaces }: Submission): Box {
  const failed = splitFiles(text);
  const home = box.find((each) => each.replaces === replaces) ?? box.at(-1);
  const [first = NOTHING, ...others] = box.flatMap((each) => {
    if (each !== home || !each.text.startsWith(failed.text)) return each;
    const files = each.files.filter(
      (file) => !failed.files.some(({ name, text }) => name === file.name && text === file.text),
    );
    const rest = { ...each, files, text: each.text.slice(failed.text.length).trimStart() };
    return rest.replaces && !asText(rest) ? [] : rest;
  });
  return [first, ...others];
}

/** An edit whose turn has gone becomes part of the next message. */
export function withoutStaleEdits(box: Box, history: readonly Turn[]): Box {
  const isStale = ({ replaces }: Unsent) => replaces && !history.some(({ id }) => id === replaces);
  const [first = NOTHING, ...others] = box.filter((each) => !isStale(each));
  return box
    .filter(isStale)
    .reduce<Box>((kept, { files, text }) => withOlder(kept, { files, text }), [first, ...others]);
}

function joined(older: Unsent, newer: Unsent): Unsent {
  const text = [older.text, newer.text].filter((each) => each.trim()).join("\n\n");
  return { ...newer, files: [...older.files, ...newer.files], text };
}
