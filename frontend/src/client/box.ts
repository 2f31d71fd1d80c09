/** The unsent text, and the earlier turn that it may be an edit of. */

import type { Submission } from "./protocol.js";
import type { Saved } from "./saved.js";
import type { Turn } from "./turn.js";

export class Box {
  text: string;
  editing: Saved["editing"];

  constructor(saved?: Saved) {
    this.text = saved?.box ?? "";
    this.editing = saved?.editing;
  }

  /** Hold an earlier message, and set the text aside. Without a turn, bring that text back. */
  edit(turn?: Turn): void {
    const setAside = this.editing?.setAside ?? this.text;
    this.editing = turn && { id: turn.id, setAside };
    this.text = turn?.text ?? setAside;
  }

  /** The text has been submitted. */
  empty(): void {
    this.text = this.editing?.setAside ?? "";
    this.editing = undefined;
  }

  /** A message has failed, so it returns, before anything typed since. A mere retry doesn't. */
  takeBack({ text, replaces }: Submission, replaced?: Turn): void {
    if (replaces === undefined || this.editing) {
      this.text = joined(text, this.text);
    } else if (text !== replaced?.text) {
      this.editing = { id: replaces, setAside: this.text };
      this.text = text;
    }
  }

  /** When the turn being edited has gone, the edit becomes an ordinary message. */
  dropStaleEdit(history: readonly Turn[]): void {
    if (this.editing && !history.some(({ id }) => id === this.editing?.id)) {
      this.text = joined(this.text, this.editing.setAside);
      this.editing = undefined;
    }
  }
}

function joined(...texts: string[]): string {
  return texts.filter((text) => text.trim()).join("\n\n");
}
