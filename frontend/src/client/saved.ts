/** What a chat keeps in the tab's sessionStorage, to go on after a reload. */

import { type Box, EMPTY, withOlder } from "./box.js";
import type { Saved, State } from "./machine.js";
import type { Submission } from "./protocol.js";
import { read, write } from "./storage.js";

interface Version1 {
  version: 1;
  session?: string;
  box: string;
  editing?: { id: string; setAside: string };
  open?: Submission;
}

interface Version2 extends Saved {
  version: 2;
  /** The box was typed while it wasn't shared. */
  isPrivate?: boolean;
}

export function load(key: string): Omit<Version2, "version"> | undefined {
  try {
    const stored = read("sessionStorage", key) as Version1 | Version2;
    const saved = stored.version === 1 ? migrated(stored) : stored;
    const { version, box, phase } = saved;
    const texts = [...box, ...box.flatMap(({ files }) => files), phase.message ?? box[0]];
    return version === 2 && texts.every(({ text }) => typeof text === "string") ? saved : undefined;
  } catch {
    return undefined;
  }
}

export function save(key: string, state: State, isPrivate: boolean): void {
  const { held } = state;
  const { user, session, conversation, box, phase } = held ? withHeld(state, held) : state;
  const stored: Version2 = { version: 2, user, session, conversation, box, phase, isPrivate };
  write("sessionStorage", key, stored);
}

/** Text from a visitor who hasn't been named yet is never saved as a named user's. */
function withHeld(state: State, held: Saved): Saved {
  if (held.user !== undefined) return held;
  const { message, is } = state.phase;
  const unsent = message && is === "queued" ? [{ files: [], text: message.text }] : [];
  return { ...held, box: [...held.box, ...unsent].reduceRight(withOlder, state.box) };
}

function migrated({ session, box: text, editing, open }: Version1): Version2 {
  const box: Box = editing
    ? [
        { files: [], text, replaces: editing.id },
        { files: [], text: editing.setAside },
      ]
    : [{ ...EMPTY[0], text }];
  const phase: Saved["phase"] = open ? { is: "sent", message: open } : { is: "idle" };
  return { version: 2, session, conversation: "open", box, phase };
}
