import os

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from earlyfill import Settings
from earlyfill.backends.embedded.source import threads
from earlyfill.engine.runners import choice
from earlyfill.engine.runners.choice import load_runner, torch_dtype
from earlyfill.engine.runners.kernel_runner import KernelRunner
from earlyfill.engine.runners.kernels.from_transformers import pack
from earlyfill.engine.runners.transformers_runner import TransformersRunner
from tests.support.models import save_tiny_model
from tests.support.servers import ask, serve


def chosen(folder, **settings):
    settings = Settings(model=folder, device="cpu", **settings)
    return type(load_runner(settings, AutoConfig.from_pretrained(folder), threads(settings))[0])


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "smollm3"])
def test_the_llama_family_passes_the_check_in_16_bits(tmp_path, family):
    assert chosen(save_tiny_model(tmp_path, family, dtype=torch.bfloat16)) is KernelRunner


def no_compiler(model, consume):
    raise RuntimeError("LLVM")


@pytest.mark.parametrize(
    ("faulty_pack", "reason"),
    [
        (lambda model, consume: pack(model)._replace(rope_scale=1.01), "logits are off by"),
        (lambda model, consume: pack(model)._replace(norm_epsilon=np.nan), "logits are off by"),
        (no_compiler, "failed with RuntimeError('LLVM')"),
    ],
)
def test_faulty_kernels_give_way_to_transformers(tiny, monkeypatch, caplog, faulty_pack, reason):
    monkeypatch.setattr(choice, "pack", faulty_pack)
    assert chosen(tiny) is TransformersRunner
    assert reason in caplog.text


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_the_threads_follow_the_cores_that_the_process_may_use(tiny, caplog):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with caplog.at_level("INFO"):
            chosen(tiny)
    finally:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(len(cores))
    assert "for 1 threads" in caplog.text


@pytest.mark.parametrize(
    ("checkpoint", "device", "expected"),
    [
        (torch.bfloat16, "cpu", "float32"),
        (torch.float32, "mps", "bfloat16"),
        (torch.float16, "mps", "float16"),
    ],
)
def test_a_gpu_gets_16_bits(checkpoint, device, expected):
    assert torch_dtype("auto", checkpoint, torch.device(device)) == expected


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "float16"), ((9, 0), "bfloat16")])
def test_a_card_that_only_emulates_bfloat16_gets_float16(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert torch_dtype("auto", torch.bfloat16, torch.device("cuda")) == expected


def test_a_large_card_gets_a_large_cache_unless_one_is_given(monkeypatch):
    assert choice.cache_memory(Settings(device="cpu")) == 2 * 2**30
    monkeypatch.setattr(choice, "_device", torch.device)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (64 * 2**30, 80 * 2**30))
    assert choice.cache_memory(Settings(device="cuda")) == 16 * 2**30
    assert choice.cache_memory(Settings(device="cuda", kv_memory="1GiB")) == 2**30


async def test_transformers_can_serve_in_16_bits(tmp_path):
    folder = save_tiny_model(tmp_path, "gpt2")
    async with serve(folder, dtype="bfloat16", max_tokens=4) as server, server.connect() as chat:
        assert (await ask(chat, "why")).stats.output_tokens == 4
