import random

import numpy as np
import pytest
import torch

from earlyfill.engine.runners.interface import Chunk
from earlyfill.engine.runners.kernel_runner import KernelRunner
from earlyfill.engine.runners.kernels.from_transformers import pack, why_unsupported
from earlyfill.engine.runners.transformers_runner import TransformersRunner
from tests.support.models import tiny_model

TOKENS = random.Random(0).choices(range(2, 290), k=101)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}


def all_logits(runner, tokens):
    return runner.run([Chunk(runner.new_cache(), 0, tokens, range(len(tokens)))])[0]


@torch.no_grad()
def expected_logits(model, tokens):
    return model.float()(torch.tensor([tokens])).logits[0].numpy()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        pytest.param(
            "llama", {"dtype": torch.bfloat16, "tie_word_embeddings": True}, id="bfloat16"
        ),
        pytest.param("llama", {"dtype": torch.float16}, id="float16"),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        ("llama", {"hidden_size": 54, "num_attention_heads": 9, "num_key_value_heads": 1}),
        ("llama", {"head_dim": 70, "rope_parameters": LLAMA3_ROPE}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 37}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen2", {"rope_parameters": YARN_ROPE}),
        ("qwen3", {"head_dim": 32}),
        ("qwen3", {"head_dim": 6, "attention_bias": True, "intermediate_size": 1}),
        ("smollm3", {"no_rope_layer_interval": 2}),
        ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9}),
    ],
)
def test_the_kernels_match_transformers_in_float32(family, changes):
    model = tiny_model(family, **changes)
    assert why_unsupported(model.config) is None
    actual = all_logits(KernelRunner(pack(model), threads=2), TOKENS)
    np.testing.assert_allclose(actual, expected_logits(model, TOKENS), atol=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_the_kernels_give_the_same_bits_however_the_work_is_cut(seed):
    rng, model = random.Random(seed), tiny_model("mistral", sliding_window=[None, 37][seed % 2])
    expected = all_logits(KernelRunner(pack(model), threads=1), TOKENS)
    runner = KernelRunner(pack(model), threads=rng.randint(1, 5))
    cache, neighbour, done = runner.new_cache(), runner.new_cache(), 0
    while done < len(TOKENS):
        noise = rng.choices(range(290), k=rng.randint(1, 40))
        runner.run([Chunk(cache, done, noise)])  # typed, and then rolled back
        tokens = TOKENS[done : done + rng.randint(1, 20)]
        chunks = [Chunk(neighbour, 0, noise, [0]), Chunk(cache, done, tokens, range(len(tokens)))]
        np.testing.assert_array_equal(runner.run(chunks)[1], expected[done : done + len(tokens)])
        done += len(tokens)


@pytest.mark.parametrize("make", [lambda model: KernelRunner(pack(model), 2), TransformersRunner])
@pytest.mark.parametrize("start", [0, 5, 32, 64, 70])
def test_writing_to_a_fork_leaves_the_original_alone(make, start):
    model = tiny_model()
    runner, expected = make(model), expected_logits(model, TOKENS)
    original = runner.new_cache()
    runner.run([Chunk(original, 0, TOKENS[:70])])
    runner.run([Chunk(runner.fork(original), start, TOKENS[::-1])])
    actual = runner.run([Chunk(runner.fork(original), 70, TOKENS[70:], [30])])[0]
    np.testing.assert_allclose(actual[0], expected[-1], atol=1e-3)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma2", {"sliding_window": 8}),
        ("gemma3_text", {"sliding_window": 8}),
    ],
)
def test_transformers_runs_conversations_of_any_length_in_one_forward_pass(family, changes):
    model, passes = tiny_model(family, **changes), []
    runner, expected = TransformersRunner(model), expected_logits(model, TOKENS)
    runner.run([Chunk(cache := runner.new_cache(), 0, TOKENS)])
    model.register_forward_hook(lambda *_: passes.append(1))
    spans = [(0, 2), (3, 4), (50, 58), (99, 100), (20, 23)]
    chunks = [Chunk(runner.fork(cache), a, TOKENS[a:b], range(b - a)) for a, b in spans]
    for (a, b), logits in zip(spans, runner.run(chunks), strict=True):
        np.testing.assert_allclose(logits, expected[a:b], atol=1e-3)
    further = [Chunk(c.cache, b, [TOKENS[b]], [0]) for c, (_, b) in zip(chunks, spans, strict=True)]
    for (_, b), logits in zip(spans, runner.run(further), strict=True):
        np.testing.assert_allclose(logits[0], expected[b], atol=1e-3)
    assert len(passes) == 2


@pytest.mark.parametrize("count", [1, 3])
def test_transformers_copies_no_cache_while_replies_are_written(count):
    runner = TransformersRunner(tiny_model())
    caches, places = [runner.new_cache() for _ in range(count)], set()
    runner.run([Chunk(cache, 0, TOKENS[: 5 + at]) for at, cache in enumerate(caches)])
    for step in (*range(40), 20):  # the last is a rollback
        runner.run([Chunk(c, 5 + at + step, [7], [0]) for at, c in enumerate(caches)])
        places.add(tuple(each.rows.data_ptr() for each in caches))
    assert len(places) == 1


@pytest.mark.parametrize("seed", range(6))
def test_transformers_keeps_each_cache_whole_through_any_batches_and_forks(seed):
    rng, model = random.Random(seed), tiny_model("gemma2", sliding_window=8)
    runner, chosen = TransformersRunner(model), [0]
    held = [(runner.new_cache(), []) for _ in range(4)]
    for _ in range(50):
        chosen = chosen if rng.random() < 0.6 else rng.sample(range(4), rng.randint(1, 4))
        if rng.random() < 0.2:
            cache, tokens = rng.choice(held)
            held[rng.randrange(4)] = runner.fork(cache), tokens.copy()
        chunks = []
        for cache, tokens in (held[at] for at in chosen):
            del tokens[len(tokens) - min(len(tokens), rng.choice([0, 0, 0, 1, 9])) :]
            new = rng.choices(range(290), k=rng.choice([1, 1, 1, 2, 20]))
            chunks.append(Chunk(cache, len(tokens), new, [len(new) - 1]))
            tokens += new
        for at, logits in zip(chosen, runner.run(chunks), strict=True):
            np.testing.assert_allclose(
                logits[0], expected_logits(model, held[at][1])[-1], atol=1e-3
            )


def test_a_pass_fetches_all_its_logits_from_the_device_at_once(monkeypatch):
    runner, fetches, fetch = TransformersRunner(tiny_model()), [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda each: fetches.append(1) or fetch(each))
    results = runner.run([Chunk(runner.new_cache(), 0, TOKENS[:n], range(n)) for n in (1, 3, 90)])
    assert ([len(each) for each in results], len(fetches)) == ([1, 3, 90], 1)
    assert {type(each) for each in results} == {np.ndarray}
