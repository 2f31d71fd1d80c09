/**
 * Owns every edit that isn't in the box. Such an edit stays with its conversation until it is sent,
 * cancelled or deleted with it.
 */

import { asText, splitFiles } from "./attachments.js";
import { type Box, type Unsent, withOlder, withoutEdits } from "./box.js";
import type { Turn } from "./turn.js";

export interface SetAside extends Unsent {
  readonly session?: string;
  /** Its user hasn't put it away, so it returns to the box as soon as that has no other edit. */
  readonly returns: boolean;
}

/** The part of a chat's state that the functions here change in place. */
export interface Editor {
  session?: string;
  history?: readonly Turn[];
  box: Box;
  setAside: readonly SetAside[];
}

/** Those of the conversation that is open. */
export function here({ setAside, session, history }: Editor): SetAside[] {
  return setAside.filter((each) => belongs(each, session, history));
}

/** Clear the box for the next message. An edit that has changed nothing is dropped. */
export function putAside(editor: Editor, returns: boolean): void {
  keep(editor, editor.box, returns);
  editor.box = withoutEdits(editor.box);
}

export function begin(editor: Editor, turn: Turn): void {
  putAside(editor, true);
  const begun = here(editor).find(({ replaces }) => replaces === turn.id);
  show(editor, begun ?? { ...splitFiles(turn.text), replaces: turn.id, original: turn.text });
}

/** Leave at most one edit in the box, before the next message. */
export function arrange(editor: Editor): void {
  const [shown, ...others] = editor.box;
  keep(editor, others, true);
  editor.box = shown.replaces ? [shown, ...withoutEdits(editor.box)] : [shown];
  const waiting = !shown.replaces && editor.history?.length && here(editor).find((e) => e.returns);
  if (waiting) show(editor, waiting);
}

/** A retry gives a message a new id, and its edits go with it. */
export function retarget(editor: Editor, old: string | undefined, id: string): void {
  const moved = <Edit extends Unsent>(each: Edit) =>
    old && each.replaces === old ? { ...each, replaces: id } : each;
  const [shown, ...others] = editor.box;
  editor.box = [moved(shown), ...others.map(moved)];
  editor.setAside = editor.setAside.map(moved);
}

/**
 * The conversation now has these turns. An edit whose turn has gone becomes part of the next
 * message. That may be in another conversation, so it isn't shared until it is sent or changed.
 */
export function changeHistory(editor: Editor, history: readonly Turn[]): void {
  const isStale = ({ replaces }: Unsent) => replaces && !history.some(({ id }) => id === replaces);
  if (editor.box.some(isStale)) putAside(editor, true);
  const stale = here(editor).filter(isStale);
  editor.setAside = editor.setAside.filter((each) => !stale.includes(each));
  editor.history = history;
  for (const { files, text, original = "" } of stale) {
    // The files that came with the message go with it, if its whole conversation has gone.
    const sent = history.length ? [] : splitFiles(original).files;
    const added = files.filter((file) => !sent.some((each) => each.text === file.text));
    editor.box = withOlder(editor.box, { files: added, text, isPrivate: true });
  }
}

/** A conversation with these turns has been deleted. */
export function erase(editor: Editor, session?: string, turns?: readonly Turn[]): void {
  editor.setAside = editor.setAside.filter((each) => !belongs(each, session, turns));
  if (session === editor.session) editor.box = withoutEdits(editor.box);
}

/** A conversation from the server's list has a second session, which starts with `@`. */
function belongs(edit: SetAside, session?: string, turns: readonly Turn[] = []): boolean {
  const mayBeAlias = edit.session?.startsWith("@") !== session?.startsWith("@");
  return edit.session === session || (mayBeAlias && turns.some(({ id }) => id === edit.replaces));
}

function keep(editor: Editor, unsent: readonly Unsent[], returns: boolean): void {
  const { session } = editor;
  const isIdle = (each: Unsent) => ["", each.original].includes(asText(each));
  const edits = unsent.filter((each) => each.replaces && !isIdle(each));
  editor.setAside = [...edits.map((each) => ({ ...each, session, returns })), ...editor.setAside];
}

function show(editor: Editor, edit: Unsent): void {
  const { files, text, replaces, original, isPrivate } = edit;
  editor.setAside = editor.setAside.filter((each) => each !== edit);
  editor.box = [{ files, text, replaces, original, isPrivate }, ...editor.box];
}
