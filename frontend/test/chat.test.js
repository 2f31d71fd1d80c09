/**
 * Seeded runs of the headless client through delayed frames, drafts that are sent ahead, reloads,
 * drops, refusals, edits and changes of user.
 */

import assert from "node:assert/strict";
import { mock, test } from "node:test";
import { Chat, splitFiles } from "../src/index.ts";
import { Server } from "./server.js";

const SEEDS = Number(process.env.SEEDS ?? 300);
const STEPS = 250;
const words = (value) => JSON.stringify(value ?? "").match(/(ann|bob)\d+x/g) ?? [];

/** A tab, its user, and what must hold of them. Every word is typed once, and names its user. */
class Run {
  user = "ann";
  typed = [];
  /** Words that have reached the store, or that their user gave up. */
  accounted = new Set();
  seenTurns = new Set();
  /** Sessions whose edits their user gave up, by asking for a delete. */
  deleted = new Set();
  storage = new Map();
  shares = true;
  /** How often a submit has shown a draft at once, and how often the page took text back. */
  draftsShown = 0;
  withdrawals = 0;
  wordsInPrivate = new Set();

  constructor(seed) {
    let state = seed * 7919 + 1;
    Math.random = () => {
      state = (state * 48271) % 2147483647;
      return state / 2147483647;
    };
    this.needsToken = seed % 3 > 0;
    this.server = new Server({ needsToken: this.needsToken, canList: seed % 3 === 2 });
    this.server.onFrame = (frame, user) => this.checkFrame(frame, user);
    this.server.onStore = (turn, erased) => this.checkStore(turn, erased);
    globalThis.sessionStorage = {
      getItem: (key) => this.storage.get(key) ?? null,
      setItem: (key, value) => this.storage.set(key, value),
      removeItem: (key) => this.storage.delete(key),
    };
    this.load();
  }

  load() {
    const getToken = () => (this.needsToken ? this.user : undefined);
    this.chat = new Chat({ url: "ws://test", getToken, storageKey: "k", shareTyping: this.shares });
    this.waitingFor = new Set();
    this.isNamed = false;
    this.beforeNamed = [];
    this.chat.on("ready", () => {
      this.isNamed = true;
      this.isSwitching = false;
    });
    this.chat.on("change", () => this.checkPage());
    this.checkPage();
  }

  checkPage() {
    const { box, attachments, turns } = this.chat;
    if (this.isSwitching) return;
    for (const { id } of turns) this.seenTurns.add(id);
    for (const word of words([box, attachments, turns]))
      assert.ok(word.startsWith(this.user), word);
    const last = turns.at(-1);
    if (last?.id === this.last?.id && !last?.reply.startsWith(this.last?.reply)) {
      this.withdrawals += Boolean(last);
    }
    this.last = last;
    if (!last?.reply || last.reply.startsWith("more") || this.chat.state !== "ready") return;
    const isUnconfirmed = !this.server.hasWritten(last.id, last.reply);
    if (isUnconfirmed)
      assert.equal(last.reply.slice(0, 8), Server.mark(last.text, turns.slice(0, -1)));
  }

  submit() {
    const wasBusy = this.chat.busy;
    this.awaiting(this.chat.submit());
    if (!wasBusy && this.chat.busy && this.chat.turns.at(-1).reply) this.draftsShown++;
  }

  checkFrame(frame, user = "ann") {
    for (const word of words(frame)) {
      assert.ok(word.startsWith(user), `${word} was sent as ${user}`);
      assert.ok(frame.type !== "input" || !this.wordsInPrivate.has(word), `${word} was private`);
      if (frame.type === "submit") this.wordsInPrivate.delete(word);
    }
  }

  checkStore(turn, erased) {
    this.account(turn.text);
    for (const { id } of erased) assert.ok(this.seenTurns.has(id), `${id} was erased unseen`);
    // Unless the stop was for text that a lost attempt had shown.
    assert.ok(!erased.length || turn.reply || this.stoppedWithText, "nothing replaced a turn");
  }

  account(value) {
    for (const word of words(value)) this.accounted.add(word);
  }

  word() {
    const word = `${this.user}${this.typed.length}x`;
    this.typed.push(word);
    if (!this.shares) this.wordsInPrivate.add(word);
    else
      for (const each of words([this.chat.box, this.chat.attachments]))
        this.wordsInPrivate.delete(each);
    if (!this.isNamed) this.beforeNamed.push(word);
    return word;
  }

  awaiting(promise) {
    const { waitingFor } = this;
    const settled = () => waitingFor.delete(promise);
    waitingFor.add(promise);
    promise.then(settled, settled);
    return promise;
  }

  /** From then on, a message that is left is as safe as the network is. */
  giveUpReply() {
    if (this.chat.busy) this.account(this.chat.turns.at(-1).text);
  }

