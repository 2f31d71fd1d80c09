/** A model of the protocol's server, whose frames and replies move only when a test says so. */

import { createHash } from "node:crypto";

export class Server {
  conversations = new Map();
  sockets = [];
  /** Called with each frame from a client, and its socket's user. */
  onFrame = () => {};
  /** Called with each turn that is stored, and those that it erases. */
  onStore = () => {};
  #made = 0;
  #written = new Set();
  /** Each word of a reply names the text and the history that it answers. */
  static mark(text, turns, replaces) {
    const at = turns.findIndex(({ id }) => id === replaces);
    const before = (at < 0 ? turns : turns.slice(0, at)).map(({ id }) => id);
    return createHash("md5")
      .update(JSON.stringify([text, before]))
      .digest("hex")
      .slice(0, 8);
  }

  constructor({ needsToken, canList }) {
    Object.assign(this, { needsToken, canList, expired: false });
    const { sockets } = this;
    globalThis.WebSocket = class {
      toServer = [];
      toClient = ["open"];
      constructor() {
        sockets.push(this);
      }
      send(frame) {
        this.toServer.push(JSON.parse(frame));
      }
      close() {
        this.toServer.push({ type: "close" });
      }
    };
  }

  /** Deliver one frame in each direction that is asked for. */
  move(socket, { up = true, down = true } = {}) {
    if (up && socket.toServer.length) this.#receive(socket, socket.toServer.shift());
    const next = down && socket.toClient.shift();
    if (next === "open") socket.onopen?.();
    else if (next === "close") this.drop(socket);
    else if (next) socket.onmessage?.({ data: next });
  }

  drop(socket) {
    this.#detach(socket);
    if (this.sockets.includes(socket)) this.sockets.splice(this.sockets.indexOf(socket), 1);
    socket.onclose?.();
  }

  write(conversation) {
    const { running } = conversation;
    running.word ??= this.#word(conversation, running);
    running.reply += running.word;
    this.#written.add(running.id + running.reply);
    this.#toFollower(conversation, { type: "delta", text: running.word });
  }

  /** Whether this text has been part of a real reply, and not just of a draft. */
  hasWritten(id, reply) {
    return this.#written.has(id + reply);
  }

  /** Send a draft ahead, for the box with this ending. */
  draft(socket, slot, ending, words) {
    const { conversation, box, replaces } = socket;
    if (!socket.wantsDrafts || !box || conversation.running || conversation.socket !== socket)
      return;
    const text = box + ending;
    const word = this.#word(conversation, { text, replaces });
    const after = conversation.turns.at(-1)?.id ?? "";
    const draft = { text, after, replaces: replaces ?? null, reply: word.repeat(words) };
    let keep = 0;
    while (keep < text.length && text[keep] === socket.draftText?.[keep]) keep++;
    socket.draftText = text;
    socket.drafts[slot] = { ...draft, word };
    this.#send(socket, { type: "draft", slot, ...draft, keep, text: text.slice(keep) });
  }

  dropDrafts(socket) {
    socket.draftText = "";
    for (const slot of Object.keys(socket.drafts ?? {})) {
      this.#send(socket, { type: "draft", slot: Number(slot), keep: 0, text: "", reply: "" });
    }
    socket.drafts = {};
  }

