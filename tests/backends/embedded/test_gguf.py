"""GGUF files on the kernels, and the choice between those and llama.cpp."""

import random
from pathlib import Path

import numpy as np
import pytest

from earlyfill import Settings, SetupError
from earlyfill.backends.embedded import backend, gguf_file
from earlyfill.backends.embedded.gguf_tokenizer import build_tokenizer, end_tokens
from earlyfill.core import Request
from earlyfill.engine.runners.interface import Chunk
from earlyfill.engine.runners.kernel_runner import KernelRunner
from earlyfill.engine.runners.kernels.dots import PORTABLE
from earlyfill.engine.runners.kernels.gguf_tensors import read_metadata
from earlyfill.engine.sampler import Sampler
from earlyfill.metrics import Metrics
from tests.support.gguf_files import need_llama_cpp, on_llama_cpp, save_mixed_gguf, save_tiny_gguf
from tests.support.models import REAL_MODEL, Reference
from tests.support.servers import ask, eventually, serve

TOKENS = random.Random(0).choices(range(2, 290), k=60)
YARN = {"rope__scaling__type": "yarn", "rope__scaling__original_context_length": 512}


@pytest.fixture
def no_llama_cpp(monkeypatch):
    monkeypatch.setattr(gguf_file, "find_spec", lambda _: None)


def load(path, **settings):
    return backend._open(Settings(model=path, **settings)).load(2048, 20)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"extra": {"rope_freqs.weight": (16,), "output.weight": (290, 256)}}),
        ("llama", {"rope__freq_base": 500.0, "rope__scaling__factor": 2.0}),
        ("llama", {"attention__sliding_window": 9}),
        ("qwen2", {**YARN, "rope__scaling__factor": 4.0}),
        ("qwen3", {"attention__key_length": 48, "attention__value_length": 48}),
        ("smollm3", {}),
        ("llama", {"split": True}),
    ],
)
def test_each_family_gives_llama_cpps_logits(tmp_path, family, changes):
    path = save_mixed_gguf(tmp_path, ["F32"], family, **changes)
    ours, theirs = load(path), on_llama_cpp(path)
    assert isinstance(ours.runner, KernelRunner)
    actual, expected = (
        each.run([Chunk(each.new_cache(), 0, TOKENS, range(len(TOKENS)))])[0]
        for each in (ours.runner, theirs.runner)
    )
    np.testing.assert_allclose(actual, expected, atol=0.05)  # their attention sums in 16 bits


