"""Guesses, undone edits and the cap on requests, in front of a service on a real socket."""

import asyncio
import random

import pytest
from starlette.responses import StreamingResponse

from earlyfill import Ending
from tests.support.scripted import chunk, scripted, stream
from tests.support.servers import ask, eventually, serve


class Service:
    """Echoes each message, once the test lets it."""

    def __init__(self, engine):
        self.engine, self.running, self.may_answer = engine, [], asyncio.Event()
        engine.answer = lambda body: StreamingResponse(self._echo(body["messages"][-1]["content"]))
        self.may_answer.set()

    async def _echo(self, text):
        self.running.append(text)
        try:
            yield ": started\n\n"
            await self.may_answer.wait()
            async for event in stream(text, chunk("stop")).body_iterator:
                yield event
        finally:
            self.running.remove(text)

    def serve(self, predictor=None, **settings):
        url = [self.engine.url]
        hooks = {"predictor": predictor}
        return serve(
            "small", hooks=hooks, backend="openai", backend_url=url, mode="draft", **settings
        )

    async def hold(self, server):
        await server.services.backend.is_ready()
        self.may_answer.clear()
        self.engine.requests.clear()


@pytest.fixture
async def service():
    async with scripted() as engine:
        yield Service(engine)


async def three_marks(_request, typing):
    return [Ending("?", 0.4), Ending(".", 0.3), Ending("!", 0.25)] * (typing.text == "so")


@pytest.mark.parametrize(
    ("settings", "drafted"),
    [
        ({}, ["so!", "so.", "so?"]),
        ({"backend_slots": 3}, ["so.", "so?"]),
        ({"backend_slots": 1}, ["so?"]),
        ({"draft_requests": 2, "draft_budget": 10}, ["so.", "so?"]),
    ],
)
async def test_endings_go_out_in_parallel_as_far_as_there_is_room(service, settings, drafted):
    settings = {"draft_requests": 20, **settings}
    async with service.serve(three_marks, **settings) as server, server.connect() as chat:
        await service.hold(server)
        await chat.input("so")
        await eventually(lambda: sorted(service.running) == drafted)
        await chat.input("so?")
        await eventually(lambda: service.running == ["so?"])
        service.may_answer.set()
        done = await ask(chat, "so?")
    assert (done.text, done.stats.adoption) == ("so?", "whole")
    assert sorted(service.engine.texts()) == drafted


async def test_parallel_drafts_give_their_slots_to_replies(service):
    async with (
        service.serve(three_marks, backend_slots=3, draft_requests=20) as server,
        server.connect() as typist,
        server.connect() as first,
        server.connect() as second,
    ):
        await service.hold(server)
        await typist.input("so")
        await eventually(lambda: len(service.running) == 2)
        replies = [await first.submit("one"), await second.submit("two")]
        await eventually(lambda: sorted(service.running) == ["one", "two"])
        service.may_answer.set()
        assert [(await each.done()).text for each in replies] == ["one", "two"]


@pytest.mark.parametrize("slots", [1, 8])
@pytest.mark.parametrize("edited", ["Why not?x", "Why not"])
@pytest.mark.parametrize("has_ended", [False, True])
async def test_a_draft_survives_an_edit_that_is_undone(service, slots, edited, has_ended):
    async def as_typed(_request, typing):
        return [Ending("", 0.9)] * typing.text.endswith("?")

    async with service.serve(as_typed, backend_slots=slots) as server, server.connect() as chat:
        await service.hold(server)
        await chat.input("Why not?")
        await eventually(lambda: service.running)
        if has_ended:
            service.may_answer.set()
            await eventually(lambda: not service.running)
        for text in (edited, "Why not?"):
            await chat.input(text)
            await asyncio.sleep(0.1)
        service.may_answer.set()
        assert (await ask(chat, "Why not?")).stats.adoption == "whole"
    assert service.engine.texts() == ["Why not?"]


@pytest.mark.parametrize("edited", ["Why not? ", "Something else "])
async def test_a_draft_ends_after_an_edit_that_stays(service, edited):
    async with service.serve() as server, server.connect() as chat:
        await service.hold(server)
        await chat.input("Why not?")
        await eventually(lambda: service.running)
        await chat.input(edited)
        await eventually(lambda: "Why not?" not in service.running)
        service.may_answer.set()
        assert (await ask(chat, edited)).text == edited


@pytest.mark.parametrize("cap", [0, 0.5, 2])
async def test_the_service_never_gets_more_extra_requests_than_the_cap(service, cap):
    async def always_sure(_request, _typing):
        return [Ending("", 0.99), Ending("?", 0.99)]

    rng, messages = random.Random(0), 6
    async with service.serve(always_sure, draft_requests=cap) as server:
        await service.hold(server)
        service.may_answer.set()
        for sent in range(1, messages + 1):
            async with server.connect() as chat:
                for _ in range(4):
                    await chat.input(f"{rng.random()}")
                    await asyncio.sleep(0.07)
                await ask(chat, "other")
            assert len(service.engine.requests) - sent <= cap * sent
    assert len(service.engine.requests) - messages >= cap * messages / 2


async def test_with_one_slot_a_pause_gives_up_the_guess_for_the_text_as_typed(service):
    async def predictor(_request, _typing):
        return [Ending("?", 0.9), Ending("", 0.05)]

    async with service.serve(predictor, backend_slots=1) as server, server.connect() as chat:
        await service.hold(server)
        await chat.input("so")
        await eventually(lambda: service.running == ["so"])
    assert service.engine.texts() == ["so?", "so"]


async def test_a_guess_survives_in_a_conversation_that_has_lost_its_oldest_turns(service):
    settings = {"context_tokens": 200, "max_tokens": 20, "backend_slots": 1}
    async with service.serve(three_marks, **settings) as server, server.connect() as chat:
        for _ in range(5):
            await ask(chat, "many words " * 10)
        for _ in range(50):  # or the service would seem too fast to guess for
            server.services.speculator.budget.first_texts.append(0.6)
        await service.hold(server)
        await chat.input("so")
        await eventually(lambda: service.running)
        await chat.input("so?")
        await asyncio.sleep(0.1)
        service.may_answer.set()
        assert (await ask(chat, "so?")).stats.adoption == "whole"
    (request,) = service.engine.requests
    assert len(request["messages"]) < 11
