"""The typing socket: which conversation it is tied to, and what is predicted for it."""

import asyncio
import inspect
import itertools
import json
from contextlib import asynccontextmanager

import pytest
from starlette.responses import JSONResponse, StreamingResponse

from benchmarks.service import reply_to
from earlyfill.wire.chat_completions import as_event
from tests.support.application import asking, said
from tests.support.servers import eventually


class Visitor:
    """A page with the tag, and the application's history of its chat."""

    def __init__(self, app, socket, user):
        self.app, self.socket, self.user, self.history = app, socket, user, []

    async def report(self, type, **fields):
        await self.socket.send(json.dumps({"type": type, **fields}))
        await (await self.socket.ping())
        for _ in range(20):  # the frame has arrived, and these turns of the loop act on it
            await asyncio.sleep(0)

    async def press_send(self, text, editor=False):
        await self.report("input", text=text)
        await self.report("send", editor=editor)
        await self.report("emptied")
        # Work on a burst of edits may be put off, so wait for it and not for a time.
        boxes = list(self.app.server.services.speculator._boxes)
        await eventually(lambda: not any(box._planner._waiting for box in boxes))
        await (await self.socket.ping())
        await eventually(lambda: not self.app.metric("queue_depth", kind="typing") or self.is_held)

    @property
    def is_held(self):
        return not self.app.service.flowing.is_set()

    async def complete(self, text, stored=None, **fields):
        body = asking(*self.history, text, **{"user": self.user, "stream": True, **fields})
        answer = await self.app.complete(body)
        assert said(answer) == reply_to(body)
        self.history += [text if stored is None else stored, said(answer)]
        return answer.headers["x-earlyfill"]

    async def say(self, text):
        await self.press_send(text)
        return await self.complete(text)


@asynccontextmanager
async def visitor(app, user=None):
    async with app.typing() as socket:
        yield Visitor(app, socket, user)
    assert [frame async for frame in socket] == []  # any would have come before the closing one


def tied(app):
    return app.metric("typing_sockets", state="tied")


async def test_from_the_second_message_on_drafts_are_adopted(app):
    async with visitor(app, "ann") as ann:
        await ann.press_send("Who are you?")
        assert not app.service.requests
        assert await ann.complete("Who are you?") == "miss"
        assert [await ann.say(text) for text in ("yes", "yes", " Why?\n")] == ["draft"] * 3


async def test_two_sockets_that_sent_the_same_text_are_both_left_untied(app):
    async with visitor(app, "ann") as ann, visitor(app, "bob") as bob:
        await ann.press_send("Hello there")
        await bob.press_send("Hello there")
        await ann.complete("Hello there")
        await bob.complete("Hello there")
        await bob.press_send("Bob's secret?")
        assert (tied(app), len(app.service.requests)) == (0, 2)


async def test_a_rival_that_reports_late_still_prevents_a_tie(app):
    async with visitor(app, "ann") as ann, visitor(app, "bob") as bob:
        app.service.flowing.clear()
        await ann.press_send("Hello there")
        asked = asyncio.create_task(bob.complete("Hello there"))
        await eventually(lambda: app.service.requests)
        await bob.press_send("Hello there")
        app.service.flowing.set()
        await asked
        assert not tied(app)


async def test_visitors_who_send_the_same_text_in_turn_each_get_their_own_chat(app):
    async with visitor(app, "ann") as ann, visitor(app, "bob") as bob:
        assert [await each.say("hi") for each in (ann, bob)] == ["miss"] * 2
        assert [await each.say("And?") for each in (ann, bob)] == ["draft"] * 2


async def test_neither_typing_nor_a_short_send_ties_a_socket_to_a_strangers_chat(app):
    async with visitor(app) as typist, visitor(app) as guesser:
        await typist.report("input", text="Is it a secret?")
        await guesser.press_send("a")
        await app.complete(asking("Is it a secret?", stream=True))
        assert not tied(app)


@pytest.mark.parametrize("later", [None, "How do I cook?"])
async def test_a_click_that_sent_nothing_ties_no_socket(app, later):
    async with visitor(app) as bob:
        await bob.report("input", text="How do I")
        await bob.report("send")
        if later:
            await bob.press_send(later)
        for text in ("How do I reset it?", "How do I"):
            await app.complete(asking(text, stream=True))
        assert not tied(app)


async def test_a_tied_socket_is_not_moved_to_another_users_chat(app):
    async with visitor(app, "bob") as bob:
        await bob.say("Who are you?")
        await bob.press_send("yes")
        await app.complete(asking("yes", user="ann"))
        assert [await bob.complete("yes"), await bob.say("Why?")] == ["draft"] * 2


async def test_a_box_that_is_emptied_only_after_the_reply_is_tied_then(app):
    async with visitor(app) as ann:
        await ann.report("input", text="Who are you?")
        await ann.report("send")
        await ann.complete("Who are you?")
        await ann.report("emptied")
        assert await ann.say("Why?") == "draft"


