"""Whatever a client does, the requests to a service that bills stay within the cap."""

import asyncio
import itertools
import random

import pytest
from starlette.responses import StreamingResponse

from earlyfill import Ending
from tests.proxy.test_ties import visitor
from tests.support.application import asking, in_front_of_a_service
from tests.support.servers import ask, eventually

CLOCK = itertools.count()
LONG = "hi", "A long reply. " * 1500


def with_system(body, at, text):
    body["messages"].insert(at, {"role": "system", "content": text})
    return body


SHAPES = {
    "plain": lambda text: asking(text),
    "a system message last": lambda text: with_system(asking(text), 1, "Be brief."),
    "a template": lambda text: asking(*LONG, f"Question: {text} Answer briefly."),
    "a clock": lambda text: with_system(asking(*LONG, text), 0, f"It is {next(CLOCK)}."),
    "passages": lambda text: asking(f"{next(CLOCK)} {'A passage. ' * 40}{text}"),
    "a changing field": lambda text: asking(text, metadata={"at": next(CLOCK)}),
}


@pytest.fixture(autouse=True)
def _no_pacing(monkeypatch):
    """Every key is worked on, and drafted at once, however fast the test and its service are."""
    monkeypatch.setattr("earlyfill.speculation.policy._LEAST_SECONDS", 10)
    monkeypatch.setattr("earlyfill.speculation.planner.PACE_UPDATES", 1000)


async def eager(_request, _typing):
    return [Ending("", 0.999), Ending("?", 0.999)]


def service(**settings):
    return in_front_of_a_service(hooks={"predictor": eager}, hints_per_second=1000, **settings)


@pytest.mark.parametrize(("mode", "cap"), [("draft", 3), ("prefill", 3), ("draft", 0)])
async def test_no_shape_of_request_gets_past_the_cap(mode, cap):
    rng, costs = random.Random(0), []
    async with service(mode=mode, draft_requests=cap) as app:
        for shape in rng.sample([*SHAPES.values()] * 4, 24):
            before, channel = len(app.service.requests), rng.choice([None, "a", "b"])
            for length in range(rng.choice([1, 8])):
                await app.hint(shape(text := "word " * 60 * length + "why?"), channel)
                await asyncio.sleep(0.005)
                await eventually(lambda: not app.metric("queue_depth", kind="typing"))
            await app.complete(shape(text))
            await app.withdraw(channel)
            costs.append(len(app.service.requests) - before - 1)
    assert max(costs) <= (cap and cap + 1)
    assert max(sum(costs[at : at + 20]) for at in range(5)) <= 20 * cap
    assert sum(costs) >= 8 * cap


async def test_reconnecting_renews_nothing_but_a_sent_message_does():
    async with service(model="small") as app:
        for visit in range(10):
            async with app.server.connect() as chat:
                for key in range(4):
                    await chat.input(f"{visit} {key}")
                    await asyncio.sleep(0.02)
            await eventually(lambda: not app.metric("connections"))
        assert app.metric("extra_requests_total", kind="draft") == 3
        async with app.server.connect() as chat:
            await ask(chat, "sent")
            await chat.input("why?")
            await eventually(lambda: chat.status.drafted_tokens)


async def test_a_page_with_the_tag_gets_one_messages_worth():
    async with service() as app, visitor(app) as page:
        page.history = list(LONG)
        await page.say("Who built this place?")
        for key in range(60):
            await page.report("input", text="" if key % 7 == 6 else f"{key} " * 100)
            await asyncio.sleep(0.005)
    assert 1 < len(app.service.requests) <= 1 + 3


async def test_half_of_a_rate_limit_is_left_to_real_messages():
    async with service(draft_requests=50) as app:
        usual, limit = app.service.answer, 10

        async def answer(body):
            response, left = await usual(body), limit - len(app.service.requests)
            response.headers["x-ratelimit-limit-requests"] = str(limit)
            response.headers["x-ratelimit-remaining-requests"] = str(left)
            return response

        app.service.answer = answer
        for key in range(30):
            await app.hint(asking(f"{key} is it?"))
            await eventually(lambda: not app.metric("queue_depth", kind="typing"))
        assert app.metric("shed_total", reason="load")
        assert len(app.service.requests) < limit


@pytest.mark.parametrize("backend", ["openai", "vllm"])
async def test_a_submit_never_waits_for_a_warm_up_where_the_cache_is_shared(backend):
    async with (
        in_front_of_a_service(backend=backend, mode="prefill", model="small") as app,
        app.server.connect() as chat,
    ):
        app.service.flowing.clear()
        await chat.input("word " * 100)
        await eventually(lambda: app.service.in_flight)
        reply = await chat.submit("sent")
        async with asyncio.timeout(8):  # a wait for the warm-up would last ten seconds
            await eventually(lambda: app.service.requests[-1]["messages"][-1]["content"] == "sent")
        app.service.flowing.set()
        await reply.done()


@pytest.mark.parametrize("removed", [["max_tokens"], ["max_tokens", "max_completion_tokens"]])
async def test_a_warm_up_reads_no_reply_when_the_operator_has_removed_the_limit(removed):
    async def endless():
        try:
            while True:
                yield b'data: {"choices": [{"delta": {"content": "and on"}}]}\n\n'
                await asyncio.sleep(0.01)
        finally:
            hung_up.set()

    async def answer(_body):
        return StreamingResponse(endless(), media_type="text/event-stream")

    hung_up, options = asyncio.Event(), dict.fromkeys(removed)
    async with in_front_of_a_service(mode="prefill", backend_options=options) as app:
        app.service.answer = answer
        await app.hint(asking("x " * 200))
        await asyncio.wait_for(hung_up.wait(), 30)
    (warm_up,) = app.service.requests
    limits = [warm_up.get(each) for each in ("max_tokens", "max_completion_tokens")]
    assert limits == [None, 1 if len(removed) == 1 else None]
