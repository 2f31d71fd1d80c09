/** One conversation, with no interface of its own. It carries out what `machine.ts` decides. */

import { type Attachment, asText, type Content } from "./attachments.js";
import { BrowserList } from "./browser-list.js";
import { type Claim, claimOf } from "./claim.js";
import { type Deferred, deferred } from "./deferred.js";
import { Drafts } from "./drafts.js";
import { here } from "./edits.js";
import { ChatError } from "./error.js";
import { Link, type State } from "./link.js";
import * as machine from "./machine.js";
import {
  fits,
  type Hello,
  type Listed,
  type Mode,
  type Ready,
  type ReplyOptions,
  type ServerMessage,
  type Status,
  type Submission,
  VERSION,
} from "./protocol.js";
import { load, save } from "./saved.js";
import { onSignOut, SignOuts } from "./sign-outs.js";
import { write } from "./storage.js";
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
  /** Keep the list of conversations in this browser, and not just in this tab. */
  remember?: boolean;
  shareTyping?: boolean;
  /** False declines the drafts that a server with `--send-drafts` would send ahead. */
  drafts?: boolean;
  /** A history and a cache to begin with, for a server with `--allow-trials`. */
  trial?: Hello["trial"];
}

export interface ChatEvents {
  /** Any property but `status` has changed. */
  change: Chat;
  ready: Pick<Ready, "mode" | "model" | "limits">;
  status: Status;
  submit: Submission;
  turn: Turn;
  error: ChatError;
  /** The last user's text has been erased, by `signOut` in any tab, or because the server named another. */
  signout: undefined;
}

/** Sign a user out of every tab, and erase what is kept under a `storageKey` that has no chat. */
export function signOutOf(storageKey: string, claim?: Claim): void {
  new SignOuts().announce(claim);
  write("sessionStorage", storageKey);
  new BrowserList(storageKey).erase();
}

export class Chat {
  readonly #events = new EventTarget();
  readonly #options: ChatOptions;
  readonly #link: Link;
  readonly #typing = new Typing((message) => this.#link.send(message));
  readonly #browserList: BrowserList;
  #drafts = new Drafts();
  #state: machine.State;
  #shareTyping: boolean;
  readonly #signOuts = new SignOuts();
  #signedOut?: Claim;
  #stopListening?: () => void;
  #users = 0; // a token that was asked for before a sign-out is the last user's
  #asksForToken = true; // until the first attempt to learn whose the text is
  #server?: ChatEvents["ready"];
  #serverLists = false;
  #turns: readonly Turn[] = [];
  // What callers are waiting for.
  #open?: OpenTurn;
  #deletion?: Deferred<void>;
  #listing?: Deferred<Listed[]> & { id: string };

