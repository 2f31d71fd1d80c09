"""This module holds the quantised kernels against the processor's limits, and against float32."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean, median
from typing import Any

import gguf
import numpy as np
import torch
from llvmlite import ir
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.gguf import read_gguf_metadata

from earlyfill.engine.runners.interface import Chunk
from earlyfill.engine.runners.kernel_runner import KernelRunner
from earlyfill.engine.runners.kernels.dots import DotPath, usable_paths
from earlyfill.engine.runners.kernels.emitter import I32, Value, function, repeat
from earlyfill.engine.runners.kernels.from_gguf import GgufWeights
from earlyfill.engine.runners.kernels.layout import Weights
from earlyfill.engine.runners.kernels.routines import compile_module
from earlyfill.engine.runners.kernels.vectors import WIDTH

from .page import table
from .run import Run

_PROMPT_ROWS, _ROUNDS = 64, 15
_CHAINS, _STEPS, _LOOPS = 8, 8, 1_000_000
_TEXTS, _TEXT_TOKENS = 8, 384


def shares_of_limits(file: Path) -> str:
    """Time passes without a socket, in turns with loops that do nothing but multiply or read."""
    threads, path, weights = torch.get_num_threads(), usable_paths()[0], _weights(file)
    runner = KernelRunner(weights, threads)
    cache, memory = runner.new_cache(), torch.from_numpy(weights.memory).view(torch.int64)
    engine = compile_module(_multiplying_loop(path))
    loop = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(
        engine.get_function_address("loop")
    )
    with ThreadPoolExecutor(threads) as pool:
        work: list[Callable[[], Any]] = [
            lambda: list(pool.map(partial(loop, weights.memory.ctypes.data), [_LOOPS] * threads)),
            partial(runner.run, [Chunk(cache, 0, range(_PROMPT_ROWS), [0])]),
            memory.sum,
            partial(runner.run, [Chunk(cache, 0, [0], [0])]),
        ]
        rounds = [[_seconds(each) for each in work] for _ in range(_ROUNDS)]
    runner.close()
    multiplying, prompt, reading, token = map(median, zip(*rounds, strict=True))
    most_products = threads * _LOOPS * _CHAINS * _STEPS * 4 * path.lanes / multiplying
    products = int((weights.matrices["panels"] * weights.matrices["inputs"]).sum()) * WIDTH
    rates = {
        f"a prompt, in billions of products a second with {path.name}": (
            products * _PROMPT_ROWS / prompt,
            most_products,
        ),
        "a token, in GB of weights a second": (memory.nbytes / token, memory.nbytes / reading),
    }
    rows = [
        [name, f"{a / 1e9:.0f}", f"{b / 1e9:.0f}", f"{a / b:.0%}"] for name, (a, b) in rates.items()
    ]
    return table(["pass", "the kernels", "the limit", "share"], rows)


def divergences(file: Path, model: str, run: Run) -> str:
    """llama.cpp runs here as it comes, with all its fast paths."""
    import llama_cpp

    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [
        tokens[:_TEXT_TOKENS]
        for tokens in tokenizer([*topics.values()], verbose=False)["input_ids"]
    ]
    texts = [each for each in texts if len(each) == _TEXT_TOKENS][: run.capped(_TEXTS)]
    unpacked = _unpacked(file, model)
    ours = KernelRunner(_weights(file), torch.get_num_threads())
    theirs = llama_cpp.Llama(str(file), n_ctx=_TEXT_TOKENS, logits_all=True, verbose=False)
    results: dict[str, list[float]] = {"the kernels": [], "llama.cpp": []}
    for tokens in texts:
        with torch.no_grad():
            expected = unpacked(torch.tensor([tokens])).logits[0].log_softmax(-1)
        theirs.reset()
        theirs.eval(tokens)
        (logits,) = ours.run([Chunk(ours.new_cache(), 0, tokens, range(len(tokens)))])
        for means, each in zip(
            results.values(), (logits, theirs.scores[: len(tokens)]), strict=True
        ):
            actual = torch.from_numpy(np.array(each)).log_softmax(-1)
            means.append(float((expected.exp() * (expected - actual)).sum(-1).mean()))
    ours.close()
    rows = [[name, f"{fmean(means):.5f}"] for name, means in results.items()]
    return table(["logits of", "mean KL divergence from float32"], rows)


@torch.no_grad()
def _unpacked(file: Path, name: str) -> Any:
    """Give transformers' model the file's weights, as the gguf package reads them."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    tensors = {each.name: each for each in gguf.GGUFReader(file).tensors}
    for key, weight in model.named_parameters():
        stored = tensors[names.get_name(key, [".weight"]) or key]
        values = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # the file pairs neighbours for RoPE
            values = values.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2)
        weight.copy_(values.reshape(weight.shape))
    return model


def _weights(file: Path) -> Weights:
    return GgufWeights(str(file), read_gguf_metadata(str(file))[0]).pack()


def _seconds(work: Callable[[], Any]) -> float:
    time.sleep(0.05)  # for the last one's threads to stop spinning
    work()  # wakes its own
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _multiplying_loop(path: DotPath) -> str:
    """Write a function that sums products of 4-bit codes, in registers and with no scaling."""
    module = ir.Module()
    memory, count = function(module, "loop", 2)
    codes = memory.load(I32, path.lanes)

    def add(_index: Value, sums: list[Value]) -> list[Value]:
        # Pinning hides from LLVM that all the products are equal.
        return path.accumulate(sums, lambda _: [(codes.pinned(), codes) for _ in sums], _STEPS, 4)

    for total in repeat(count, add, [codes] * _CHAINS):
        total.pinned()
    count.builder.ret_void()
    return str(module)
