import asyncio
from itertools import pairwise

import pytest

from benchmarks.clock import run_on_fake_clock
from earlyfill import Settings
from earlyfill.chat.hooks import Hooks
from earlyfill.chat.retrieval import CALL_SECONDS, Retrieval

TEXT = "a b c d e f g h i j k l m n o p q r s t u v w x y z?"


@pytest.mark.parametrize("hook_seconds", [0.01, 1])
@pytest.mark.parametrize("pause", [0.3, 5])
def test_calls_are_paced_stale_ones_are_cancelled_and_the_last_is_not_repeated(hook_seconds, pause):
    started, answered, guesses = [], [], []

    async def hook(event):
        started.append((asyncio.get_running_loop().time(), event["text"]))
        await asyncio.sleep(hook_seconds)
        answered.append(event["text"])
        return event["text"].upper()

    async def scenario():
        retrieval = Retrieval(Hooks(Settings(), hook))
        for length in range(1, len(TEXT) + 1):
            await asyncio.sleep(0.05)
            retrieval.follow({"text": TEXT[:length]}, lambda: guesses.append(retrieval.latest))
        assert guesses  # even a slow hook has answered once
        await asyncio.sleep(pause)
        return await retrieval.exact({"text": TEXT})

    assert run_on_fake_clock(scenario()) == TEXT.upper()
    assert min(b - a for (a, _), (b, _) in pairwise(started)) >= CALL_SECONDS
    assert [text for _, text in started].count(TEXT) == 1
    assert len(answered) == (len(started) if hook_seconds < CALL_SECONDS else 2)
