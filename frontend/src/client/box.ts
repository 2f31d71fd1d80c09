/** The unsent text: the next message, and any edit of an earlier one that is shown in its place. */

import { asText, type Content, splitFiles } from "./attachments.js";
import type { Submission } from "./protocol.js";

export interface Unsent extends Content {
  /** The turn that this is an edit of. */
  readonly replaces?: string;
  /** That turn's own text, which may be gone when it is needed. */
  readonly original?: string;
  /** It was typed while it wasn't shared, and so stays here until it is sent or changed. */
  readonly isPrivate?: boolean;
}

/** The first is on show. Only the last is no edit. */
export type Box = readonly [Unsent, ...Unsent[]];

const NOTHING: Unsent = { files: [], text: "" };
export const EMPTY: Box = [NOTHING];

export function withShown([shown, ...setAside]: Box, change: Partial<Unsent>): Box {
  return [{ ...shown, ...change }, ...setAside];
}

/** What was on show has been sent or cancelled. */
export function withoutShown([, next, ...others]: Box): Box {
  return next ? [next, ...others] : EMPTY;
}

/** Older text goes before what has been typed since. */
export function withOlder(box: Box, older: Unsent): Box {
  if (!box.some(({ replaces }) => replaces === older.replaces)) return [older, ...box];
  const join = (each: Unsent) => (each.replaces === older.replaces ? joined(older, each) : each);
  return [join(box[0]), ...box.slice(1).map(join)];
}

/** It may have been typed in private, and never have left. */
export function withFailed(box: Box, { text, replaces }: Submission): Box {
  return withOlder(box, { ...splitFiles(text), replaces, isPrivate: true });
}

/** The failed message as it now stands in the box, if the user has changed it there. */
export function corrected(box: Box, { text, replaces }: Submission): Unsent | undefined {
  const home = box.find((each) => each.replaces === replaces) ?? box.at(-1) ?? NOTHING;
  const failed = splitFiles(text);
  const hasText = !failed.text.trim() || `${home.text}\n\n`.startsWith(`${failed.text}\n\n`);
  const hasFiles = failed.files.every((file) => home.files.some((each) => each.text === file.text));
  return (hasText && hasFiles) || !asText(home).trim() ? undefined : home;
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

export function withoutEdits(box: Box): Box {
  return [box.find(({ replaces }) => !replaces) ?? NOTHING];
}

function joined(older: Unsent, newer: Unsent): Unsent {
  const text = [older.text, newer.text].filter((each) => each.trim()).join("\n\n");
  const isPrivate = older.isPrivate || newer.isPrivate;
  return { ...newer, files: [...older.files, ...newer.files], text, isPrivate };
}