  /** Edits stay behind with their conversation, and are not lost. */
  leave(session) {
    const edits = JSON.parse(this.storage.get("k")).box.filter(({ replaces }) => replaces);
    this.giveUpReply();
    if (session === undefined) this.chat.newChat();
    else if (session === this.chat.session) return;
    else this.chat.open(session);
    assert.equal(this.chat.editing, undefined);
    for (const word of words(this.chat.box)) assert.ok(!words(edits).includes(word), word);
  }

  edits() {
    const { box, setAside, session } = JSON.parse(this.storage.get("k"));
    return [...box.map((each) => ({ ...each, session })), ...setAside].filter((e) => e.replaces);
  }

  reload() {
    const saved = new Map(this.storage);
    const old = this.chat;
    // Behind another user's text that waits for its owner, nobody can say whose these are.
    if (!this.isNamed && this.hasChangedUser) this.account(this.beforeNamed);
    old.close();
    this.storage = saved;
  }

  changeUser() {
    this.account(this.typed);
    this.hasChangedUser = true;
    if (this.needsToken) this.user = this.user === "ann" ? "bob" : "ann";
  }

  get running() {
    return [...this.server.conversations.values()].filter(({ running }) => running);
  }

  async settle() {
    this.server.expired = false;
    this.chat.reconnect();
    for (let round = 0; round < 60; round++) {
      for (const socket of [...this.server.sockets]) this.server.move(socket);
      for (const each of this.running) if (round % 5 === 4) ACTIONS.finish[1](this, each);
      mock.timers.tick(300);
      await new Promise(setImmediate);
    }
  }
}

const pick = (items) => items[Math.floor(Math.random() * items.length)];

// Each has its weight.
const ACTIONS = {
  move: [
    60,
    ({ server }) => {
      const socket = pick(server.sockets);
      if (socket) server.move(socket, { up: Math.random() < 0.8, down: Math.random() < 0.8 });
    },
  ],
  wait: [8, () => mock.timers.tick(pick([50, 50, 1000]))],
  write: [6, ({ server, running }) => running[0] && server.write(pick(running))],
  finish: [
    6,
    ({ server, running }, conversation = pick(running)) => {
      if (!conversation) return;
      server.write(conversation);
      server.finish(conversation);
    },
  ],
  fail: [2, ({ server, running }) => running[0] && server.fail(pick(running))],
  drop: [2, ({ server }) => server.sockets[0] && server.drop(pick(server.sockets))],
  expire: [1, ({ server }) => Object.assign(server, { expired: Math.random() < 0.4 })],
  elsewhere: [
    1,
    ({ server, chat }) => {
      const conversation = server.conversations.get(chat.session);
      if (conversation) server.goOnElsewhere(conversation);
    },
  ],
  type: [10, (run) => run.chat.input(`${run.chat.box} ${run.word()}`.trim())],
  attach: [1, (run) => run.chat.box.length < 99 && attachIfItFits(run)],
  draft: [
    8,
    ({ server }) => {
      const socket = pick(server.sockets);
      if (socket) server.draft(socket, pick([0, 1, 2, 3]), pick(["", "", "?"]), pick([1, 2]));
    },
  ],
  dropDrafts: [2, ({ server }) => server.sockets[0] && server.dropDrafts(pick(server.sockets))],
  refuse: [1, ({ server }) => Object.assign(server, { refusesNext: true })],
  // A pause that is long enough for a draft to arrive, and often a submit after it.
  pause: [
    4,
    (run) => {
      const { server } = run;
      const deliver = () => {
        for (let at = 0; at < 8; at++) for (const each of [...server.sockets]) server.move(each);
      };
      for (const each of run.running) ACTIONS.finish[1](run, each);
      deliver();
      ACTIONS.type[1](run);
      mock.timers.tick(50);
      deliver();
      for (const each of server.sockets) server.draft(each, 0, pick(["", "", "?"]), 2);
      deliver();
      if (Math.random() < 0.3) for (const each of server.sockets) server.dropDrafts(each);
      if (Math.random() < 0.6) run.submit();
    },
  ],
  submit: [6, (run) => run.submit()],
  resend: [2, (run) => run.awaiting(run.chat.resend())],
  retry: [2, (run) => run.awaiting(run.chat.retry(pick(run.chat.turns)?.id))],
  edit: [3, ({ chat }) => chat.turns[0]?.reason && !chat.busy && chat.edit(pick(chat.turns).id)],
  escape: [1, ({ chat }) => chat.setEditAside()],
  cancelEdit: [
    1,
    (run) => {
      if (run.chat.editing) run.account([run.chat.box, run.chat.attachments]);
      run.chat.edit();
    },
  ],
  stop: [
    2,
    (run) => {
      run.stoppedWithText ||= run.chat.busy && Boolean(run.chat.turns.at(-1).reply);
      run.chat.cancel();
    },
  ],
  reconnect: [2, ({ chat }) => chat.state === "closed" && chat.reconnect()],
  share: [
    1,
    (run) => {
      run.shares = run.chat.shareTyping = !run.shares;
    },
  ],
  newChat: [0.5, (run) => run.leave()],
  reopen: [
    1,
    (run) => {
      const { chat, user } = run;
      run.awaiting(chat.list()).then(
        (listed) => {
          if (chat !== run.chat || user !== run.user || !listed.length) return;
          for (const word of words(listed)) assert.ok(word.startsWith(user), word);
          run.leave(pick(listed).session);
        },
        () => {},
      );
    },
  ],
  delete: [
    0.5,
    (run) => {
      const { session } = run.chat;
      const isOurs = run.server.conversations.get(session)?.user === run.user || !run.needsToken;
      const { user } = run;
      run.giveUpReply();
      run.deleted.add(session);
      run.awaiting(run.chat.delete()).then(
        () => assert.ok(!(isOurs && user === run.user && run.server.conversations.has(session))),
        () => {},
      );
    },
  ],
  reload: [
    2,
    (run) => {
      run.reload();
      if (run.needsToken && Math.random() < 0.3) run.changeUser();
      run.load();
    },
  ],
  anotherToken: [
    0.5,
    (run) => {
      if (!run.needsToken || run.chat.state !== "ready") return;
      run.chat.close();
      run.changeUser();
      run.server.expired = false;
      run.isSwitching = true; // the page can't know until the server says
      run.chat.reconnect();
      return run.settle();
    },
  ],
  signOut: [
    0.3,
    (run) => {
      run.chat.signOut();
      assert.deepEqual(words([...run.storage.values()]), []);
      run.isNamed = false;
      run.changeUser();
    },
  ],
};

