"""This check finds out whether llama.cpp's logits depend on how the work is cut."""

import random
from contextlib import suppress

import numpy as np

from .interface import Chunk
from .llama_runner import LlamaRunner

_TILES = (1, 2, 4)  # most types of weights take other kernels for a single row, but K-quants don't
# Kernels commonly change at 2, 4, 8 and 16 rows. Each piece also gets a neighbour of so many rows.
_PIECES = ((1, 0), (2, 0), (3, 0), (1, 3), (4, 1), (6, 3))


def make_exact(runner: LlamaRunner, vocabulary: int) -> bool:
    """Give the runner the least padding with which it passes, and tell whether any does."""
    tokens = random.Random(0).choices(range(vocabulary), k=sum(rows for rows, _ in _PIECES))
    with suppress(RuntimeError):  # it can't move this kind of cache
        for tile in _TILES:
            runner.tile = tile
            if _gives_same_bits(runner, tokens):
                return True
    return False


def _gives_same_bits(runner: LlamaRunner, tokens: list[int]) -> bool:
    """Compute the tokens in one pass, and again in pieces, beside a neighbour that rolls back."""
    (expected,) = runner.run([Chunk(runner.new_cache(), 0, tokens, range(len(tokens)))])
    cache, neighbour, start = runner.new_cache(), runner.new_cache(), 0
    for rows, beside in _PIECES:
        runner.compact()
        chunks = [Chunk(neighbour, 0, tokens[:beside])] * bool(beside)
        chunks.append(Chunk(cache, start, tokens[start : start + rows], range(rows)))
        if not np.array_equal(runner.run(chunks)[-1], expected[start : start + rows]):
            return False
        start += rows
    return True
