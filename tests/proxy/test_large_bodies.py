"""A body past a limit is refused before it is parsed, and what is kept is bounded in bytes."""

import asyncio
import gc
import json
import random
import tracemalloc

import pytest
from starlette.responses import JSONResponse

from earlyfill import text
from tests.proxy.test_ties import tied, visitor
from tests.support.application import application, asking, in_front_of_a_service
from tests.support.scripted import scripted
from tests.support.servers import eventually, settled

MB = 2**20


def values_in(value):
    """An empty list or object counts as if it held one value."""
    if not isinstance(value, dict | list):
        return 0
    items = value.values() if isinstance(value, dict) else value
    return max(1, len(value)) + sum(map(values_in, items))


def random_json(rng, depth=0):
    word = "".join(rng.choices('a,[{"\\é', k=rng.randrange(6)))
    if depth > 3 or rng.random() < 0.3:
        return rng.choice([word, True, None])
    items = [random_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    return rng.choice([items, {f"{word}{at}": each for at, each in enumerate(items)}])


def test_values_are_counted_whatever_the_strings_hold():
    for value in (random_json(random.Random(seed)) for seed in range(300)):
        assert text._values_in(json.dumps(value).encode()) == values_in(value)


@pytest.mark.parametrize("path", ["completions", "hints"])
@pytest.mark.parametrize(
    "body",
    [
        lambda: {"messages": [{}] * 1_000_000},
        lambda: asking("why", tools=[""] * 1_000_000),
        lambda: asking("why", numbers=[10**4000] * 1100),
        lambda: asking(*"a" * 10_001),
        lambda: asking("why", **dict.fromkeys(map(str, range(300)))),
    ],
    ids=["values", "strings", "digits", "messages", "fields"],
)
async def test_too_many_of_anything_is_refused_in_little_memory(app, path, body):
    data = json.dumps(body()).encode()
    tracemalloc.start()
    answer = await app.http.post(f"/v1/chat/{path}", content=data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (answer.status_code, app.service.requests) == (400, [])
    assert peak < 10 * len(data) + 5 * MB


@pytest.mark.parametrize("refuser", ["the engine", "nobody", "earlyfill"])
async def test_nothing_of_a_large_body_stays_after_its_answer(refuser):
    async def answer(_body):
        app.service.requests.clear()
        return JSONResponse({}, 400 if refuser == "the engine" else 200)

    url = {"backend_url": ["http://127.0.0.1:9"]} if refuser == "earlyfill" else {}
    async with in_front_of_a_service(**url) as app:
        app.service.answer = answer
        tracemalloc.start()
        for number in range(12):
            await app.complete(asking(f"{number}" + "x" * 2 * MB))
        gc.collect()
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert kept < 10 * MB


async def test_large_bodies_in_flight_are_limited_and_small_ones_still_pass(app, monkeypatch):
    monkeypatch.setattr("earlyfill.proxy.routes._KEPT_BODIES", 1)
    app.service.flowing.clear()
    running = [asyncio.create_task(app.complete(asking("x" * 7 * MB))) for _ in range(2)]
    await eventually(lambda: len(app.service.requests) == 2)
    assert (await app.complete(asking("x" * 7 * MB))).status_code == 503
    running.append(asyncio.create_task(app.complete(asking("why"))))
    await eventually(lambda: len(app.service.requests) == 3)
    app.service.flowing.set()
    assert {each.status_code for each in await asyncio.gather(*running)} == {200}
    assert (await app.complete(asking("x" * 7 * MB))).status_code == 200


async def test_hints_and_tied_pages_are_limited_in_bytes(monkeypatch):
    for module in ("channels", "ties"):
        monkeypatch.setattr(f"earlyfill.proxy.{module}.KEPT_HINTS", 1 / 16)
    async with in_front_of_a_service(draft_requests=0) as app:
        hints = [await app.hint(asking("x" * 200_000), channel) for channel in "abca"]
        assert [each.status_code for each in hints] == [202, 202, 429, 202]
        async with visitor(app) as ann, visitor(app) as bob:
            for page in (ann, bob):
                page.history = ["x" * 600_000, "Hello."]
                await page.say(f"I am {id(page)}")
            assert tied(app) == 1


@pytest.mark.parametrize(("backend", "role"), [("vllm", "user"), ("llama-server", "system")])
async def test_one_cap_covers_all_that_is_kept_of_chats(backend, role, monkeypatch):
    monkeypatch.setattr("earlyfill.proxy.tracker._IDLE_SECONDS", 0)
    monkeypatch.setattr("earlyfill.backends.http.replica.SETTLE_SECONDS", 0)
    async with scripted() as engine:
        engine.routes["/props"] = {"total_slots": 4, "default_generation_settings": {"n_ctx": 9}}
        async with application(engine.serve(backend, api=True, chat_memory=2 * MB)) as app:
            tracemalloc.start()
            for number in range(16):
                long = {"role": role, "content": f"{number} " + "x" * 240_000}
                body = asking(f"Why {number}?", stream=True)
                body["messages"][:0] = [long, {"role": "assistant", "content": "I see."}]
                await app.complete(body)
                await settled()
            engine.requests.clear()
            del body, long
            gc.collect()
            kept, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
    assert kept < 3 * MB  # with what the first requests import
