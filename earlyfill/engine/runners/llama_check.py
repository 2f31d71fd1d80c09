"""This check finds out whether llama.cpp's logits depend on how the work is cut."""

import random
from contextlib import suppress

import numpy as np

from .interface import Chunk, Logits
from .llama_runner import LlamaCache, LlamaRunner

_TILES = (1, 2, 4)  # most types of weights take other kernels for a single row, but K-quants don't


def make_exact(runner: LlamaRunner, vocabulary: int) -> bool:
    """Give the runner the least padding with which it passes, and tell whether any does."""
    tokens = random.Random(0).choices(range(vocabulary), k=runner.pass_rows[-1])
    with suppress(RuntimeError):  # it can't move this kind of cache
        (expected,) = runner.run(
            [Chunk(cache := runner.new_cache(), 0, tokens, range(len(tokens)))]
        )
        for tile in _TILES:
            runner.tile = tile
            if _gives_same_bits(runner, runner.fork(cache), tokens, expected):
                return True
    return False


def _gives_same_bits(
    runner: LlamaRunner, cache: LlamaCache, tokens: list[int], expected: Logits
) -> bool:
    """Compute the tokens again in a pass of each smaller size, beside a neighbour that rolls back.

    The smallest comes first, since it is the likeliest to differ. Each piece builds on the last.
    """
    neighbour, start = runner.new_cache(), 1
    for size in runner.pass_rows[:-1]:
        runner.compact()
        beside = size // 3
        rows = range(start, start + size - beside)
        chunks = [Chunk(neighbour, 0, tokens[:beside], range(beside))] * bool(beside)
        chunks.append(Chunk(cache, start, tokens[start : rows.stop], range(len(rows))))
        if not np.array_equal(runner.run(chunks)[-1], expected[rows]):
            return False
        start += size // 2
    return True
