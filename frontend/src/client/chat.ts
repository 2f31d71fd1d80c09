/** One conversation, with no interface of its own. */

import { Box } from "./box.js";
import { ChatError } from "./error.js";
import { Link, type State } from "./link.js";
import {
  codePoints,
  type Mode,
  type Ready,
  type ReplyOptions,
  type ServerMessage,
  type Status,
  type Submission,
  VERSION,
} from "./protocol.js";
import { load, save } from "./saved.js";
import { newTurnId, OpenTurn, type Turn } from "./turn.js";
import { Typing } from "./typing.js";

export interface ChatOptions {
  /** The server's `/ws`, which may be relative to the page. */
  url: string | URL;
  mode?: Mode;
  options?: ReplyOptions;
  /** Called at each connection, so that it can supply a fresh token. */
  getToken?: () => Promise<string | undefined> | string | undefined;
  session?: string;
  /** Under this name the tab keeps the session and the box, to go on after a reload. */
  storageKey?: string;
  shareTyping?: boolean;
}

export interface ChatEvents {
  /** Any property but `status` has changed. */
  change: Chat;
  ready: Pick<Ready, "mode" | "model" | "limits">;
  status: Status;
  submit: Submission;
  turn: Turn;
  error: ChatError;
}

export class Chat {
  readonly #events = new EventTarget();
  readonly #storageKey?: string;
  readonly #link: Link;
  readonly #box: Box;
  readonly #typing = new Typing((message) => this.#link.send(message));
  #shareTyping: boolean;
  #session?: string;
  #server?: ChatEvents["ready"];
  #history: Turn[] = [];
  #open?: OpenTurn;
  #turns: readonly Turn[] = [];
  #deleting = false;