  /** Two runs for one message may differ, as an agent's do. */
  #word({ turns }, { text, replaces }) {
    return `${Server.mark(text, turns, replaces)}-${this.#made++ % 3} `;
  }

  finish(conversation, reason = "stop") {
    const { turns, running } = conversation;
    const at = running.replaces ? turns.findIndex(({ id }) => id === running.replaces) : Infinity;
    const turn = { id: running.id, text: running.text, reply: running.reply, reason };
    this.onStore(turn, turns.splice(at), conversation);
    turns.push(turn);
    this.#toFollower(conversation, { type: "done", text: turn.reply, reason, stats: {} });
    conversation.running = undefined;
  }

  fail(conversation, code = "backend_error") {
    this.#toFollower(conversation, { type: "error", code, message: "" });
    conversation.running = undefined;
  }

  /** Another window takes the conversation over, and adds a turn. */
  goOnElsewhere(conversation) {
    this.#end(conversation.socket, "superseded");
    conversation.isOpenElsewhere = Math.random() < 0.7; // or it has gone again at once
    const id = `elsewhere${this.#made++}`;
    if (!conversation.running)
      conversation.running = { id, text: "more", reply: "", word: "more " };
  }

  #receive(socket, message) {
    const { conversation } = socket;
    if (message.type === "close") return this.drop(socket);
    if (socket.ended) return;
    this.onFrame(message, message.token ?? socket.user);
    if (this.needsToken && this.expired) return this.#end(socket, "unauthorized");
    const { id } = message;
    if (message.type === "hello") {
      [socket.user, socket.wantsDrafts] = [message.token, message.drafts];
      const known = this.conversations.get(message.session);
      if (message.if_free && known?.isOpenElsewhere) return this.#end(socket, "superseded");
      if (known) known.isOpenElsewhere = false;
      this.#join(socket, message.session);
    } else if (message.type === "input") {
      socket.box = socket.box.slice(0, message.keep) + message.text;
      socket.replaces = message.replaces;
      if (!socket.box) this.dropDrafts(socket);
    } else if (message.type === "submit") {
      this.#submit(socket, message);
    } else if (message.type === "cancel" && conversation.running?.id === id) {
      this.#follow(conversation);
      if (message.discard) this.fail(conversation, "cancelled");
      else this.finish(conversation, "cancelled");
    } else if (message.type === "delete") {
      this.conversations.delete(conversation.session);
      this.#join(socket);
    } else if (message.type === "list") {
      const conversations = [...this.conversations.values()]
        .filter(({ user, turns }) => user === socket.user && turns.length)
        .map(({ session, turns }) => ({ session, title: turns[0].text, updated: 1 }));
      this.#send(socket, { type: "conversations", id, conversations });
    }
  }

  #join(socket, asked) {
    const { user } = socket;
    this.dropDrafts(socket);
    socket.box = "";
    let conversation = this.conversations.get(asked);
    if (!conversation || conversation.user !== user) {
      conversation = { session: `session${this.#made++}`, user, turns: [] };
      this.conversations.set(conversation.session, conversation);
    }
    this.#end(conversation.socket, "superseded");
    [conversation.socket, socket.conversation] = [socket, conversation];
    const { session, turns: history, running } = conversation;
    this.#send(socket, {
      ...{ type: "ready", session, history, user, mode: "draft", can_list: this.canList },
      running: running && { id: running.id, text: running.text, replaces: running.replaces },
      limits: { message_chars: 300 },
    });
  }

  #submit(socket, { id, text, replaces }) {
    const { conversation } = socket;
    const stored = conversation.turns.find((turn) => turn.id === id);
    const refuse = (code) => this.#send(socket, { type: "error", code, message: "", id });
    const isFor = (draft) => draft.text === text && draft.replaces === (replaces ?? null);
    const { word } = Object.values(socket.drafts).find(isFor) ?? {};
    this.dropDrafts(socket);
    socket.box = "";
    if (conversation.running?.id === id) {
      this.#follow(conversation);
    } else if (stored) {
      if (stored.reply) this.#send(socket, { type: "delta", id, text: stored.reply });
      this.#send(socket, { ...stored, type: "done", text: stored.reply, stats: {} });
    } else if (conversation.running) {
      refuse("busy");
    } else if (replaces && !conversation.turns.some((turn) => turn.id === replaces)) {
      refuse("bad_message");
    } else if (this.refusesNext) {
      this.refusesNext = false;
      refuse("overloaded");
    } else {
      conversation.running = { id, text, replaces, word, reply: "", follower: socket };
    }
  }

  #follow(conversation) {
    const { running, socket } = conversation;
    if (running.follower === socket) return;
    running.follower = socket;
    if (running.reply) this.#toFollower(conversation, { type: "delta", text: running.reply });
  }

  #toFollower({ running, socket }, message) {
    if (socket && running.follower === socket) this.#send(socket, { ...message, id: running.id });
  }

  #end(socket, code) {
    if (!socket) return;
    this.#send(socket, { type: "error", code, message: "" });
    socket.toClient.push("close");
    socket.ended = true;
    this.#detach(socket);
  }

  #detach(socket) {
    if (socket.conversation?.socket === socket) socket.conversation.socket = undefined;
  }

  #send(socket, message) {
    socket.toClient.push(JSON.stringify(message));
  }
}