async def test_without_llama_cpp_it_chats_and_keeps_caches_in_files(tmp_path, no_llama_cpp):
    path = save_mixed_gguf(tmp_path, ["Q4_K", "Q6_K"])
    files = {"cache_dir": tmp_path / "caches", "store": str(tmp_path / "chats.db")}
    async with serve(path, max_tokens=6, **files) as server, server.connect() as chat:
        await ask(chat, "what is the universe " * 9)
        await eventually(lambda: server.metric("cache_files_total", event="written"))
        session = chat.ready.session
        async with server.connect() as other:
            await ask(other, "what is the universe " * 9)
            expected = await ask(other, "why?")
    async with (
        serve(path, max_tokens=6, **files) as server,
        server.connect(session=session) as chat,
    ):
        assert (await ask(chat, "why?")).text == expected.text
        assert server.metric("cache_files_total", event="read") == 1


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"family": "gemma2"}, "its architecture is gemma2"),
        ({"kinds": ["IQ4_NL"]}, "it has weights of the type IQ4_NL"),
        ({"extra": {"blk.0.ffn_gate_inp.weight": (8, 256)}}, "the tensor blk.0.ffn_gate_inp"),
        ({"extra": {"blk.0.attn_q.scale": (1,)}}, "the tensor blk.0.attn_q.scale"),
        ({"attention__head_count": [8, 4]}, "layer by layer"),
        ({"family": "qwen2", "extra": {"rope_freqs.weight": (16,)}}, "the tensor rope_freqs"),
        ({"rope__scaling__type": "longrope"}, "its RoPE is longrope"),
        ({"rope__dimension_count": 16}, "its attention is of an unusual kind"),
    ],
)
def test_what_the_kernels_cannot_run_says_what_to_install(tmp_path, no_llama_cpp, changes, reason):
    with pytest.raises(SetupError, match=rf"needs llama.cpp, since .*{reason}.*earlyfill\[gguf\]"):
        load(save_mixed_gguf(tmp_path, **{"kinds": ["Q8_0"], **changes}))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"extra": {"blk.1.ffn_up.weight": None}}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"extra": {"token_embd.weight": (280, 256)}}, "token_embd.weight has the shape"),
        ({"extra": {"blk.0.ffn_norm.weight": (255,)}}, "ffn_norm.weight has the shape"),
        ({"feed_forward_length": 1024}, "ffn_gate.weight has the shape"),
        ({"attention__head_count_kv": 3}, "heads"),
        ({"attention__head_count_kv": 0}, "head_count_kv"),
        ({"rope__freq_base": 0.0}, "freq_base"),
        ({"block_count": 1}, "blk.1.* has no place"),
        ({"block_count": 2**31}, "lacks the tensor blk.2"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(tmp_path, no_llama_cpp, changes, problem):
    with pytest.raises(SetupError, match=problem):
        load(save_mixed_gguf(tmp_path, ["Q8_0"], **changes))


def test_llama_cpp_keeps_a_gpu_and_a_processor_without_a_tuned_path(tmp_path, monkeypatch):
    need_llama_cpp()
    path = save_tiny_gguf(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("llama_cpp.llama_supports_gpu_offload", lambda: True)
        assert "GPU" in load(path).rounding
        assert isinstance(load(path, device="cpu").runner, KernelRunner)
    monkeypatch.setattr(gguf_file, "usable_paths", lambda: [PORTABLE])
    assert not isinstance(load(path).runner, KernelRunner)
    monkeypatch.setattr(gguf_file, "find_spec", lambda _: None)
    assert isinstance(load(path).runner, KernelRunner)


def test_a_real_files_replies_end_at_llama_cpps_tokens(ollama):
    need_llama_cpp()
    import llama_cpp

    path = str(ollama.gguf("smol"))
    header = llama_cpp.Llama(path, vocab_only=True, verbose=False)
    vocab = llama_cpp.llama_model_get_vocab(header.model)
    theirs = {each for each in range(header.n_vocab()) if llama_cpp.llama_vocab_is_eog(vocab, each)}
    assert end_tokens(build_tokenizer(path), read_metadata(path)) == theirs


def test_marks_keep_the_files_ids_and_no_other_token_reaches_the_kernels(tmp_path, caplog):
    path = save_tiny_gguf(tmp_path, splitter="deepseek-coder", mark="<｜User｜>")
    tokenizer, runner = build_tokenizer(path), load(path).runner
    assert (tokenizer.encode("<｜User｜><|im_end|>"), len(tokenizer)) == ([0, 1], 290)
    assert tokenizer.decode([0, 1]) == "<｜User｜><|im_end|>"
    assert "cut into other tokens" in caplog.text
    with pytest.raises(ValueError, match="outside the model's vocabulary"):
        runner.run([Chunk(runner.new_cache(), 0, [290])])


def test_a_missing_or_truncated_part_is_named(tmp_path):
    path = save_mixed_gguf(tmp_path, ["Q8_0"], split=True)
    (second,) = tmp_path.glob("*-00002-of-*")
    for damage in (lambda: second.write_bytes(second.read_bytes()[:-900]), second.unlink):
        damage()
        with pytest.raises(SetupError, match=second.name):
            load(path)


async def test_a_real_model_drafts_and_keeps_control_tokens_as_text(ollama):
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
    need_llama_cpp()
    word = "Ġunivers"
    path = save_tiny_gguf(tmp_path, splitter=splitter, unmerged=word)
    import llama_cpp

    theirs = llama_cpp.Llama(path, vocab_only=True, verbose=False).tokenize(b"the univers", False)
    tokenizer = backend._open(Settings(model=path)).tokenizer
    assert tokenizer.encode("the univers", add_special_tokens=False) == theirs
    assert (word in tokenizer.convert_ids_to_tokens(theirs)) == is_whole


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
        (lambda path: path.write_bytes(path.read_bytes()[:900]), {}, "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9000]), {}, "cut short"),
        (lambda path: path.write_bytes(b"PK" + path.read_bytes()), {}, "not a GGUF file"),
        (str, {"dtype": "float16"}, "--dtype"),
        (str, {"kv_memory": "1KiB"}, "--kv-memory"),
    ],
)
def test_what_cannot_be_served_is_refused_in_one_line(tmp_path, capfd, damage, settings, message):
    damage(Path(path := save_tiny_gguf(tmp_path)))
    with pytest.raises(SetupError, match=message) as refusal:
        backend.load_backend(Settings(model=path, **settings), Metrics())
    assert "\n" not in str(refusal.value) + capfd.readouterr().err
