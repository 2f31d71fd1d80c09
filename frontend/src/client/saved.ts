/** What a chat keeps in the tab's sessionStorage, to go on after a reload. */

import { type Box, EMPTY, type Unsent, withOlder } from "./box.js";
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

type Older = Omit<Saved, "setAside">;

interface Version2 extends Older {
  version: 2;
  /** The whole box was typed while it wasn't shared. */
  isPrivate?: boolean;
}

interface Version3 extends Older {
  version: 3;
}

interface Version4 extends Saved {
  version: 4;
  /** The time of the site's last sign-out that this is newer than. */
  seenSignOut: number;
}

export function load(key: string): Version4 | undefined {
  try {
    const stored = read("sessionStorage", key) as Version1 | Version2 | Version3 | Version4;
    const second = stored.version === 1 ? fromVersion1(stored) : stored;
    const third = second.version === 2 ? fromVersion2(second) : second;
    const saved = third.version === 3 ? fromVersion3(third) : third;
    const { version, box, setAside, phase } = saved;
    const unsent = [...box, ...setAside];
    const texts = [...unsent, ...unsent.flatMap(({ files }) => files), phase.message ?? box[0]];
    return version === 4 && texts.every(({ text }) => typeof text === "string") ? saved : undefined;
  } catch {
    return undefined;
  }
}

export function save(key: string, state: State, seenSignOut: number): void {
  const { held } = state;
  const { user, claim, session, conversation, box, setAside, phase } = held
    ? withHeld(state, held)
    : state;
  const stored: Version4 = {
    version: 4,
    user,
    claim,
    session,
    conversation,
    box,
    setAside,
    phase,
    seenSignOut,
  };
  write("sessionStorage", key, stored);
}

/** Text from a visitor who hasn't been named yet is never saved as a named user's. */
function withHeld(state: State, held: Saved): Saved {
  if (held.user !== undefined || held.claim) return held;
  const { message, is } = state.phase;
  const unsent = message && is === "queued" ? [{ files: [], text: message.text }] : [];
  return { ...held, box: [...held.box, ...unsent].reduceRight(withOlder, state.box) };
}

function fromVersion3(stored: Version3): Version4 {
  return { ...stored, version: 4, setAside: [], seenSignOut: 0 };
}

function fromVersion2({ isPrivate, box: [shown, ...others], ...rest }: Version2): Version3 {
  const marked = (each: Unsent) => ({ ...each, isPrivate });
  return { ...rest, version: 3, box: [marked(shown), ...others.map(marked)] };
}

function fromVersion1({ session, box: text, editing, open }: Version1): Version2 {
  const box: Box = editing
    ? [
        { files: [], text, replaces: editing.id },
        { files: [], text: editing.setAside },
      ]
    : [{ ...EMPTY[0], text }];
  const phase: Saved["phase"] = open ? { is: "sent", message: open } : { is: "idle" };
  return { version: 2, session, conversation: "open", box, phase };
}
