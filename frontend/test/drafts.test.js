/** Drafts that are sent ahead, in the cases that seeded runs seldom reach. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { Chat } from "../src/index.ts";
import { Server } from "./server.js";

/** A chat with one stored turn, and "why?" in its box. */
async function begin(context, { editing = false, drafts } = {}) {
  context.mock.timers.enable({ apis: ["setTimeout"] });
  const server = new Server({});
  const chat = new Chat({ url: "ws://test", drafts });
  context.after(() => chat.close());
  async function deliver(moving) {
    context.mock.timers.tick(50);
    for (let round = 0; round < 5; round++) {
      for (const socket of [...server.sockets]) server.move(socket, moving);
      await new Promise(setImmediate);
    }
  }
  await deliver();
  const conversation = server.conversations.get(chat.session);
  chat.submit("first");
  await deliver();
  server.write(conversation);
  server.finish(conversation);
  await deliver();
  if (editing) chat.edit(chat.turns[0].id);
  chat.input("why?");
  await deliver();
  const draft = () => server.draft(server.sockets[0], 0, "", 1);
  return { server, chat, conversation, deliver, draft, shown: () => chat.turns.at(-1).reply };
}

test("a draft that was on its way at the submit is shown when it arrives", async (context) => {
  const { chat, deliver, draft, shown } = await begin(context);
  draft();
  chat.submit();
  assert.equal(shown(), "");
  await deliver({ up: false });
  assert.notEqual(shown(), "");
});

test("a draft for a new message is not shown for an edit with its text", async (context) => {
  const { chat, deliver, draft, shown } = await begin(context);
  draft();
  await deliver();
  chat.edit(chat.turns[0].id);
  chat.input("why?");
  chat.submit();
  assert.equal(shown(), "");
});

test("a draft after another history is not shown", async (context) => {
  const { chat, conversation, deliver, draft, shown } = await begin(context);
  conversation.turns.push({ id: "unseen" });
  draft();
  await deliver();
  chat.submit();
  assert.equal(shown(), "");
});

test("a draft is withdrawn if its submit never reached the server", async (context) => {
  const { server, chat, deliver, draft, shown } = await begin(context);
  draft();
  await deliver();
  chat.submit();
  assert.notEqual(shown(), "");
  server.drop(server.sockets[0]);
  chat.reconnect();
  await deliver();
  assert.equal(shown(), "");
});

test("stopping an edit that shows only a draft keeps the old turn", async (context) => {
  const { chat, conversation, deliver, draft } = await begin(context, { editing: true });
  draft();
  await deliver();
  chat.submit();
  chat.cancel();
  await deliver();
  assert.equal(conversation.turns[0].text, "first");
});

test("a client can decline drafts", async (context) => {
  const { chat, deliver, draft, shown } = await begin(context, { drafts: false });
  draft();
  await deliver();
  chat.submit();
  assert.equal(shown(), "");
});
