/**
 * A chat's state, and every way in which it changes. Nothing here touches a socket, a timer or
 * storage: `step` returns the effects for `Chat` to carry out.
 */

import { asText } from "./attachments.js";
import * as boxes from "./box.js";
import type { Claim } from "./claim.js";
import * as edits from "./edits.js";
import { ChatError } from "./error.js";
import { type ClientMessage, fits, type Ready, type Submission } from "./protocol.js";
import type { Turn } from "./turn.js";

export interface Message extends Submission {
  /** The last turn that its sender could see, or "" for none. */
  readonly after?: string;
  /** It repeats a turn's text, so a failure has nothing to put back in the box. */
  readonly isRetry?: boolean;
}

/**
 * Where the latest message is. A `queued` one hasn't left, and the server may have a `sent` one.
 * A stop with `discard` keeps the turns that it would replace. A `failed` one is back in the box.
 */
export type Phase =
  | { readonly is: "idle"; readonly message?: undefined }
  | { readonly is: "queued" | "sent" | "failed"; readonly message: Message }
  | { readonly is: "stopping"; readonly message: Message; readonly discard: boolean };

/** What belongs to a user, and outlasts a reload. */
export interface Saved {
  /** The server's name for them: "" without sign-in, and absent until the server has said. */
  user?: string;
  /** Whose their token says it is. */
  claim?: Claim;
  session?: string;
  /** `reopening` is for a conversation that was picked from the list, until it has loaded. */
  conversation: "open" | "reopening" | "deleting";
  box: boxes.Box;
  setAside: readonly edits.SetAside[];
  phase: Phase;
}

export interface State extends Saved {
  /** From an earlier page. None of it is shown or sent until its user turns out to be ours. */
  held?: Saved;
  /** Of the latest token. It becomes the text's `claim` once the server has accepted it. */
  offered?: Claim;
  history: readonly Turn[];
  /** Present while connected. */
  limits?: Ready["limits"];
}

export type Event =
  | { type: "input"; change: Partial<boxes.Unsent> }
  | { type: "edit"; id?: string }
  | { type: "setAside" }
  | { type: "erased"; session: string; turns: readonly Turn[] }
  | { type: "submit"; id: string; text?: string }
  | { type: "retry"; id: string; replaces: string }
  | { type: "resend"; id: string }
  | { type: "stop"; hasText: boolean }
  | { type: "leave"; session?: string }
  | { type: "claim"; claim?: Claim }
  | { type: "delete" }
  | { type: "signOut" }
  | Ready
  | { type: "done"; turn: Turn }
  | { type: "refused"; id?: string; error: ChatError }
  | { type: "dropped"; fatal?: ChatError };

export type Effect =
  | { type: "send"; message: ClientMessage }
  | { type: "begin"; message: Message; resumed: boolean }
  | { type: "finish"; turn: Turn }
  | { type: "fail"; error: ChatError }
  | { type: "refuse"; error: ChatError } // the call itself, which began no message
  | { type: "report"; error: ChatError }
  | { type: "deleted"; error?: ChatError }
  | { type: "deleteApart"; session: string }
  | { type: "gone"; session: string }
  | { type: "signedOut" };

const ERRORS = {
  bad_message: "The message is empty.",
  busy: "A reply is still running.",
  cancelled: "The message was stopped, and nothing was stored.",
  closed: "The conversation was left.",
  conversation_changed: "This chat has changed since, so the message wasn't sent.",
  conversation_lost: "The server lost this chat.",
  too_long: "The message is over the server's limit.",
};
const IDLE: Phase = { is: "idle" };
const BLANK: State = {
  conversation: "open",
  box: boxes.EMPTY,
  phase: IDLE,
  history: [],
  setAside: [],
};

export function initial(saved?: Saved, session = saved?.session): State {
  const conversation = (session === saved?.session && saved?.conversation) || "open";
  const isElsewhere = saved && session !== saved.session;
  const left = isElsewhere ? changed(saved, (copy) => edits.putAside(copy, true)) : saved;
  const ours = left && { ...left, session, conversation };
  return ours?.user === "" ? { ...BLANK, ...ours } : { ...BLANK, session, held: ours };
}

/** The message that is waiting for the end of its reply. */
export function pending({ phase }: Saved): Message | undefined {
  return phase.is === "failed" ? undefined : phase.message;
}

