import heapq
import random

import pytest

from earlyfill.backends.interface import SessionState
from earlyfill.chat.debounce import Debounce


def keys_a_second(typists, state, seconds=120):
    """Each sends messages of 60 keys, and heeds the pause that is asked for until the submit."""
    rng, now, frames = random.Random(0), 0.0, 0
    debounce = Debounce(lambda: now)
    due = [(rng.uniform(0, 20), typist, 0, 0) for typist in range(typists)]
    heapq.heapify(due)
    while now < seconds:
        now, typist, keys, asked = heapq.heappop(due)
        gap = rng.lognormvariate(-1.5, 0.8)
        if gap * 1000 > asked:
            frames, asked = frames + 1, debounce.count_key(typist, state, asked)
        heapq.heappush(due, (now + gap, typist, (keys + 1) % 60, asked if keys < 59 else 0))
    return frames / seconds


@pytest.mark.parametrize(("typists", "most"), [(10, 9), (100, 30)])
def test_a_crowds_keys_are_thinned_only_beside_replies(typists, most):
    assert keys_a_second(typists, SessionState(load=1)) > 2.5 * typists
    assert keys_a_second(typists, SessionState(delays_replies=True)) < most


def test_one_typist_beside_a_reply_is_left_alone():
    debounce, state = Debounce(lambda: 0), SessionState(delays_replies=True)
    assert not any(debounce.count_key(1, state, 0) for _ in range(100))
