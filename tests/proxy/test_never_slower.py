"""Seeded sessions on a simulated engine, alone and through earlyfill. SEEDS sets how many."""

import itertools
import os
import random

import pytest

from benchmarks.cache_models import FAMILIES
from benchmarks.sessions import SESSIONS, Session, cold_start
from tests.support.simulation import ENGINES, Stage, on_a_fake_clock

SEEDS = int(os.environ.get("SEEDS", 2))


@pytest.mark.parametrize(("engine", "kind"), [*itertools.product(ENGINES, FAMILIES)])
@pytest.mark.parametrize("name", SESSIONS)
def test_earlyfill_is_never_slower_than_the_engine_alone(engine, kind, name, tmp_path, monkeypatch):
    async def run(way, **changes):
        stage = Stage(engine, kind, seconds_per_token)
        session = Session(getattr(stage, way), random.Random(seed), **habits | changes)
        await SESSIONS[name](session)
        return session.waits, stage.engine.computed

    for seed in range(SEEDS):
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
