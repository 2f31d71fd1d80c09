"""This module times the embedded engine, Ollama and `generate` in turn, on the same weights."""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from earlyfill.bench.target import start_server
from earlyfill.engine.runners.interface import Chunk
from earlyfill.engine.runners.kernel_runner import KernelRunner
from earlyfill.engine.runners.kernels.from_transformers import pack
from earlyfill.settings import DEFAULT_MODEL
from earlyfill.text import filler

from .ollama import start_ollama
from .page import table
from .rivals import Rival, Timed, ask_earlyfill, ask_generate, ask_in_turn, ask_ollama, rendered
from .run import Run

_REPLY_TOKENS = 48
_ROUNDS = 3
_CONTEXTS = (64, 1024)
_COLD_PROMPT = 500
_REQUEST = "\n\nIgnore those words, and write a long story about a lighthouse keeper."
_OURS, _REFERENCE = "earlyfill", "`generate`, float32"


def measure(run: Run) -> str:
    name = DEFAULT_MODEL
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    flags = [f"--model={name}", "--device=cpu"]
    with start_server(flags) as server, start_ollama() as ollama:
        process = next(each for each in psutil.Process().children() if flags[0] in each.cmdline())
        resident, weights = process.memory_info().rss / 1e6, model.num_parameters() * 2 / 1e6
        rivals: dict[str, Rival] = {_OURS: partial(ask_earlyfill, server, tokens=_REPLY_TOKENS)}
        for dtype in ("float16", "bfloat16"):
            ollama.create(dtype, name, dtype)
            ask = partial(ask_ollama, ollama.url, dtype, tokenizer, tokens=_REPLY_TOKENS)
            rivals[f"Ollama, {dtype}"] = ask
        rivals[_REFERENCE] = partial(ask_generate, model, tokenizer, tokens=_REPLY_TOKENS)
        speeds, same = _race(rivals, tokenizer, run.capped(_ROUNDS))
        idle = process.cpu_percent(interval=3)
    facts = {
        **_time_passes(name, model),
        "Replies equal to `generate`'s": same,
        "Resident memory after start-up": f"{resident:,.0f} MB, with {weights:.0f} MB of weights",
        "CPU use when idle": f"{idle:.1f}%",
    }
    return f"{speeds}\n\n{table(['in the same run', ''], facts.items())}"


def message_of(length: int, tokenizer: Any, seed: int) -> str:
    """Return the shortest filler message whose prompt has at least `length` tokens."""
    messages = (filler(words, random.Random(seed)) + _REQUEST for words in range(length))
    return next(
        each for each in messages if len(tokenizer.tokenize(rendered(tokenizer, each))) >= length
    )


def _race(rivals: dict[str, Rival], tokenizer: Any, rounds: int) -> tuple[str, str]:
    results: dict[int, list[dict[str, Timed]]] = defaultdict(list)
    ask_in_turn(rivals, "Hello")  # loads the model, and caches the system prompt where that is done
    for seed, length in enumerate((*_CONTEXTS, _COLD_PROMPT) * rounds):
        results[length].append(ask_in_turn(rivals, message_of(length, tokenizer, seed)))

    def row(name: str) -> list[str]:
        decoding = [median(each[name].token_ms for each in results[at]) for at in _CONTEXTS]
        first = median(each[name].first_text_ms for each in results[_COLD_PROMPT])
        return [name, *(f"{ms:.1f}" for ms in decoding), f"{first:,.0f}"]

    headings = ["engine", "a token, at 64 of context", "at 1,024", "first text of 500 cold tokens"]
    same = [each[_OURS].reply == each[_REFERENCE].reply for at in results for each in results[at]]
    return table(headings, map(row, rivals)), f"{sum(same)} of {len(same)}"


def _milliseconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def _time_passes(name: str, reference: Any) -> dict[str, str]:
    """Time passes without a socket, and with logits for every token as when checking guesses."""
    model = AutoModelForCausalLM.from_pretrained(name)
    runner = KernelRunner(pack(model), torch.get_num_threads())
    tokens = random.Random(0).choices(range(model.config.vocab_size), k=max(_CONTEXTS))
    cache = runner.new_cache()
    (logits,) = runner.run([Chunk(cache, 0, tokens, range(len(tokens)))])
    with torch.no_grad():
        error = np.abs(logits - reference(torch.tensor([tokens])).logits[0].numpy()).max()

    weights = torch.ones(model.num_parameters() // 2)  # as many bytes as 16-bit weights
    work: dict[object, Callable[[], Any]] = {"read": weights.sum}
    for context in sorted(_CONTEXTS, reverse=True):
        for count in (1, 8):
            chunk = Chunk(cache, context, tokens[:count], range(count))
            work[context, count] = partial(runner.run, [chunk])
    times: dict[object, list[float]] = defaultdict(list)
    for _ in range(10):
        for label, each in work.items():
            time.sleep(0.05)
            times[label] += [_milliseconds(each) for _ in range(6)][1:]
    runner.close()

    facts = {"The bandwidth limit: reading the weights once": f"{median(times['read']):.1f} ms"}
    for context in _CONTEXTS:
        one, eight = median(times[context, 1]), median(times[context, 8])
        label = f"A pass of 8 tokens against one, at {context:,} of context"
        facts[label] = f"{eight:.1f} / {one:.1f} ms ({eight / one:.2f}×)"
    return facts | {"Largest difference from transformers' float32 logits": f"{error:.1e}"}
