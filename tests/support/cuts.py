"""A runner's work, cut at random."""

import numpy as np

from earlyfill.engine.runners.interface import Chunk
from tests.support.gguf_files import VOCABULARY


def check_same_bits(runner, cold, rng, rows):
    """Compute so many rows with forks, rollbacks and neighbours, and compare with one cold pass."""
    tokens = rng.choices(range(VOCABULARY), k=170)
    (expected,) = cold.run([Chunk(cold.new_cache(), 0, tokens, range(len(tokens)))])
    held = [(runner.new_cache(), 0) for _ in range(3)]  # each with its right tokens
    while rows > 0:
        if rng.random() < 0.1:
            cache, length = rng.choice(held)
            held[rng.randrange(3)] = runner.fork(cache), length
        chunks = []
        for at in rng.sample(range(3), rng.randint(1, 3)):
            cache, length = held[at]
            start = min(length, rng.choice([length] * 6 + [rng.randrange(170)]), 169)
            right = tokens[start : start + rng.choice([1, 1, 1, 2, 3, 9, 70])]
            wanted = sorted(rng.sample(range(len(right)), rng.randint(0, len(right))))
            chunks.append(Chunk(cache, start, right + [7] * rng.choice([0, 0, 1, 5]), wanted))
            held[at], rows = (cache, start + len(right)), rows - len(chunks[-1].tokens)
        for chunk, logits in zip(chunks, runner.run(chunks), strict=True):
            wanted = [chunk.start + row for row in chunk.logit_rows]
            np.testing.assert_array_equal(logits, expected[wanted])
