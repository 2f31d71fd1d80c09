"""What two texts, or two lists of tokens, have in common."""

from collections.abc import Sequence


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of their common prefix."""
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
