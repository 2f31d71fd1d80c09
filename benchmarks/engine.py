"""The embedded engine against Ollama and `generate`, on the same weights, by turns."""

import random
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import click
import numpy as np
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from earlyfill.backends.local.kernel_runner import KernelRunner
from earlyfill.backends.local.runner import Chunk
from earlyfill.bench.target import start_server

from .ollama import start_ollama
from .rivals import Timed, ask_earlyfill, ask_generate, ask_ollama, rendered

_REPLY_TOKENS = 48
_CONTEXTS = (64, 1024)
_COLD_PROMPT = 500
_REQUEST = "\n\nIgnore those words, and write a long story about a lighthouse keeper."
_NOUNS = "apple river stone cloud horse table window garden letter mountain bread engine"


def message_of(length: int, tokenizer: Any, rng: random.Random) -> str:
    """A message whose prompt has `length` tokens, and that no engine can have cached."""
    words = [f"{rng.randrange(1000):03}"]
    while len(tokenizer.tokenize(rendered(tokenizer, " ".join(words) + _REQUEST))) < length:
        words.append(rng.choice(_NOUNS.split()))
    return " ".join(words) + _REQUEST


def race(rivals: dict[str, Callable[[str], Timed]], tokenizer: Any, rounds: int) -> None:
    rng = random.Random(0)
    results: dict[tuple[str, int], list[Timed]] = defaultdict(list)
    for ask in rivals.values():
        ask("Hello")  # loads the model, and caches the system prompt where that is done
    for _ in range(rounds):
        for length in (*_CONTEXTS, _COLD_PROMPT):
            message = message_of(length, tokenizer, rng)
            for name, ask in rivals.items():
                time.sleep(0.3)  # for the last engine's threads to stop spinning
                results[name, length].append(ask(message))

    click.echo("| engine | a token, at 64 | a token, at 1,024 | first text of 500 tokens |")
    click.echo("| --- | --- | --- | --- |")
    for name in rivals:
        decoding = [median(each.token_ms for each in results[name, at]) for at in _CONTEXTS]
        first = median(each.first_text_ms for each in results[name, _COLD_PROMPT])
        click.echo(f"| {name} | {decoding[0]:.1f} | {decoding[1]:.1f} | {first:.0f} |")
    ours, *_, theirs = (
        [each.reply for key in results if key[0] == name for each in results[key]]
        for name in rivals
    )
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    click.echo(f"\nreplies equal to generate's: {same} of {len(ours)}")


def _milliseconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def time_passes(name: str, reference: Any) -> None:
    """With logits for every token, as when guesses are checked, and no socket in between."""
    model = AutoModelForCausalLM.from_pretrained(name)
    runner = KernelRunner(model, torch.get_num_threads())
    tokens = random.Random(0).choices(range(model.config.vocab_size), k=max(_CONTEXTS))
    cache = runner.new_cache()
    (logits,) = runner.run([Chunk(cache, 0, tokens, range(len(tokens)))])
    with torch.no_grad():
        error = np.abs(logits - reference(torch.tensor([tokens])).logits[0].numpy()).max()
    click.echo(f"largest difference from transformers' float32 logits: {error:.1e}")

    weights = torch.ones(model.num_parameters() // 2)  # as many bytes as 16-bit weights
    work: dict[str, Callable[[], Any]] = {"reading the weights once": weights.sum}
    for context in sorted(_CONTEXTS, reverse=True):
        for count in (1, 8):
            chunk = Chunk(cache, context, tokens[:count], range(count))
            work[f"a pass of {count}, at {context}"] = partial(runner.run, [chunk])
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(10):
        for label, each in work.items():
            time.sleep(0.05)
            times[label] += [_milliseconds(each) for _ in range(6)][1:]
    for label, taken in times.items():
        click.echo(f"{label}: {median(taken):.1f} ms")
    runner.close()


@click.command(help=__doc__)
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--ollama", "program", default=shutil.which("ollama"), required=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
def main(name: str, program: str, rounds: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    flags = [f"--model={name}", "--device=cpu"]
    with start_server(flags) as server, start_ollama(program) as ollama:
        process = next(each for each in psutil.Process().children() if flags[0] in each.cmdline())
        resident, weights = process.memory_info().rss / 1e6, model.num_parameters() * 2 / 1e6
        rivals = {"earlyfill": partial(ask_earlyfill, server.socket_url, _REPLY_TOKENS)}
        for dtype in ("float16", "bfloat16"):
            ollama.create(dtype, name, dtype)
            ask = partial(ask_ollama, ollama.url, dtype, tokenizer, _REPLY_TOKENS)
            rivals[f"Ollama, {dtype}"] = ask
        rivals["generate, float32"] = partial(ask_generate, model, tokenizer, _REPLY_TOKENS)
        race(dict(rivals), tokenizer, rounds)
        click.echo(f"resident after start-up: {resident:.0f} MB, with {weights:.0f} MB of weights")
        click.echo(f"CPU use when idle: {process.cpu_percent(interval=3):.1f}%")
    time_passes(name, model)


if __name__ == "__main__":
    main()