export function step(before: State, event: Event): [State, Effect[]] {
  const transition = new Transition({ ...before });
  transition.on(event);
  edits.arrange(transition.state);
  return [transition.state, transition.effects];
}

class Transition {
  readonly effects: Effect[] = [];

  constructor(public state: State) {}

  on(event: Event): void {
    const { state } = this;
    const { phase } = state;
    switch (event.type) {
      case "input":
        state.box = boxes.withShown(state.box, event.change);
        break;
      case "edit":
        this.#edit(this.#stored(event.id));
        break;
      case "setAside":
        this.#forgetFailedEdit();
        edits.putAside(state, false);
        break;
      case "erased":
        edits.erase(state, event.session, event.turns);
        if (state.held)
          state.held = changed(state.held, (held) => edits.erase(held, event.session, event.turns));
        break;
      case "submit":
        this.#submit(event.id, event.text);
        break;
      case "retry":
        this.#begin(event.id, this.#stored(event.replaces)?.text ?? "", event.replaces);
        break;
      case "resend":
        if (phase.is === "failed") this.#resend(event.id, phase.message);
        else this.#begin("", "");
        break;
      case "stop":
        this.#stop(event.hasText);
        break;
      case "leave":
        this.#leave(event.session);
        break;
      case "claim":
        state.offered = undefined;
        if (event.claim) this.#claim(event.claim);
        break;
      case "delete":
        this.#abandon(phase.is === "queued");
        state.conversation = "deleting";
        this.#send({ type: "delete" });
        break;
      case "signOut":
        this.#forgetUser();
        break;
      case "ready":
        this.#ready(event);
        break;
      case "done":
        if (phase.message?.isRetry) edits.retarget(state, phase.message.replaces, event.turn.id);
        edits.changeHistory(state, withTurn(state.history, event.turn, pending(state)));
        state.phase = IDLE;
        break;
      case "refused":
        if (event.id !== undefined && event.id === pending(state)?.id) this.#fail(event.error);
        else if (event.error.code === "backend_error" && !event.id) this.#keep(event.error);
        break;
      case "dropped":
        state.limits = undefined;
        if (event.fatal) this.#giveUp(event.fatal);
        break;
    }
  }