function attachIfItFits(run) {
  const word = run.word();
  try {
    run.chat.attach("notes.txt", `\`\`\`\n${word}\r\n`);
  } catch {
    run.account(word);
  }
}

function anyAction() {
  const all = Object.values(ACTIONS);
  let left = Math.random() * all.reduce((sum, [weight]) => sum + weight, 0);
  return all.find(([weight]) => {
    left -= weight;
    return left < 0;
  })[1];
}

test("nothing leaks, nothing is lost, and the page ends equal to the store", async (context) => {
  mock.timers.enable({ apis: ["setTimeout"] });
  mock.method(performance, "now", () => 0);
  let [stored, draftsShown, withdrawals] = [0, 0, 0];
  for (let seed = 0; seed < SEEDS; seed++) {
    // What a listener throws would not reach this test.
    const thrown = [];
    const run = new Run(seed);
    const { checkPage } = run;
    run.checkPage = () => {
      try {
        checkPage.call(run);
      } catch (error) {
        thrown.push(error);
      }
    };
    try {
      for (let step = 0; step < STEPS; step++) {
        const acting = anyAction();
        if (acting === ACTIONS.anotherToken[1]) await acting(run);
        else acting(run);
        run.account(run.edits().filter(({ session }) => run.deleted.has(session)));
        assert.ok(!(run.chat.state === "closed" && run.chat.busy), "a message waits for ever");
        await new Promise(setImmediate);
      }
      await run.settle();
      assert.deepEqual(thrown, []);
      const { chat, server } = run;
      const shown = chat.turns.map(({ id, text, reply, reason }) => ({ id, text, reply, reason }));
      assert.deepEqual(shown, server.conversations.get(chat.session).turns);
      assert.deepEqual([chat.state, chat.busy, run.waitingFor.size], ["ready", false, 0]);
      stored += shown.length;
      draftsShown += run.draftsShown;
      withdrawals += run.withdrawals;
      for (; chat.editing; chat.edit()) run.account([chat.box, chat.attachments]);
      run.account([chat.box, chat.attachments, run.edits()]);
      const lost = run.typed.filter((word) => !run.accounted.has(word));
      assert.deepEqual(lost, []);
      chat.close();
    } catch (error) {
      context.diagnostic(`seed ${seed}`);
      throw error;
    }
  }
  assert.ok(stored > SEEDS, "too few turns were stored for these runs to show anything");
  context.diagnostic(`${draftsShown} drafts were shown, and ${withdrawals} texts withdrawn`);
  assert.ok(draftsShown > SEEDS / 2 && withdrawals > SEEDS / 10, "too few drafts were tried");
});

test("a message splits back into its files and its text, whatever they hold", () => {
  new Server({});
  const pieces = ["```", "````", "\n", "\n\n", "File: x", "a"];
  const anyText = () => Array.from({ length: 8 }, () => pick(pieces)).join("");
  for (let round = 0; round < 500; round++) {
    const chat = new Chat({ url: "ws://test" });
    const files = [anyText(), anyText()].map((text, at) => ({ name: `${at}.md`, text }));
    for (const { name, text } of files) chat.attach(name, text);
    chat.input("why?");
    chat.submit();
    assert.deepEqual(splitFiles(chat.turns[0].text), { files, text: "why?" });
    chat.close();
  }
});