  constructor({ url, mode, options, getToken, session, storageKey, shareTyping }: ChatOptions) {
    const saved = storageKey === undefined ? undefined : load(storageKey);
    this.#storageKey = storageKey;
    this.#shareTyping = shareTyping ?? true;
    this.#session = session ?? saved?.session;
    this.#box = new Box(saved);
    this.#open = saved?.open && new OpenTurn(saved.open, { resumed: true });
    this.#link = new Link(url, {
      hello: async () => {
        const token = await getToken?.();
        return { type: "hello", protocol: VERSION, session: this.#session, token, mode, options };
      },
      receive: (message) => this.#receive(message),
      dropped: (fatal) => {
        this.#changed();
        if (fatal) this.#emit("error", fatal);
      },
    });
    this.reconnect();
  }

  get state(): State {
    return this.#link.state;
  }

  /** The conversation's key. Treat it as a password. */
  get session(): string | undefined {
    return this.#session;
  }

  /** The mode that the server granted, its model and its limits. */
  get server(): ChatEvents["ready"] | undefined {
    return this.#server;
  }

  get turns(): readonly Turn[] {
    return this.#turns;
  }

  /** Whether a message is waiting for the end of its reply. */
  get busy(): boolean {
    return this.#open !== undefined;
  }

  /** The unsent text. A message that fails comes back here. */
  get box(): string {
    return this.#box.text;
  }

  /** The id of the turn that the box will replace. */
  get editing(): string | undefined {
    return this.#box.editing?.id;
  }

  /** While false, no text leaves the browser before it is submitted. */
  get shareTyping(): boolean {
    return this.#shareTyping;
  }

  set shareTyping(share: boolean) {
    this.#shareTyping = share;
    this.#boxChanged();
  }

  /** Returns a function that stops listening. */
  on<Type extends keyof ChatEvents>(
    type: Type,
    listener: (detail: ChatEvents[Type]) => void,
  ): () => void {
    const handler = (event: Event) => listener((event as CustomEvent).detail);
    this.#events.addEventListener(type, handler);
    return () => this.#events.removeEventListener(type, handler);
  }

  /** The box now holds `text`. */
  input(text: string): void {
    if (text === this.box) return;
    this.#box.text = text;
    this.#boxChanged();
  }

  /** Send the box, or other text. While offline, the message waits for the connection. */
  submit(text: string = this.box): Promise<Turn> {
    if (text.trim() !== this.box.trim()) return this.#begin(text);
    return this.#begin(text, this.editing, () => this.#box.empty());
  }

  /** Ask for another reply to a turn. Later turns go. */
  retry(id: string): Promise<Turn> {
    return this.#begin(this.#stored(id)?.text ?? "", id);
  }

  /** Put an earlier message in the box, for the next submit to replace. Without an id, undo that. */
  edit(id?: string): void {
    this.#box.edit(this.#stored(id));
    this.#boxChanged();
  }

  /** Stop the reply. A message that hasn't left yet goes back to the box. */
  cancel(): void {
    if (this.#open?.sent) {
      this.#open.cancelled = true;
      this.#link.send({ type: "cancel", id: this.#open.submission.id });
    } else {
      this.#giveBack(new ChatError("cancelled", "The message was not sent."));
    }
  }

  /** Leave this conversation for a new one. The box stays. */
  newChat(): void {
    this.cancel();
    this.#clear();
    this.#session = undefined;
    this.reconnect();
  }

  /** Erase the conversation on the server, and go on in a new one. */
  delete(): void {
    this.#clear();
    this.#deleting = true;
    this.#link.send({ type: "delete" });
    this.#changed();
  }

  /** Connect at once, also after `close` or a fatal error. */
  reconnect(): void {
    this.#link.open();
    this.#changed();
  }

  /** A running reply goes on at the server, and its promise waits for `reconnect`. */
  close(): void {
    this.#typing.forget();
    this.#link.close();
    this.#changed();
  }

  #begin(text: string, replaces?: string, accepted?: () => void): Promise<Turn> {
    const submission = { id: newTurnId(), text: text.toWellFormed(), replaces };
    const open = new OpenTurn(submission, { resumed: false });
    if (this.#open) {
      open.fail(new ChatError("busy", "A reply is still running."));
    } else if (!text.trim()) {
      open.fail(new ChatError("bad_message", "The message is empty."));
    } else {
      accepted?.();
      this.#open = open;
      this.#emit("submit", { ...submission });
      if (this.state === "closed") this.#link.open();
      this.#sendOpenTurn();
    }
    return open.result;
  }

  /** Safe to repeat: the server answers a known id with the reply that it already has. */
  #sendOpenTurn(): void {
    const open = this.#open;
    if (open && !this.#fits(open.submission.text)) {
      this.#giveBack(new ChatError("too_long", "The message is over the server's limit."));
    } else if (open && this.#link.send({ type: "submit", ...open.submission })) {
      open.sent = true;
      open.rewind();
      if (open.cancelled) this.cancel();
    }
    this.#typing.forget();
    this.#boxChanged();
  }

  #receive(message: ServerMessage): void {
    if (message.type === "ready") {
      this.#resume(message);
    } else if (message.type === "status") {
      this.#typing.debounceMs = message.debounce_ms;
      this.#emit("status", message);
    } else if (!this.#open || message.id !== this.#open.submission.id) {
      if (message.type === "error") this.#typing.forget(); // an input was refused
    } else if (message.type === "error") {
      this.#giveBack(new ChatError(message.code, message.message));
    } else if (message.type === "done") {
      const turn = this.#open.finish(message);
      this.#history = this.#withTurn(turn);
      this.#open = undefined;
      this.#box.dropStaleEdit(this.#history);
      this.#changed();
      this.#emit("turn", turn);
    } else if (message.type === "delta" || message.type === "reasoning") {
      this.#open.receive(message);
      this.#changed();
    }
  }

  #resume({ session, mode, model, limits, history, running }: Ready): void {
    if (this.#deleting && session === this.#session) {
      this.#link.send({ type: "delete" });
      return;
    }
    const lost = session !== this.#session && this.#history.length > 0;
    this.#deleting = false;
    this.#session = session;
    this.#server = { mode, model, limits };
    this.#history = history.map((turn) => this.#stored(turn.id) ?? turn);
    this.#emit("ready", this.#server);
    if (lost) this.#emit("error", new ChatError("conversation_lost", "The server lost this chat."));
    if (running && running.id !== this.#open?.submission.id) {
      if (!this.#stored(this.#open?.submission.id)) {
        this.#giveBack(new ChatError("busy", "A reply is running for another window."));
      }
      this.#open = new OpenTurn(running, { resumed: true });
    }
    if (this.#open && !this.#stored(this.#open.submission.replaces)) {
      this.#open.submission.replaces = undefined;
    }
    this.#box.dropStaleEdit(this.#history);
    this.#sendOpenTurn();
  }

  /** The open turn has failed. */
  #giveBack(error: ChatError): void {
    const open = this.#open;
    if (!open) return;
    this.#open = undefined;
    this.#box.takeBack(open.submission, this.#stored(open.submission.replaces));
    open.fail(error);
    this.#boxChanged();
    this.#emit("error", error);
  }

  #clear(): void {
    this.#open?.fail(new ChatError("closed", "The conversation was left."));
    this.#open = undefined;
    this.#history = [];
    this.#box.dropStaleEdit(this.#history);
  }

  #stored(id?: string): Turn | undefined {
    return this.#history.find((turn) => turn.id === id);
  }

  #withTurn(turn: Turn): Turn[] {
    const gone = [turn.id, this.#open?.submission.replaces];
    const at = this.#history.findIndex(({ id }) => gone.includes(id));
    return [...(at < 0 ? this.#history : this.#history.slice(0, at)), turn];
  }

  #fits(text: string): boolean {
    const limit = this.#server?.limits.message_chars ?? Infinity;
    return text.length <= limit || codePoints(text) <= limit;
  }

  #boxChanged(): void {
    if (!this.#shareTyping || this.#server?.mode === "off" || !this.#fits(this.box)) {
      this.#typing.withdraw();
    } else {
      this.#typing.update(this.box, this.editing);
    }
    this.#changed();
  }

  #changed(): void {
    const open = this.#open;
    this.#turns = open ? this.#withTurn(open.turn) : this.#history;
    this.#link.awaitAnswer(this.busy);
    if (this.#storageKey !== undefined) {
      const saved = { session: this.#session, box: this.box, editing: this.#box.editing };
      save(this.#storageKey, { ...saved, open: open?.submission });
    }
    this.#emit("change", this);
  }

  #emit<Type extends keyof ChatEvents>(type: Type, detail: ChatEvents[Type]): void {
    this.#events.dispatchEvent(new CustomEvent(type, { detail }));
  }
}
