import numpy as np
import pytest
import torch
import transformers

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


@pytest.mark.parametrize("seed", range(20))
def test_the_settings_leave_the_tokens_that_transformers_does(seed):
    rng = np.random.default_rng(seed)
    logits, earlier = rng.normal(0, 1, 30).astype(np.float32), [int(rng.integers(30))] * 2 + [3, 4]
    top_p, top_k, min_p = (rng.choice(each) for each in ([0.7, 1], [0, 5, 99], [0, 0.3]))
    sampler = Sampler(0.8, float(top_p), seed, int(top_k), float(min_p), 1.7, suppressed=(0, 1))
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(1.7),
        transformers.SuppressTokensLogitsProcessor([0, 1]),
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(int(top_k) or 30),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    tensor = torch.from_numpy(logits)
    scores = transformers.LogitsProcessorList(steps)(torch.tensor([earlier]), tensor[None].clone())
    picks = [sampler.pick(logits, position, earlier) for position in range(1500)]
    shares, expected = np.bincount(picks, minlength=30) / len(picks), scores[0].softmax(0).numpy()
    np.testing.assert_allclose(shares, expected, atol=0.05)
    assert not shares[expected == 0].any()