  constructor(given: ChatOptions) {
    const { url, mode, options, session, storageKey, remember, shareTyping } = given;
    const saved = storageKey === undefined ? undefined : load(storageKey);
    const isSignedOut = saved && new SignOuts(saved.seenSignOut).missed(saved.claim);
    this.#options = given;
    this.#shareTyping = shareTyping !== false;
    this.#browserList = new BrowserList(storageKey, remember);
    if (isSignedOut) this.#browserList.eraseInTab();
    this.#state = machine.initial(isSignedOut ? undefined : saved, session);
    const message = machine.pending(this.#state);
    this.#open = message && new OpenTurn(message, true);
    this.#link = new Link(url, {
      hello: async (ifFree) => {
        const token = await this.#token();
        const trial = this.session ? undefined : given.trial;
        const asked = { mode, options, drafts: given.drafts ?? true, trial, if_free: ifFree };
        return { type: "hello", protocol: VERSION, session: this.session, token, ...asked };
      },
      receive: (message) => this.#receive(message),
      dropped: (fatal) => this.#dropped(fatal),
    });
    this.reconnect();
  }

  get state(): State {
    return this.#link.state;
  }

  /** The conversation's key. Treat it as a password. */
  get session(): string | undefined {
    return this.#state.session;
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
    return machine.pending(this.#state) !== undefined;
  }

  /** The unsent text. A message that fails comes back here. */
  get box(): string {
    return this.#state.box[0].text;
  }

  /** The files that will be sent with the box. */
  get attachments(): readonly Attachment[] {
    return this.#state.box[0].files;
  }

  /** The id of the turn that the box will replace. */
  get editing(): string | undefined {
    return this.#state.box[0].replaces;
  }

  /** The ids of the turns whose edits have been set aside. `edit` brings one back. */
  get unsentEdits(): readonly string[] {
    return here(this.#state).flatMap(({ replaces }) => replaces ?? []);
  }

  /** The id of the message that `resend` would send. */
  get failed(): string | undefined {
    const { phase } = this.#state;
    return phase.is === "failed" ? phase.message.id : undefined;
  }

  /** Text that is typed while this is false leaves the browser only once it is sent or changed. */
  get shareTyping(): boolean {
    return this.#shareTyping;
  }

  set shareTyping(share: boolean) {
    this.#shareTyping = share;
    this.#shareBox();
    this.#changed();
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
    if (text !== this.box) this.#change({ text });
  }

  /** Add a text file to the box. Throws a `ChatError` if the message would be too long. */
  attach(name: string, text: string): void {
    const file = { name: name.replace(/\s+/g, " ") || "?", text: text.replace(/\r\n?/g, "\n") };
    const files = [...this.attachments, file];
    if (!fits(asText({ files, text: this.box }), this.#server?.limits)) {
      throw new ChatError("too_long", "With this file, the message is over the server's limit.");
    }
    this.#change({ files });
  }

  /** Remove one of `attachments`. */
  detach(file: Attachment): void {
    const files = this.attachments.filter((each) => each !== file);
    this.#change({ files });
  }

  /**
   * Send the box, or other text. While offline, the message waits for the connection. `pressedAt`
   * is the `timeStamp` of the key or click, from which the timings then run.
   */
  submit(text?: string, pressedAt?: number): Promise<Turn> {
    return this.#step({ type: "submit", id: newTurnId(), text }, pressedAt);
  }

  /** Ask for another reply to a turn. Later turns go. */
  retry(id: string): Promise<Turn> {
    return this.#step({ type: "retry", id: newTurnId(), replaces: id });
  }

  /** Send the message that `failed` again, with any correction. What follows it stays in the box. */
  resend(): Promise<Turn> {
    return this.#step({ type: "resend", id: newTurnId() });
  }

  /** Put an earlier message in the box, for the next submit to replace. Without an id, undo that. */
  edit(id?: string): void {
    this.#step({ type: "edit", id });
  }

  /** Go back to the next message, and keep the edit for later. */
  setEditAside(): void {
    this.#step({ type: "setAside" });
  }

  /** Stop the reply. A message that hasn't left yet goes back to the box. */
  cancel(): void {
    this.#step({ type: "stop", hasText: Boolean(this.#open?.hasText) });
  }

  /** Leave this conversation for a new one. Its reply goes on, and the next message stays. */
  newChat(): void {
    this.#step({ type: "leave" });
  }

  /** Leave this conversation for one of `list`, in the same way. */
  open(session: string): void {
    if (session !== this.session) this.#step({ type: "leave", session });
  }

  /** This user's conversations, the latest first. Rejects if the server is needed and is away. */
  list(): Promise<Listed[]> {
    const listing = this.#listing ?? { ...deferred<Listed[]>(), id: newTurnId() };
    if (!this.#listing) {
      this.#listing = listing;
      this.#askForList();
    }
    return listing.promise;
  }

  /**
   * Erase a conversation on the server: this one, to go on in a new one, or another of `list`.
   * Resolves once the server has done it. For this one, that includes waiting for the connection.
   */
  delete(session?: string): Promise<void> {
    if (typeof session === "string" && session !== this.session) return this.#deleteApart(session);
    this.#deletion ??= deferred();
    const { promise } = this.#deletion;
    if (this.#state.conversation !== "deleting") this.#step({ type: "delete" });
    if (this.state === "closed") this.reconnect();
    return promise;
  }

  /** In every tab of the site, disconnect and erase this user's text. The server keeps its own. */
  signOut({ otherTabs = true } = {}): void {
    this.#signedOut = this.#claim ?? this.#signedOut; // a second call is for the same user
    if (otherTabs) {
      this.#signOuts.announce(this.#signedOut);
      this.#browserList.erase();
    } else {
      this.#browserList.eraseInTab();
    }
    this.#forgetUser();
  }

  /** Connect at once, also after `close` or a fatal error. */
  reconnect(): void {
    this.#heedSignOuts();
    this.#connect();
    this.#step({ type: "dropped" });
  }

  /** A running reply goes on at the server, and its promise waits for `reconnect`. */
  close(): void {
    this.#stopListening?.();
    this.#stopListening = undefined;
    this.#link.close();
    this.#dropped();
  }

  #connect(): void {
    this.#stopListening ??= onSignOut(() => this.#heedSignOuts());
    this.#link.open();
  }

  get #claim(): Claim | undefined {
    const { claim, offered, held } = this.#state;
    return claim ?? offered ?? held?.claim;
  }

  /** A tab that wakes up may act before it hears of a sign-out, so each step looks too. */
  #heedSignOuts(): boolean {
    if (!this.#signOuts.missed(this.#claim)) return false;
    this.#browserList.remove(this.#state.user ?? "", this.session ?? "");
    this.#browserList.eraseInTab();
    this.#forgetUser();
    return true;
  }

  #forgetUser(): void {
    this.#users++;
    this.#asksForToken = true;
    this.#link.close();
    this.#abandonList();
    this.#step({ type: "signOut" });
  }

  #receive(message: ServerMessage): void {
    const open = "id" in message && message.id === this.#open?.turn.id ? this.#open : undefined;
    const listing = "id" in message && message.id === this.#listing?.id ? this.#listing : undefined;
    if (listing) this.#listing = undefined;
    if (message.type === "ready") {
      this.#server = { mode: message.mode, model: message.model, limits: message.limits };
      this.#serverLists = message.can_list;
      this.#typing.forget();
      const known = [message.running, ...message.history].map((each) => each?.id);
      if (!known.includes(this.#open?.turn.id)) this.#open?.withdraw(); // it will be answered anew
      this.#step(message);
    } else if (message.type === "draft") {
      this.#drafts.receive(message);
      const isShown = this.#showDraft();
      this.#dropDraftsWithBox();
      if (isShown) this.#changed();
    } else if (message.type === "status") {
      this.#typing.debounceMs = message.debounce_ms;
      this.#emit("status", message);
    } else if (message.type === "conversations") {
      listing?.resolve(message.conversations);
    } else if (message.type === "error") {
      const error = new ChatError(message.code, message.message);
      listing?.reject(error);
      if (open || !message.id) this.#step({ type: "refused", id: message.id, error });
      if (!message.id) this.#typing.forget(); // an input was refused
    } else if (open && message.type === "done") {
      open.whenTimed(() => {
        if (open !== this.#open) return;
        this.#open = undefined;
        this.#step({ type: "done", turn: open.finish(message) });
      });
    } else if (open && (message.type === "delta" || message.type === "reasoning")) {
      open.receive(message);
      this.#changed();
    }
  }

  #change(content: Partial<Content>): void {
    this.#step({ type: "input", change: { ...content, isPrivate: !this.#mayShare } });
    this.#claimOffline();
  }

  async #token(): Promise<string | undefined> {
    const users = this.#users;
    this.#asksForToken = false;
    const token = await this.#options.getToken?.();
    const claim = token ? claimOf(token) : undefined;
    if (users === this.#users) this.#step({ type: "claim", claim });
    return token;
  }

  /** A socket that never opens would never ask for the token, which tells whose the text is. */
  #claimOffline(): void {
    if (this.#asksForToken && this.state !== "closed") this.#token().catch(console.error);
  }

  #dropped(fatal?: ChatError): void {
    this.#claimOffline();
    this.#typing.forget();
    this.#abandonList(fatal);
    this.#step({ type: "dropped", fatal });
  }

  /** Returns the reply, for an event that sends a message. */
  #step(event: machine.Event, pressedAt?: number): Promise<Turn> {
    let reply = deferred<Turn>();
    if (this.#heedSignOuts()) {
      reply.reject(new ChatError("closed", "The user has signed out."));
      return reply.promise;
    }
    const [state, effects] = machine.step(this.#state, event);
    this.#state = state;
    if (!state.limits || event.type === "ready") this.#drafts = new Drafts();
    for (const effect of effects) {
      this.#carryOut(effect, pressedAt);
      if (effect.type === "refuse") reply.reject(effect.error);
      if (effect.type === "begin" && this.#open) reply = this.#open.result;
    }
    const begins = effects.some((each) => each.type === "begin");
    if (event.type === "leave" || (begins && this.state === "closed")) this.#connect();
    if (event.type === "ready") this.#askForList();
    this.#noteInList(event, effects);
    this.#shareBox();
    this.#record();
    this.#announce(event, effects); // last, since a listener may call us again
    return reply.promise;
  }

  #carryOut(effect: machine.Effect, pressedAt?: number): void {
    if (effect.type === "send" && effect.message.type === "submit") {
      this.#open?.rewind();
      this.#showDraft();
      this.#link.send({ ...effect.message, shown: this.#open?.draft });
      this.#drafts.clear();
      this.#typing.forget();
    } else if (effect.type === "send") {
      this.#link.send(effect.message);
    } else if (effect.type === "begin") {
      this.#open = new OpenTurn(effect.message, effect.resumed, pressedAt);
    } else if (effect.type === "finish" || effect.type === "fail") {
      if (effect.type === "finish") this.#open?.result.resolve(effect.turn);
      else this.#open?.result.reject(effect.error);
      this.#open = undefined;
    } else if (effect.type === "deleted" || effect.type === "deleteApart") {
      const { resolve, reject } = this.#deletion ?? deferred<void>();
      this.#deletion = undefined;
      if (effect.type === "deleteApart") this.#deleteApart(effect.session).then(resolve, reject);
      else if (effect.error) reject(effect.error);
      else resolve();
    } else if (effect.type === "gone") {
      this.#browserList.remove(this.#state.user ?? "", effect.session);
    }
  }

  /** At the submit, or when a draft that was on its way arrives before the reply does. */
  #showDraft(): boolean {
    const { phase } = this.#state;
    const draft = phase.is === "sent" ? this.#drafts.find(phase.message) : undefined;
    if (draft) this.#open?.show(draft);
    return Boolean(draft);
  }

  #dropDraftsWithBox(): void {
    const isGone = !asText(this.#state.box[0]) || this.#state.conversation === "deleting";
    if (isGone || !this.#isShared) this.#drafts.clear();
  }

  #announce(event: machine.Event, effects: machine.Effect[]): void {
    if (effects.some(({ type }) => type === "signedOut")) this.#emit("signout", undefined);
    if (event.type === "ready" && this.#server) this.#emit("ready", this.#server);
    for (const effect of effects) {
      if (effect.type !== "begin" || effect.resumed) continue;
      const { id, text, replaces } = effect.message;
      this.#emit("submit", { id, text, replaces });
    }
    this.#emit("change", this);
    if (event.type === "done") this.#emit("turn", event.turn);
    for (const effect of effects) {
      if (effect.type === "finish") this.#emit("turn", effect.turn);
      if (effect.type === "report") this.#emit("error", effect.error);
    }
  }

  /** From the submit on, since the server stores a turn even if this page closes first. */
  #noteInList(event: machine.Event, effects: machine.Effect[]): void {
    const { user, session, history } = this.#state;
    if (this.#serverLists || user === undefined || !session) return;
    const first = (this.#open ? this.#withOpenTurn(this.#open) : history)[0];
    const isSent = effects.some((each) => each.type === "send" && each.message.type === "submit");
    const isMissing = () => !this.#browserList.of(user).some((each) => each.session === session);
    if (first && (isSent || (event.type === "ready" && isMissing()))) {
      this.#browserList.put(user, session, first.text);
    } else if (!first && event.type === "refused") {
      this.#browserList.remove(user, session);
    }
  }

  #askForList(): void {
    const { user } = this.#state;
    if (!this.#listing) return;
    if (user !== undefined && !this.#serverLists) {
      this.#listing.resolve(this.#browserList.of(user));
      this.#listing = undefined;
    } else if (!this.#link.send({ type: "list", id: this.#listing.id })) {
      if (this.state === "closed") this.reconnect();
      else if (this.state === "reconnecting") this.#abandonList();
    }
  }

  #abandonList(error = new ChatError("closed", "There is no connection to the server.")): void {
    this.#listing?.reject(error);
    this.#listing = undefined;
  }

  /** On a connection of its own, which tries once. */
  #deleteApart(session: string): Promise<void> {
    const { url, getToken } = this.#options;
    const user = this.#state.user ?? "";
    const other = new Chat({ url, getToken, session, mode: "off" });
    const { promise, resolve, reject } = deferred<void>();
    other.on("change", ({ state }) => {
      if (state === "reconnecting") reject(new ChatError("closed", "Can't reach the server."));
    });
    let turns: readonly Turn[] = [];
    other.on("ready", () => {
      if (other.session === session) turns = other.turns;
    });
    other.delete().then(() => {
      this.#browserList.remove(user, session);
      this.#step({ type: "erased", session, turns });
      resolve();
    }, reject);
    const close = () => other.close();
    promise.then(close, close);
    return promise;
  }

  get #mayShare(): boolean {
    return this.#shareTyping && (this.#server ?? this.#options).mode !== "off";
  }

  get #isShared(): boolean {
    return this.#mayShare && !this.#state.box[0].isPrivate;
  }

  #shareBox(): void {
    const { box, limits, conversation } = this.#state;
    const text = asText(box[0]);
    this.#dropDraftsWithBox();
    if (!limits || conversation === "deleting") this.#typing.forget();
    else if (this.#isShared && fits(text, limits)) this.#typing.update(text, this.editing);
    else this.#typing.withdraw();
  }

  #withOpenTurn({ turn }: OpenTurn): Turn[] {
    return machine.withTurn(this.#state.history, turn, machine.pending(this.#state));
  }

  #record(): void {
    const { storageKey } = this.#options;
    this.#turns = this.#open ? this.#withOpenTurn(this.#open) : this.#state.history;
    this.#link.awaitAnswer(Boolean(this.busy || this.#deletion || this.#listing));
    if (storageKey !== undefined) save(storageKey, this.#state, this.#signOuts.seen);
  }

  #changed(): void {
    this.#record();
    this.#emit("change", this);
  }

  #emit<Type extends keyof ChatEvents>(type: Type, detail: ChatEvents[Type]): void {
    this.#events.dispatchEvent(new CustomEvent(type, { detail }));
  }
}
