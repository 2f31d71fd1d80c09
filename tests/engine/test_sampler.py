import numpy as np
import pytest

from earlyfill.engine.sampler import Sampler

PROBABILITIES = np.array([0.1, 0.5, 0.05, 0.35])
LOGITS = np.log(PROBABILITIES).astype(np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, PROBABILITIES),
        (0.5, 1, PROBABILITIES**2),
        (1, 0.8, [0, 0.5, 0, 0.35]),
        (1, 1e-9, [0, 1, 0, 0]),
        (0, 1, [0, 1, 0, 0]),
        (1e-300, 1, [0, 1, 0, 0]),
    ],
)
def test_picks_follow_the_distribution(temperature, top_p, weights):
    sampler = Sampler(temperature, top_p, seed=1)
    picks = [sampler.pick(LOGITS, position) for position in range(5000)]
    shares = np.bincount(picks, minlength=4) / len(picks)
    np.testing.assert_allclose(shares, np.divide(weights, np.sum(weights)), atol=0.02)


def test_a_pick_depends_on_the_seed_and_position_and_not_on_earlier_picks():
    def picks(seed, positions):
        sampler = Sampler(1, 1, seed)
        return {position: sampler.pick(LOGITS, position) for position in positions}

    assert picks(1, range(50)) == picks(1, reversed(range(50))) != picks(2, range(50))


def test_broken_logits_are_an_error_and_not_a_token():
    with pytest.raises(FloatingPointError):
        Sampler(0, 1, 0).pick(np.float32([1, np.nan]), 0)
