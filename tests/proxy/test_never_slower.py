"""Seeded sessions on a simulated engine, alone and through earlyfill. SEEDS sets how many."""

import asyncio
import itertools
import os
import random

import pytest

from benchmarks.cache_models import FAMILIES
from benchmarks.ollama_shim import MODEL
from benchmarks.sessions import SESSIONS, Session, cold_start
from tests.support.simulation import ENGINES, Stage, on_a_fake_clock

SEEDS = int(os.environ.get("SEEDS", 2))
HARD_SEEDS = {"a long deletion": (7, 19)}  # a draft comes after the last allowed piece


@pytest.mark.parametrize(("engine", "kind"), [*itertools.product(ENGINES, FAMILIES)])
@pytest.mark.parametrize("name", SESSIONS)
def test_earlyfill_is_never_slower_than_the_engine_alone(engine, kind, name, tmp_path, monkeypatch):
    async def run(way, **changes):
        stage = Stage(engine, kind, seconds_per_token)
        session = Session(getattr(stage, way), random.Random(seed), **habits | changes)
        await SESSIONS[name](session)
        return session.waits, stage.engine.computed

    for seed in {*range(SEEDS), *HARD_SEEDS.get(name, ())}:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / str(seed)))
        rng = random.Random(f"{engine} {kind} {name} {seed}")
        seconds_per_token = rng.choice([0.0005, 0.002, 0.005])
        habits = {
            "typing_seconds": rng.uniform(*((0.5, 3), (3, 25))[seed % 2]),
            "words": rng.randrange(1500, 3200),
            "sends_hints": SESSIONS[name] is cold_start or rng.random() < 0.8,
            "shares_system": rng.random() < 0.5,
        }
        (alone, tokens_alone), (waits, tokens) = (
            on_a_fake_clock(run(way)) for way in ("directly", "through")
        )
        case = seed, seconds_per_token, habits
        for wait, bound in zip(waits, alone, strict=True):
            assert wait <= 1.1 * bound + 0.3, case
        assert tokens <= 1.5 * tokens_alone, case
        if SESSIONS[name] is cold_start:
            (bare,), _ = on_a_fake_clock(run("directly", sends_bare_warm_up=True))
            assert waits[0] <= 1.5 * bare + 0.3, case


@pytest.mark.parametrize("engine", ENGINES)
def test_an_aborted_draft_costs_none_of_the_text_that_was_warmed(engine, tmp_path, monkeypatch):
    async def run():
        stage = Stage(engine, "plain", 0.005)
        session = Session(stage.through, random.Random(0), typing_seconds=0)
        async with session.way(is_launch=False) as front:
            await session.ask(front, chat := session.chat(), "Hello")
            before, text = stage.engine.computed, session.text(400)
            # The question mark starts a draft, and the next key comes before its first token.
            more = f"{text} {session.text(30)}?"
            for typed, seconds in ((text, 10), (more, 0.1), (f"{more} And then", 10)):
                body = {"model": MODEL, "messages": [*chat, {"role": "user", "content": typed}]}
                await front.http.post("/v1/chat/hints", json=body | {"max_tokens": 8})
                await asyncio.sleep(seconds)
            return stage.engine.computed - before

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert 430 < on_a_fake_clock(run()) < 600
