/** The list of conversations that this browser keeps, where the server has none to give. */

import { splitFiles } from "./attachments.js";
import type { Listed } from "./protocol.js";
import { type Area, keys, read, write } from "./storage.js";

const MOST = 200;
const TITLE_CHARS = 100;

interface Stored {
  version: 1;
  user: string;
  conversations: Listed[];
}

export class BrowserList {
  readonly #key?: string;
  readonly #area: Area;
  #unkeyed?: Stored;

  constructor(storageKey: string | undefined, remember = false) {
    this.#key = storageKey === undefined ? undefined : `${storageKey}:list`;
    this.#area = remember ? "localStorage" : "sessionStorage";
  }

  /** Read afresh each time, since other tabs may write it too. */
  of(user?: string): Listed[] {
    const stored = (this.#key ? read(this.#area, this.#key) : this.#unkeyed) as Stored | undefined;
    const isTheirs = stored?.version === 1 && stored.user === user;
    const listed = isTheirs && Array.isArray(stored.conversations) ? stored.conversations : [];
    return listed.filter((each) => typeof each?.title === "string");
  }

  put(user: string, session: string, firstText: string): void {
    const { files, text } = splitFiles(firstText);
    const title = [...(text.trim().split("\n")[0] || files[0]?.name || "")]
      .slice(0, TITLE_CHARS)
      .join("");
    const others = this.of(user).filter((each) => each.session !== session);
    this.#write(user, [{ session, title, updated: Date.now() / 1000 }, ...others].slice(0, MOST));
  }

  remove(user: string, session: string): void {
    const all = this.of(user);
    const others = all.filter((each) => each.session !== session);
    if (others.length < all.length) this.#write(user, others);
  }

  /** The list in localStorage may by now be the next user's. */
  eraseInTab(): void {
    this.#unkeyed = undefined;
    if (this.#key) write("sessionStorage", this.#key);
  }

  /** With it go the lists of the site's other pages, which may not be open to erase their own. */
  erase(): void {
    this.eraseInTab();
    if (this.#key) write("localStorage", this.#key);
    for (const key of keys("localStorage").filter((each) => each.endsWith(":list"))) {
      const { version, user, conversations } = (read("localStorage", key) ?? {}) as Partial<Stored>;
      if (version && user !== undefined && conversations) write("localStorage", key);
    }
  }

  #write(user: string, conversations: Listed[]): void {
    const stored: Stored = { version: 1, user, conversations };
    if (this.#key) write(this.#area, this.#key, stored);
    else this.#unkeyed = stored;
  }
}
