"""GGUF files, on the real llama.cpp."""

import asyncio
import itertools
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from earlyfill import Settings, SetupError
from earlyfill.backends.embedded import backend, gguf_file
from earlyfill.engine.runners.interface import Chunk, PassInterruptedError
from earlyfill.engine.scheduler import PassSizes
from earlyfill.metrics import Metrics
from tests.support.gguf_files import LLAMA_SIZES, on_llama_cpp, save_tiny_gguf
from tests.support.models import save_tiny_model, tiny_model
from tests.support.rig import Rig, User, converse
from tests.support.servers import ask, serve

ROUNDING = 0.05  # its cache has 16 bits
TOKENS = random.Random(0).choices(range(2, 290), k=60)


def runner_of(path, **settings):
    return on_llama_cpp(path, **settings).runner


def all_logits(runner, tokens):
    return runner.run([Chunk(runner.new_cache(), 0, tokens, range(len(tokens)))])[0]


def test_its_logits_are_those_of_transformers_after_a_rollback_in_a_batch(tmp_path):
    runner = runner_of(save_tiny_gguf(tmp_path))
    with torch.no_grad():
        expected = tiny_model(**LLAMA_SIZES)(torch.tensor([TOKENS])).logits[0].numpy()
    runner.run([Chunk(original := runner.new_cache(), 0, TOKENS[:40])])
    fork = runner.fork(original)
    runner.run([Chunk(fork, 20, TOKENS[::-1])])
    short, long = runner.run(
        [Chunk(original, 40, TOKENS[40:], [3, 19]), Chunk(fork, 10, TOKENS[10:], range(50))]
    )
    np.testing.assert_allclose(short, expected[[43, 59]], atol=ROUNDING)
    np.testing.assert_allclose(long, expected[10:], atol=ROUNDING)


@pytest.mark.parametrize("family", ["llama", "lfm2", "mamba"])
@pytest.mark.parametrize("seed", range(4))
def test_replies_are_those_of_a_cold_prompt_after_any_edits(tmp_path, reference, family, seed):
    path, rng = save_tiny_gguf(tmp_path, family), random.Random(seed)
    runner, cold = runner_of(path, kv_memory="8MiB"), runner_of(path)

    class Checked(User):
        def expected(self, text):
            """Each token may be any that ties with the best, within rounding."""
            prompt, output = self.prompt(text), self.output()
            rows = all_logits(cold, prompt + output)[len(prompt) - 1 : -1]
            return [
                token if row[token] > row.max() - ROUNDING else int(row.argmax())
                for token, row in zip(output, rows, strict=True)
            ]

    guessing = 0 if runner.has_checkpoints else rng.randint(4, 16)
    sizes = PassSizes(rng.randint(1, 70), speculative=rng.randint(1, 40), guessing=guessing, tile=1)
    rig = Rig(reference, sizes, runner, memory=8 * 2**20, keeps_passes=False)
    for _ in itertools.zip_longest(*(converse(Checked(rig), rng) for _ in range(3))):
        rig.engine.step()
    assert all(user.history for user in rig.users)


def test_an_interrupted_pass_leaves_the_cache_as_it_was(tmp_path):
    runner = runner_of(save_tiny_gguf(tmp_path))
    runner.run([Chunk(cache := runner.new_cache(), 0, TOKENS[:30])])
    stop = threading.Event()

    def interrupt():
        while not stop.wait(0.0005):
            runner.interrupt()

    (thread := threading.Thread(target=interrupt)).start()
    try:
        with pytest.raises(PassInterruptedError):
            list(map(runner.run, [[Chunk(cache, 30, TOKENS * 8)]] * 500))
    finally:
        stop.set()
        thread.join()
    (actual,) = runner.run([Chunk(cache, 30, TOKENS[30:], [29])])
    np.testing.assert_allclose(actual[0], all_logits(runner, TOKENS)[-1], atol=ROUNDING)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
async def test_more_conversations_than_fit_are_evicted_and_all_answered(
    tmp_path, monkeypatch, family
):
    monkeypatch.setattr(gguf_file.GgufWeights, "why_unsupported", lambda _: "this tests it")
    path = save_tiny_gguf(tmp_path, family)
    async with serve(path, kv_memory="128KiB", max_tokens=4, max_connections=200) as server:

        async def visit(text):
            async with server.connect() as chat:
                await chat.input(text)
                return (await ask(chat, text)).text

        expected = {text: await visit(text) for text in ("why?", "what is the universe " * 9)}
        for _ in range(7):
            replies = await asyncio.gather(*map(visit, [*expected] * 10))
            assert replies == [*expected.values()] * 10
        assert server.metric("cache_evictions_total", kind="conversation")
        assert server.metric("cache_bytes") <= 128 * 1024


@pytest.mark.parametrize(("build", "repacks"), [("AVX2 = 1", True), ("AMX_INT8 = 1", False)])
def test_a_build_with_amx_is_kept_from_using_it(tmp_path, monkeypatch, build, repacks):
    """Few machines have AMX, so this checks the option that decides on it."""
    path, options = save_tiny_gguf(tmp_path, "lfm2"), []  # only such a model is repacked
    import llama_cpp

    load = llama_cpp.llama_model_load_from_file
    monkeypatch.setattr(llama_cpp, "llama_print_system_info", f"CPU : {build} | ".encode)
    monkeypatch.setattr(
        llama_cpp, "llama_model_load_from_file", lambda *a: options.append(a[1]) or load(*a)
    )
    assert np.isfinite(all_logits(runner_of(path), TOKENS)).all()
    assert options[-1].use_extra_bufts == repacks


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "save",
    [lambda folder: save_tiny_gguf(folder, "lfm2"), lambda folder: save_tiny_model(folder, "gpt2")],
    ids=["gguf", "torch"],
)
def test_loading_leaves_no_openmp_workers_to_slow_the_engines_own(tmp_path, save):
    path, tasks, ours = save(tmp_path), Path("/proc/self/task"), torch.get_num_threads()
    counts = []
    for threads in (1, 12):  # the first also starts the tokenizer's threads
        loaded = backend.load_backend(
            Settings(model=path, device="cpu", threads=threads), Metrics()
        )
        counts.append(len(list(tasks.iterdir())))
        loaded.model.close()
    torch.set_num_threads(ours)
    assert counts[1] - counts[0] < 6


def test_a_truncated_file_and_a_cache_folder_are_refused(tmp_path, capfd):
    path = Path(save_tiny_gguf(tmp_path, "lfm2"))
    with pytest.raises(SetupError, match="--cache-dir doesn't work on llama"):
        backend.load_backend(Settings(model=str(path), cache_dir=tmp_path), Metrics())
    path.write_bytes(path.read_bytes()[:-9000])
    with pytest.raises(SetupError, match=r"llama\.cpp can't load") as refusal:
        backend.load_backend(Settings(model=str(path)), Metrics())
    assert "\n" not in str(refusal.value) + capfd.readouterr().err