async def test_a_client_that_hangs_up_at_the_end_of_the_stream_is_tied(app):
    async def events():
        yield as_event({"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]})
        await asyncio.sleep(3600)

    async def answer(_body):
        return StreamingResponse(events())

    app.service.answer = answer
    async with visitor(app) as ann:
        await ann.press_send("hi")
        body = asking("hi", stream=True)
        async with app.http.stream("POST", "/v1/chat/completions", json=body) as streamed:
            await anext(streamed.aiter_bytes())
        await eventually(lambda: tied(app))


@pytest.mark.parametrize("order", [*itertools.permutations(["title", "chat", "tags"])])
async def test_side_requests_that_quote_the_text_do_not_take_the_tie(app, order):
    async with visitor(app) as ann:
        await ann.press_send("Who are you?")
        for kind in order:
            side = asking(f"Write the {kind} for: Who are you?")
            await (ann.complete("Who are you?") if kind == "chat" else app.complete(side))
        assert await ann.say("Why?") == "draft"


async def test_a_new_chat_keeps_its_tie_when_it_gets_an_address(app):
    async with visitor(app) as ann:
        await ann.say("Who are you?")
        await ann.report("moved")
        assert await ann.say("Why?") == "draft"
        await ann.report("moved")
        assert not tied(app)


@pytest.mark.parametrize("reports", [["leave"], ["send", "emptied", "moved"]])
async def test_a_switch_of_chats_drops_the_tie_and_the_draft(app, reports):
    async with visitor(app) as ann:
        await ann.say("Who are you?")
        app.service.flowing.clear()
        await ann.report("input", text="Why?")
        await app.drafted("Why?")
        for each in reports:
            await ann.report(each)
        await eventually(lambda: not app.service.in_flight)
        app.service.flowing.set()
        ann.history = []
        assert await ann.say("For the other chat?") == "miss"
        assert "For the other chat?" not in app.drafts()
        assert await ann.say("And?") == "draft"


@pytest.mark.parametrize("ending", ["emptied by the user", "disconnected"])
async def test_unsent_text_is_dropped(app, ending):
    async with app.typing() as socket:
        ann = Visitor(app, socket, None)
        await ann.say("Who are you?")
        app.service.flowing.clear()
        await ann.report("input", text="Why?")
        await app.drafted("Why?")
        await (socket.close() if ending == "disconnected" else ann.report("input", text=""))
        await eventually(lambda: not app.service.in_flight and not app.metric("channels"))


async def test_text_typed_during_a_reply_is_drafted_after_it(app):
    async with visitor(app) as ann:
        await ann.say("Who are you?")
        app.service.flowing.clear()
        await ann.press_send("And?")
        asked = asyncio.create_task(ann.complete("And?"))
        await eventually(lambda: not tied(app))
        await ann.report("input", text="Why?")
        app.service.flowing.set()
        await asked
        await app.drafted("Why?")
        assert await ann.say("Why?") == "draft"
    assert app.drafts().count("Why?") == 1


async def test_trimming_and_a_fixed_template_are_learnt(app):
    async with visitor(app) as ann:
        outcomes = []
        for text in ("Who are you? ", "Why?\n", " How?", "When?"):
            await ann.press_send(text)
            outcomes.append(await ann.complete(f"Question: {text.strip()} Answer briefly."))
    assert outcomes[2:] == ["draft"] * 2  # it takes a turn to see what stays in the history


@pytest.mark.parametrize(
    ("send", "store", "editor"),
    [
        (str, str, False),
        (str, inspect.cleandoc, False),
        (str.strip, str, False),
        (lambda text: text.replace("\n\n", "\n").strip(), str, True),
        (str, str, True),
    ],
)
async def test_a_respelling_is_learnt_and_serves_the_next_visitor(app, send, store, editor):
    texts = ["One?\n", "Two? ", " Three?\n\nFour?", "Five?\n", "Six?"]
    for _ in range(2):
        async with visitor(app) as ann:
            outcomes = []
            for text in texts:
                await ann.press_send(text, editor)
                outcomes.append(await ann.complete(send(text), stored=store(send(text))))
    assert outcomes[1:] == ["draft"] * 4


async def test_where_the_last_message_is_rewritten_only_the_history_is_warmed(app):
    passage = "A passage that is worth caching. " * 10
    async with visitor(app) as ann:
        for turn in range(6):
            app.service.requests.clear()
            await ann.press_send(text := f"Is this question {turn}?")
            assert await ann.complete(f"{passage}[10:0{turn}] {text}", stored=text) != "draft"
        warm_up, sent = app.service.requests
        assert warm_up["max_tokens"] == 1
        assert warm_up["messages"] == [
            *sent["messages"][:-1],
            *asking(f"{passage}[10:0")["messages"],
        ]
        assert [await ann.say(text) for text in ("a?", "b?", "c?")][-1] == "draft"


async def test_where_the_system_prompt_keeps_changing_nothing_is_sent_early(app):
    async with visitor(app) as ann:
        for turn in range(5):
            app.service.requests.clear()
            await ann.press_send(text := f"Is this question {turn}?")
            system = {"role": "system", "content": f"It is 10:0{turn}."}
            messages = [system, *asking(*ann.history, text)["messages"]]
            await ann.complete(text, messages=messages)
    assert len(app.service.requests) == 1
    assert app.metric("misses_total", field="messages.system") == 2


async def test_a_tie_follows_the_applications_tool_calls(app):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    usual, messages = app.service.answer, asking("What time is it?")["messages"]

    async def answer(body):
        calling = JSONResponse({"choices": [{"message": call, "finish_reason": "tool_calls"}]})
        return calling if len(body["messages"]) == 1 else await usual(body)

    app.service.answer = answer
    async with visitor(app) as ann:
        await ann.press_send("What time is it?")
        await app.complete({"messages": messages})
        messages += [call, {"role": "tool", "tool_call_id": "1", "content": "Noon."}]
        reply = said(await app.complete({"messages": messages}))
        messages += asking("", reply, "Why?")["messages"][1:]
        await ann.press_send("Why?")
        assert (await app.complete({"messages": messages})).headers["x-earlyfill"] == "draft"
