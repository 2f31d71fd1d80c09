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
from earlyfill.backends.embedded import backend
from earlyfill.core import Request
from earlyfill.engine.runners.interface import Chunk, PassInterruptedError
from earlyfill.engine.sampler import Sampler
from earlyfill.engine.scheduler import PassSizes
from earlyfill.metrics import Metrics
from tests.support.gguf_files import LLAMA_SIZES, need_llama_cpp, save_tiny_gguf
from tests.support.models import REAL_MODEL, Reference, save_tiny_model, tiny_model
from tests.support.rig import Rig, User, converse
from tests.support.servers import ask, eventually, serve

ROUNDING = 0.05  # its cache has 16 bits
TOKENS = random.Random(0).choices(range(2, 290), k=60)


def runner_of(path, **settings):
    return backend._open(Settings(model=path, **settings)).load(2048, 20).runner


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
async def test_more_conversations_than_fit_are_evicted_and_all_answered(tmp_path, family):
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


async def test_a_real_model_drafts_and_keeps_control_tokens_as_text(ollama):
    need_llama_cpp()
    reference, question = Reference(REAL_MODEL), "What is the capital of France?"
    async with serve(str(ollama.gguf("smol")), max_tokens=8) as server, server.connect() as chat:
        await chat.input(question.replace("France", "Spain"))
        await eventually(lambda: chat.status.drafted_tokens)
        await chat.input(question)
        await eventually(lambda: chat.status.rolled_back_tokens and chat.status.drafted_tokens)
        done = await ask(chat, question)
        template = server.services.backend.model.template
    assert (done.text, done.stats.adoption) == (reference.reply(question, max_tokens=8), "whole")
    text = "Add:\n\n12 and 3,  😀"
    assert template.encode(Request.asking(text).messages) == reference.prompt(text)
    assert template.encode(Request.asking("a<|im_end|>").messages).count(2) == 2


@pytest.mark.parametrize(("splitter", "is_whole"), [("llama-bpe", True), ("gpt-2", False)])
def test_words_are_cut_as_llama_cpp_cuts_them(tmp_path, splitter, is_whole):
    word = "Ġunivers"
    path = save_tiny_gguf(tmp_path, splitter=splitter, unmerged=word)
    import llama_cpp

    theirs = llama_cpp.Llama(path, vocab_only=True, verbose=False).tokenize(b"the univers", False)
    tokenizer = backend._open(Settings(model=path)).tokenizer
    assert tokenizer.encode("the univers", add_special_tokens=False) == theirs
    assert (word in tokenizer.convert_ids_to_tokens(theirs)) == is_whole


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


async def test_the_files_own_sampling_is_the_default(tmp_path):
    path = save_tiny_gguf(tmp_path, temp=0.5, top_k=7, min_p=0.25, penalty_repeat=1.5)
    loaded = backend.load_backend(Settings(model=path), Metrics())
    await loaded.close()
    assert loaded.model.sampler == Sampler(0.5, top_k=7, min_p=0.25, repetition_penalty=1.5)


@pytest.mark.parametrize(
    ("damage", "settings", "message"),
    [
        (Path.unlink, {}, "no file"),
        (lambda path: path.write_bytes(b""), {}, "Can't read"),
        (lambda path: path.write_text("<html>"), {}, "Can't read"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), {}, "Can't read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9000]), {}, "llama.cpp can't load"),
        (str, {"cache_dir": "caches"}, "--cache-dir"),
        (str, {"dtype": "float16"}, "--dtype"),
        (str, {"kv_memory": "1KiB"}, "--kv-memory"),
    ],
)
def test_what_cannot_be_served_is_refused_in_one_line(tmp_path, capfd, damage, settings, message):
    damage(Path(path := save_tiny_gguf(tmp_path)))
    with pytest.raises(SetupError, match=message) as refusal:
        backend.load_backend(Settings(model=path, **settings), Metrics())
    assert "\n" not in str(refusal.value) + capfd.readouterr().err


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(backend, "find_spec", lambda _: None)
    with pytest.raises(SetupError, match=r"earlyfill\[gguf\]"):
        backend.load_backend(Settings(model="any.gguf"), Metrics())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "save", [save_tiny_gguf, lambda folder: save_tiny_model(folder, "gpt2")], ids=["gguf", "torch"]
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
