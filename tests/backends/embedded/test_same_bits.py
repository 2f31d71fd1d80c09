"""On llama.cpp, logits have the same bits however the work is cut. Where not, it says so."""

import asyncio
import random

import numpy as np
import pytest

from earlyfill import Options, Settings
from earlyfill.backends.embedded import backend
from earlyfill.doctor import examine
from earlyfill.engine.runners.interface import Chunk
from earlyfill.metrics import Metrics
from tests.support.gguf_files import VOCABULARY, save_quantised_gguf, save_tiny_gguf
from tests.support.servers import ask, eventually, serve

CELLS = 700  # so few that the live ones are moved many times


def load(path, threads=1):
    return backend._open(Settings(model=path, threads=threads)).load(CELLS, 0)


@pytest.mark.parametrize(
    ("kind", "window", "seed"),
    [
        ("Q4_K_M", 0, 0),
        ("Q4_K_M", 0, 1),
        ("Q4_K_M", 128, 2),
        ("Q8_0", 0, 3),
        ("Q4_0", 0, 4),
        ("F16", 0, 5),
    ],
)
def test_any_cuts_neighbours_forks_and_rollbacks_give_the_same_bits(tmp_path, kind, window, seed):
    rng, path = random.Random(seed), save_quantised_gguf(tmp_path, kind, window)
    loaded, cold = load(path, threads=1 + seed % 2), load(path).runner
    runner, tokens = loaded.runner, rng.choices(range(VOCABULARY), k=170)
    assert not loaded.rounding
    (expected,) = cold.run([Chunk(cold.new_cache(), 0, tokens, range(len(tokens)))])
    held, rows = [(runner.new_cache(), 0) for _ in range(3)], 0  # each with its right tokens
    while rows < 4 * CELLS:
        if rng.random() < 0.1:
            cache, length = rng.choice(held)
            held[rng.randrange(3)] = runner.fork(cache), length
        chunks = []
        for at in rng.sample(range(3), rng.randint(1, 3)):
            cache, length = held[at]
            start = min(length, rng.choice([length] * 6 + [rng.randrange(170)]), 169)
            right = tokens[start : start + rng.choice([1, 1, 1, 2, 3, 9, 70])]
            wanted = sorted(rng.sample(range(len(right)), rng.randint(0, len(right))))
            chunks.append(Chunk(cache, start, right + [7] * rng.choice([0, 0, 1, 5]), wanted))
            held[at], rows = (cache, start + len(right)), rows + len(chunks[-1].tokens)
        for chunk, logits in zip(chunks, runner.run(chunks), strict=True):
            wanted = [chunk.start + row for row in chunk.logit_rows]
            np.testing.assert_array_equal(logits, expected[wanted])


@pytest.mark.parametrize("options", [Options(temperature=0), Options(temperature=1, seed=3)])
async def test_typists_at_once_get_the_replies_of_mode_off(tmp_path, options):
    path = save_quantised_gguf(tmp_path, "Q4_K_M")
    texts = [f"{'what is the universe ' * (1 + n % 3)}{n}?" for n in range(8)]
    all_typed = asyncio.Barrier(len(texts))
    async with serve(path, max_tokens=24, context_tokens=CELLS, threads=1) as server:

        async def reply(text, mode):
            async with server.connect(mode=mode, options=options) as chat:
                for typed in ("why not?", text[:9], text) * (mode == "draft"):
                    await chat.input(typed)
                    await eventually(lambda: chat.status.prefilled_tokens)
                if mode == "draft":  # beside replies, a slow machine would turn the typing away
                    await all_typed.wait()
                return (await ask(chat, text)).text

        expected = [await reply(each, "off") for each in texts]
        assert await asyncio.gather(*(reply(each, "draft") for each in texts)) == expected
        assert not server.services.backend.info.caveats


async def test_the_log_and_the_doctor_tell_of_a_hybrid(tmp_path, caplog):
    findings = await examine(Settings(model=save_tiny_gguf(tmp_path, "lfm2"), threads=1))
    assert findings[-1].text.startswith("Identical replies aren't promised: llama.cpp can't")
    assert findings[-1].text in caplog.text


async def test_a_build_that_fails_the_check_is_served_with_a_warning(tmp_path, monkeypatch, caplog):
    """Without padding, 16-bit weights take other kernels for a single row."""
    path = save_quantised_gguf(tmp_path, "F16")
    monkeypatch.setattr("earlyfill.engine.runners.llama_check._TILES", [1])
    await backend.load_backend(Settings(model=path, threads=1), Metrics()).close()
    assert "failed the check of its logits" in caplog.text
