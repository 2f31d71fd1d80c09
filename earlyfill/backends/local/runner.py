"""What the engine needs of a model: caches, and a forward pass over several of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Logits: TypeAlias = NDArray[np.float32]
Cache = TypeVar("Cache")


@dataclass(frozen=True)
class Chunk(Generic[Cache]):
    """Tokens to compute at `start`. Whatever the cache held from there on is overwritten."""

    cache: Cache
    start: int
    tokens: Sequence[int]
    logit_rows: Sequence[int] = ()  # which of `tokens` need logits


class Runner(Protocol[Cache]):
    def new_cache(self) -> Cache: ...

    def fork(self, cache: Cache) -> Cache:
        """A cache with the same contents. Nothing writes to the original afterwards."""

    def truncate(self, cache: Cache, length: int) -> None:
        """Let go of all but the first `length` positions."""

    def run(self, chunks: Sequence[Chunk[Cache]]) -> list[Logits]:
        """One forward pass. Returns [logit row, vocabulary] for each chunk."""

    def close(self) -> None: ...
