"""Small operations on text."""

import random
from collections.abc import Sequence

_NOUNS = "apple river stone cloud horse table window garden letter mountain bread engine"


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of their common prefix."""
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def filler(words: int, rng: random.Random) -> str:
    """Text that no cache can hold already, with about a token to a word."""
    return " ".join([f"{rng.randrange(10**4):04}", *rng.choices(_NOUNS.split(), k=words)])
