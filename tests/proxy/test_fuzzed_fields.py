"""No request's fields fail another request, on the embedded engine."""

import asyncio
import random

import pytest

from earlyfill.engine.engine import Engine
from earlyfill.engine.sampler import Sampler
from tests.support.application import application, asking, said
from tests.support.servers import eventually, serve

NUMBERS = [-1, 0, 1, 2, -(2**63), 2**64, 10**400, 0.5, 1e-320, 1e-5, 100, 1e308, -0.0]
ANY = [*NUMBERS, None, True, "", "a", "\0", [], {}, [""], [[]], {"a": {}}]
SCHEMAS = [
    *({}, {"enum": []}, {"$ref": "#"}, {"not": {}}, {"const": "<|im_end|>"}, {"type": "null"}),
    {"type": "string", "pattern": "^(a{1,99}){1,99}$"},
    {"type": "string", "minLength": 9, "maxLength": 1},
    {"type": "integer", "multipleOf": 1e-300},
]
CALL = {"id": "1", "function": {"name": "f", "arguments": "[1"}}
LIKELY = {
    "seed": [each for each in NUMBERS if isinstance(each, int)],
    "temperature": [0, 1e-320, 1e-5, 1, 100],
    "top_p": [1e-320, 1e-9, 0.5, 1],
    "max_tokens": [1, 3, 10**400],
    "stop": ["a", ["\0", "🙂", "<think>"], ["a" * 256] * 16],
    "stream": [True, False],
    "user": ["", "ann"],
    "tools": [[{"function": {"name": n, "parameters": s}}] for n in ("", "f") for s in SCHEMAS],
    "response_format": [{"type": "json_schema", "json_schema": {"schema": s}} for s in SCHEMAS],
    "messages": [
        [{"role": role, "content": content} for role in roles]
        for roles in (["system"], ["tool"], ["assistant"], ["user", "system", "user"])
        for content in (None, "", [], "\U000f0000")
    ]
    + [[{"role": "assistant", "tool_calls": [CALL]}]],
}
RUNNING = asking("what is the universe?", temperature=1, seed=3, stop="\0\0\0", user="victim")


def fuzzed(rng):
    body = asking("why?", temperature=1, max_tokens=3)
    for name in rng.sample(sorted(LIKELY), rng.randint(1, 3)):
        body[name] = rng.choice(LIKELY[name] if rng.random() < 0.85 else ANY)
    return body


@pytest.fixture
async def app(tiny):
    async with application(serve(tiny, api=True, max_tokens=60)) as app:
        yield app


async def beside_running_replies(app, disturb):
    expected, disturbing = said(await app.complete(RUNNING)), asyncio.create_task(disturb())

    async def keep_asking():
        while not disturbing.done():
            assert said(await app.complete(RUNNING)) == expected

    await asyncio.gather(disturbing, keep_asking(), keep_asking())


@pytest.mark.parametrize("seed", range(2))
async def test_any_fields_get_a_reply_or_a_400_and_spare_running_replies(app, seed):
    rng, statuses = random.Random(seed), set()

    async def disturb():
        for body in [asking("why?", seed=-1, temperature=1), *(fuzzed(rng) for _ in range(50))]:
            if rng.random() < 0.3:
                assert (await app.hint(body)).status_code in (202, 400), body
            statuses.add(status := (await app.complete(body)).status_code)
            assert status in (200, 400), body

    await beside_running_replies(app, disturb)
    assert statuses == {200, 400}


@pytest.mark.parametrize("place", ["sampling", "starting"])
async def test_an_unforeseen_fault_fails_only_its_own_request(app, monkeypatch, place):
    owner, name, sampler_in = {
        "sampling": (Sampler, "pick", lambda arguments: arguments[0]),
        "starting": (Engine, "begin", lambda arguments: arguments[2].job.sampler),
    }[place]
    usual = getattr(owner, name)

    def faulty(*arguments):
        return 1 / 0 if sampler_in(arguments).seed == 13 else usual(*arguments)

    async def disturb():
        for _ in range(10):
            await eventually(lambda: app.metric("queue_depth", kind="reply"))
            assert (await app.complete(asking("why", seed=13))).status_code == 502

    monkeypatch.setattr(owner, name, faulty)
    await beside_running_replies(app, disturb)
