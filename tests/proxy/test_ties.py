"""What is predicted for a page that is tied, and what happens to its text."""

import asyncio
import inspect
import itertools

import pytest
from starlette.responses import JSONResponse, StreamingResponse

from earlyfill.wire.chat_completions import as_event
from tests.support.application import asking, said
from tests.support.servers import eventually
from tests.support.visitor import Visitor, tied, visitor

FIRST = "Who built this place?"


async def test_from_the_second_message_on_drafts_are_adopted(app):
    async with visitor(app, "ann") as ann:
        await ann.press_send(FIRST)
        assert not app.service.requests
        assert await ann.complete(FIRST) == "miss"
        assert [await ann.say(text) for text in ("yes", "yes", " Why?\n")] == ["draft"] * 3


async def test_a_box_that_is_emptied_only_after_the_reply_is_tied_then(app):
    async with visitor(app) as ann:
        await ann.report("input", text=FIRST)
        await ann.report("send")
        await ann.show(FIRST)
        await ann.complete(FIRST)
        await ann.report("emptied")
        assert await ann.say("Why?") == "draft"


async def test_a_client_that_hangs_up_at_the_end_of_the_stream_is_tied(app):
    async def events():
        yield as_event(
            {
                "choices": [
                    {
                        "delta": {"content": "Nobody knows who built it any more."},
                        "finish_reason": "stop",
                    }
                ]
            }
        )
        await asyncio.sleep(3600)

    async def answer(_body):
        return StreamingResponse(events())

    app.service.answer = answer
    async with visitor(app) as ann:
        await ann.press_send(FIRST)
        body = asking(FIRST, stream=True)
        async with app.http.stream("POST", "/v1/chat/completions", json=body) as streamed:
            await anext(streamed.aiter_bytes())
        await ann.show("Nobody knows who built it any more.")
        await eventually(lambda: tied(app))


@pytest.mark.parametrize("order", [*itertools.permutations(["title", "chat", "tags"])])
async def test_side_requests_that_quote_the_text_do_not_take_the_tie(app, order):
    async with visitor(app) as ann:
        await ann.press_send(FIRST)
        for kind in order:
            side = asking(f"Write the {kind} for: {FIRST}")
            await (ann.complete(FIRST) if kind == "chat" else app.complete(side))
        assert await ann.say("Why?") == "draft"


async def test_a_new_chat_is_tied_although_it_gets_an_address(app):
    async with visitor(app) as ann:
        await ann.press_send(FIRST)
        await ann.report("leave")
        await ann.complete(FIRST)
        assert await ann.say("Why?") == "draft"


@pytest.mark.parametrize("reports", [["leave"], ["send", "emptied", "leave"]])
async def test_a_switch_of_chats_drops_the_tie_and_the_draft(app, reports):
    async with visitor(app) as ann:
        await ann.say(FIRST)
        app.service.flowing.clear()
        await ann.report("input", text="Why?")
        await app.drafted("Why?")
        for each in reports:
            await ann.report(each)
        await eventually(lambda: not app.service.in_flight)
        app.service.flowing.set()
        await ann.open()
        assert await ann.say("For the other chat?") == "miss"
        assert "For the other chat?" not in app.drafts()
        assert await ann.say("And?") == "draft"


@pytest.mark.parametrize("ending", ["emptied by the user", "disconnected"])
async def test_unsent_text_is_dropped(app, ending):
    async with app.typing() as socket:
        ann = Visitor(app, socket, None)
        await ann.say(FIRST)
        app.service.flowing.clear()
        await ann.report("input", text="Why?")
        await app.drafted("Why?")
        await (socket.close() if ending == "disconnected" else ann.report("input", text=""))
        await eventually(lambda: not app.service.in_flight and not app.metric("channels"))


async def test_text_typed_during_a_reply_is_drafted_after_it(app):
    async with visitor(app) as ann:
        await ann.say(FIRST)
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
        for text in (f"{FIRST} ", "Why?\n", " How?", "When?"):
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
    texts = ["One question comes first?\n", "Two? ", " Three?\n\nFour?", "Five?\n", "Six?"]
    for user in ("ann", "bob"):
        async with visitor(app, user, editor=editor) as ann:
            outcomes = []
            for text in texts:
                await ann.press_send(text)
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
    usual, messages = app.service.answer, asking("What time is it in Lima?")["messages"]

    async def answer(body):
        calling = JSONResponse({"choices": [{"message": call, "finish_reason": "tool_calls"}]})
        return calling if len(body["messages"]) == 1 else await usual(body)

    app.service.answer = answer
    async with visitor(app) as ann:
        await ann.press_send("What time is it in Lima?")
        await app.complete({"messages": messages})
        messages += [call, {"role": "tool", "tool_call_id": "1", "content": "Noon."}]
        reply = said(await app.complete({"messages": messages}))
        messages += asking("", reply, "Why?")["messages"][1:]
        await ann.show(reply)
        await ann.press_send("Why?")
        assert (await app.complete({"messages": messages})).headers["x-earlyfill"] == "draft"
