import asyncio
import gc
import time
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from earlyfill import EarlyfillError, Message, Request, User
from earlyfill.chat.registry import ConversationRegistry
from earlyfill.chat.socket.chat import Chat
from earlyfill.core import Image, Sampling, Tool
from earlyfill.predictors.interface import Ending
from earlyfill.protocol import Done, Hello, Input, Status, Submit
from tests.support.boxes import box_on, type_in
from tests.support.servers import eventually, serve, serve_function
from tests.support.stand_in import stand_in

ASKED = Request.asking("why?", "Be brief.", sampling=Sampling(4), user=User("ann"))


async def adoption(box, request):
    return [each async for each in box.commit(request)][-1].usage.adoption


async def echo(request):
    yield request.messages[-1].text[::-1]


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"messages": Request.asking("why?").messages},
        {"messages": (ASKED.messages[0], Message("user", [Image("a"), *ASKED.messages[1].parts]))},
        {"sampling": Sampling(5)},
        {"sampling": Sampling(4, seed=1)},
        {"tools": (Tool("refund"),)},
        {"response_format": "{}"},
        {"reply_prefix": " "},
        {"user": User("bob")},
        {"user": User("ann", tenant="another")},
        {"conversation": "another"},
    ],
    ids=lambda change: next(iter(change), "nothing"),
)
async def test_a_draft_is_adopted_once_and_only_by_an_equal_request(change):
    async with serve_function(echo) as server:
        with box_on(server) as box:
            type_in(box, ASKED)
            await eventually(box.drafts.held)
            request = replace(ASKED, **change)
            assert await adoption(box, request) == ("none" if change else "whole")
            assert (box.drafts.held(), await adoption(box, request)) == ([], "none")


async def test_another_predictor_can_guess_an_ending_for_any_backend():
    calls = []

    async def agent(request):
        calls.append(request.messages[-1].text)
        yield "Because."

    async def predictor(_request, typing):
        return [Ending("why?".removeprefix(typing.text), 0.9)]

    async with serve_function(agent) as server:
        with box_on(server, predictor=predictor) as box:
            type_in(box, ASKED.with_last_text("wh"))
            await eventually(lambda: calls)
            type_in(box, ASKED)
            await asyncio.sleep(0.05)
            assert await adoption(box, ASKED) == "whole"
    assert calls == ["why?"]


async def test_the_embedded_engine_refuses_what_it_cannot_do(server):
    with box_on(server) as box, pytest.raises(EarlyfillError, match="no images"):
        await adoption(box, replace(ASKED, messages=(Message("user", [Image("a")]),)))


async def test_closing_at_any_step_of_a_commit_leaves_no_cache(server):
    empty = server.metric("cache_bytes")
    for steps in range(8):
        with box_on(server) as box:
            await box.session.tokenize(ASKED, urgent=True)
            reading = asyncio.create_task(adoption(box, ASKED))
            for _ in range(steps):
                await asyncio.sleep(0)
            reading.cancel()
        for _ in range(8):
            await asyncio.sleep(0)
            time.sleep(0.02)  # noqa: ASYNC251 - the engine's thread runs between any two steps
        await eventually(lambda: server.metric("cache_bytes") == empty)


def any_string_holds(*halves):
    """In the whole process. The word comes in halves, so that this test's own code lacks it."""
    gc.collect()
    seen, left = set(), gc.get_objects()
    while left:
        for each in gc.get_referents(left.pop()):
            if type(each) is str:
                if halves[0] in each and "".join(halves) in each:
                    return True
            elif type(each) in (dict, tuple) and not gc.is_tracked(each) and id(each) not in seen:
                seen.add(id(each))
                left.append(each)
    return False


@pytest.mark.parametrize("ending", ["emptied", "emptied in overload", "left", "other text"])
@pytest.mark.parametrize("backend", ["embedded", "function", "remote"])
async def test_unsent_text_leaves_the_servers_memory(tiny, backend, ending, monkeypatch):
    async def context(_event):
        return "the universe"

    secret, received, hooks = ("xylo", f"phone{time.time_ns()}"), [], {"context": context}
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(stand_in())
        serving = {
            "embedded": lambda: serve(tiny, hooks=hooks, max_tokens=4),
            "function": lambda: serve_function(echo, hooks),
            "remote": lambda: serve(
                "stand-in", hooks=hooks, backend="sglang", backend_url=[engine.url], max_tokens=4
            ),
        }
        server = await stack.enter_async_context(serving[backend]())
        registry = ConversationRegistry(server.services)
        stack.push_async_callback(registry.close)
        chat = Chat(registry, received.append, Hello(protocol=1), None, None)
        await chat.join()
        chat.edit(Input(text="".join(secret) + "?"))
        await eventually(lambda: type(received[-1]) is Status and received[-1].drafted_tokens)
        assert any_string_holds(*secret)

        if ending == "emptied in overload":
            monkeypatch.setattr("earlyfill.speculation.box.TextBox.declines", bool)
        if ending == "left":
            chat.leave()
        elif ending == "other text":
            chat.submit(Submit(id="1", text="why"))
            await eventually(lambda: type(received[-1]) is Done)
        else:
            chat.edit(Input(text=""))
        await asyncio.sleep(0.2)
        await eventually(lambda: not engine.in_flight)
        engine.requests, engine.cached = [], []
        assert not any_string_holds(*secret)


async def test_a_commit_ends_if_its_box_is_closed_before_the_backend_has_begun():
    async def read(box):
        return [each async for each in box.commit(ASKED)]

    async with serve_function(echo) as server:
        with box_on(server) as box:
            reading = asyncio.create_task(read(box))
            await asyncio.sleep(0)
        assert await asyncio.wait_for(reading, 30) == []
