"""On llama.cpp, logits have the same bits however the work is cut. Where not, it says so."""

import asyncio
import random

import pytest

from earlyfill import Options, Settings
from earlyfill.backends.embedded import backend
from earlyfill.doctor import examine
from earlyfill.engine.runners.interface import Chunk
from earlyfill.metrics import Metrics
from tests.support.cuts import check_same_bits
from tests.support.gguf_files import on_llama_cpp, save_quantised_gguf, save_tiny_gguf
from tests.support.servers import ask, eventually, serve

CELLS = 700  # so few that the live ones are moved many times


def load(path, threads=1):
    return on_llama_cpp(path, CELLS, 0, threads=threads)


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
    assert not loaded.rounding
    check_same_bits(loaded.runner, cold, rng, rows=4 * CELLS)


def test_the_check_tries_every_size_that_llama_cpp_is_later_given(tmp_path, monkeypatch):
    path, sizes = save_quantised_gguf(tmp_path, "Q4_K_M"), []
    import llama_cpp

    def decode(context, batch, decode=llama_cpp.llama_decode):
        if batch.logits:
            sizes.append((batch.n_tokens, sum(batch.logits[: batch.n_tokens])))
        return decode(context, batch)

    monkeypatch.setattr(llama_cpp, "llama_decode", decode)
    runner = load(path).runner
    checked, cache = {rows for rows, logits in sizes if rows == logits}, runner.new_cache()
    for rows in range(1, 130, 3):
        runner.run([Chunk(cache, 0, [5] * rows, range(rows * 2 // 3))])
    assert {number for each in sizes for number in each} - {0} == checked
    assert max(checked) == 60


@pytest.mark.parametrize("options", [Options(temperature=0), Options(temperature=1, seed=3)])
@pytest.mark.parametrize("window", [0, 128], ids=["kernels", "llama.cpp"])
async def test_typists_at_once_get_the_replies_of_mode_off(tmp_path, options, window):
    path = save_quantised_gguf(tmp_path, "Q4_K_M", window)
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
    path = save_quantised_gguf(tmp_path, "F16", window=128)
    monkeypatch.setattr("earlyfill.engine.runners.llama_check._TILES", [1])
    await backend.load_backend(Settings(model=path, threads=1), Metrics()).close()
    assert "failed the check of its logits" in caplog.text
