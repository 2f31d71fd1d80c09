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


class PassInterruptedError(Exception):
    """The caches are intact before each chunk's start."""


class Runner(Protocol[Cache]):
    def new_cache(self) -> Cache: ...

    def fork(self, cache: Cache) -> Cache:
        """A cache with the same contents. Writing to either leaves the other alone."""

    def truncate(self, cache: Cache, length: int) -> None:
        """Let go of all but the first `length` positions."""

    def run(self, chunks: Sequence[Chunk[Cache]]) -> list[Logits]:
        """One forward pass. Returns [logit row, vocabulary] for each chunk."""

    def interrupt(self) -> None:
        """From any thread: have the pass in flight, if any, raise PassInterruptedError soon."""

    def size(self, length: int, shared: int) -> int:
        """Bytes for `length` positions, in a fork that hasn't written to the first `shared`."""

    def export(self, cache: Cache, length: int) -> NDArray[np.float32]:
        """The first `length` positions, and no trace of later ones. For any thread."""

    def restore(self, exported: NDArray[np.float32]) -> Cache:
        """For any thread."""

    def close(self) -> None: ...