  /** Once an edit has been left, no resend may erase the turns after it. */
  #forgetFailedEdit(): void {
    const { phase } = this.state;
    if (phase.is === "failed" && phase.message.replaces) this.state.phase = IDLE;
  }

  #edit(turn?: Turn): void {
    const { state } = this;
    this.#forgetFailedEdit();
    if (turn) edits.begin(state, turn);
    else if (state.box[0].replaces) state.box = boxes.withoutShown(state.box);
  }

  #resend(id: string, failed: Message): void {
    const { box } = this.state;
    const corrected = !failed.isRetry && boxes.corrected(box, failed);
    if (corrected) {
      const message = { id, text: asText(corrected), replaces: corrected.replaces };
      this.#begin(id, message.text, message.replaces, boxes.withoutFailed(box, message));
    } else {
      this.#queue(failed, this.#withoutFailed(failed));
    }
  }

  /** The same token, or one with the same subject, gets its text back without the server. */
  #claim(claim: Claim): void {
    const isAnother = (other?: Claim) =>
      other?.isSubject && claim.isSubject && other.sum !== claim.sum;
    if (isAnother(this.state.claim)) this.#forgetUser();
    const { state } = this;
    const { held } = state;
    state.offered = claim;
    if (state.user === undefined) state.claim ??= claim;
    if (held?.claim?.sum === claim.sum && state.claim?.sum === claim.sum) {
      this.#restore(held);
      Object.assign(state, { user: held.user, held: undefined });
    } else if (isAnother(held?.claim)) {
      state.held = undefined;
    }
  }

  #submit(id: string, text?: string): void {
    const { box } = this.state;
    const [shown] = box;
    if (text !== undefined && text.trim() !== shown.text.trim()) {
      this.#begin(id, text);
    } else {
      const whole = asText({ ...shown, text: text ?? shown.text });
      this.#begin(id, whole, shown.replaces, boxes.withoutShown(box));
    }
  }

  #begin(id: string, given: string, replaces?: string, box = this.state.box): void {
    const text = given.toWellFormed();
    const failed = this.state.phase.message;
    if (pending(this.state)) {
      const error = problem("busy");
      this.effects.push({ type: "refuse", error }, { type: "report", error });
    } else if (!text.trim()) {
      this.effects.push({ type: "refuse", error: problem("bad_message") });
    } else {
      // The server may have the failed one after all, and answers a known id only once.
      const isSame = failed?.text === text && failed.replaces === replaces;
      const isRetry = text === this.#stored(replaces)?.text;
      this.#queue({ id: isSame ? failed.id : id, text, replaces, isRetry, after: this.#last }, box);
    }
  }

  #queue(message: Message, box: boxes.Box): void {
    Object.assign(this.state, { box, phase: { is: "queued", message } });
    this.effects.push({ type: "begin", message, resumed: false });
    this.#transmit();
  }

  /** Safe to repeat: the server answers a known id with the reply that it already has. */
  #transmit(serverHasIt = false): void {
    const { state } = this;
    const { phase, limits } = state;
    let message = pending(state);
    if (!message || !limits || state.conversation === "deleting") return;
    if (!serverHasIt) {
      const refusal = this.#refusal(message, limits);
      if (refusal) {
        this.#fail(problem(refusal));
        return;
      }
      const replaces = this.#stored(message.replaces)?.id;
      message = { ...message, replaces, after: this.#last };
    }
    const { id, text, replaces } = message;
    this.#send({ type: "submit", id, text, replaces });
    if (phase.is === "stopping") this.#send({ type: "cancel", id, discard: phase.discard });
    else state.phase = { is: "sent", message };
  }

  #refusal(message: Message, limits: Ready["limits"]): keyof typeof ERRORS | undefined {
    const { phase, history } = this.state;
    if (phase.is === "stopping") return "cancelled";
    if (!fits(message.text, limits)) return "too_long";
    // It would erase turns that its sender never saw, or bring back one that has been replaced.
    const matters = message.replaces || (phase.is === "sent" && message.after !== undefined);
    const hasChanged = history.length > 0 && message.after !== this.#last;
    return matters && hasChanged ? "conversation_changed" : undefined;
  }

  #stop(hasText: boolean): void {
    const { phase } = this.state;
    if (phase.is === "queued") this.#fail(problem("cancelled"));
    if (phase.is !== "sent") return;
    const { message } = phase;
    const wasFinished = this.#stored(message.replaces)?.reason !== "cancelled";
    const discard = Boolean(message.replaces && (!hasText || (message.isRetry && wasFinished)));
    this.state.phase = { is: "stopping", message, discard };
    this.#send({ type: "cancel", id: message.id, discard });
  }

  /** A reply that is running goes on at the server, and is stored there. */
  #leave(session: string | undefined): void {
    const { state } = this;
    const isDeleting = [state.conversation, state.held?.conversation].includes("deleting");
    if (state.phase.is === "queued") this.#stop(false);
    const { phase, limits } = state;
    this.#abandon(!limits || (phase.is === "stopping" && phase.discard));
    if (isDeleting) {
      const left = state.session;
      this.effects.push(left ? { type: "deleteApart", session: left } : { type: "deleted" });
    }
    edits.putAside(state, true);
    if (state.held) state.held = changed(state.held, (held) => edits.putAside(held, true));
    const conversation = session ? "reopening" : "open";
    Object.assign(state, { session, conversation, history: [], limits: undefined });
  }

  /** Let go of the latest message, as its conversation is left. */
  #abandon(keepText: boolean): void {
    const { state } = this;
    const message = pending(state);
    if (message) this.effects.push({ type: "fail", error: problem("closed") });
    if (message && keepText) state.box = takenBack(state.box, message);
    state.phase = IDLE;
    if (state.held) {
      const box = takenBack(state.held.box, pending(state.held));
      state.held = { ...state.held, box, phase: IDLE, conversation: "open" };
    }
  }

  #forgetUser(): void {
    this.#abandon(false);
    if (this.state.conversation === "deleting") {
      this.effects.push({ type: "deleted", error: problem("closed") });
    }
    this.effects.push({ type: "signedOut" });
    this.state = { ...BLANK };
  }

  #ready({ user = "", session, limits, history, running }: Ready): void {
    const { offered: claim } = this.state;
    if ((this.state.user ?? user) !== user) this.#forgetUser();
    const { state } = this;
    const { held } = state;
    const resumed = session === state.session;
    // Text that was saved with no user's name can be claimed only through its conversation.
    if (held && (held.user === undefined ? !user || resumed : held.user === user)) {
      this.#restore(held);
    }
    if (!resumed) this.#noteGone();
    const turns = history.map((turn) => this.#stored(turn.id) ?? turn);
    if (!resumed) edits.changeHistory(state, []);
    Object.assign(state, { user, claim, session, limits, history: turns, held: undefined });
    if (resumed && state.conversation === "deleting") {
      this.#send({ type: "delete" });
      return;
    }
    state.conversation = "open";
    this.#resume(running);
    edits.changeHistory(state, turns);
  }

  #restore(held: Saved): void {
    const { state } = this;
    const message = pending(held);
    if (message) this.#fail(problem("busy"));
    if (message) this.effects.push({ type: "begin", message, resumed: true });
    if (message || state.phase.is === "idle") state.phase = held.phase;
    state.box = held.box.reduceRight(boxes.withOlder, state.box);
    state.setAside = [...state.setAside, ...held.setAside];
    if (held.conversation === "deleting") state.conversation = "deleting";
  }

  /** The server answered with another conversation than the one that we asked for. */
  #noteGone(): void {
    const { session, conversation, history } = this.state;
    if (session) this.effects.push({ type: "gone", session });
    if (conversation === "deleting") {
      edits.erase(this.state, session, history);
      this.effects.push({ type: "deleted" });
    } else if (conversation === "reopening" || history.length > 0) {
      this.effects.push({ type: "report", error: problem("conversation_lost") });
    }
  }

  #resume(running: Ready["running"]): void {
    const { state } = this;
    const { message } = state.phase;
    const stored = this.#stored(message?.id);
    const isRunning = message !== undefined && message.id === running?.id;
    if (state.phase.is === "failed" && (stored || isRunning)) {
      state.box = this.#withoutFailed(state.phase.message); // it got through after all
      state.phase = IDLE;
    } else if (stored && (running || stored.id !== this.#last)) {
      this.effects.push({ type: "finish", turn: stored }); // a replay would hide later turns
      state.phase = IDLE;
    }
    if (running && running.id !== pending(state)?.id) {
      this.#fail(problem("busy"));
      const isRetry = running.text === this.#stored(running.replaces)?.text;
      state.phase = { is: "sent", message: { ...running, isRetry, after: this.#last } };
      this.effects.push({ type: "begin", message: state.phase.message, resumed: true });
    }
    this.#transmit(Boolean(running || stored));
  }

  #giveUp(error: ChatError): void {
    const { state } = this;
    if (state.conversation === "deleting") this.effects.push({ type: "deleted", error });
    state.conversation = "open";
    if (pending(state)) this.#fail(error);
    else this.effects.push({ type: "report", error });
  }

  /** The server couldn't delete the conversation. */
  #keep(error: ChatError): void {
    if (this.state.conversation !== "deleting") return;
    this.state.conversation = "open";
    this.effects.push({ type: "deleted", error }, { type: "report", error });
    this.#fail(error); // a message that was meant for the next conversation
  }

  #fail(error: ChatError): void {
    const { state } = this;
    const message = pending(state);
    if (!message) return;
    state.box = takenBack(state.box, message);
    state.phase = { is: "failed", message };
    this.effects.push({ type: "fail", error }, { type: "report", error });
  }

  #withoutFailed(message: Message): boxes.Box {
    return message.isRetry ? this.state.box : boxes.withoutFailed(this.state.box, message);
  }

  #send(message: ClientMessage): void {
    if (this.state.limits) this.effects.push({ type: "send", message });
  }

  #stored(id?: string): Turn | undefined {
    return this.state.history.find((turn) => turn.id === id);
  }

  get #last(): string {
    return this.state.history.at(-1)?.id ?? "";
  }
}

/** The history as it is once `turn` answers `message`. */
export function withTurn(history: readonly Turn[], turn: Turn, message?: Message): Turn[] {
  const at = history.findIndex(({ id }) => id === turn.id || id === message?.replaces);
  return [...(at < 0 ? history : history.slice(0, at)), turn];
}

function changed(saved: Saved, change: (copy: Saved) => void): Saved {
  const copy = { ...saved };
  change(copy);
  return copy;
}

function takenBack(box: boxes.Box, message?: Message): boxes.Box {
  return !message || message.isRetry ? box : boxes.withFailed(box, message);
}

function problem(code: keyof typeof ERRORS): ChatError {
  return new ChatError(code, ERRORS[code]);
}
