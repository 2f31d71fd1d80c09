"""The engine needs two things of a model: caches, and a forward pass over several of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Logits: TypeAlias = NDArray[np.float32]
Cache = TypeVar("Cache")


@dataclass(frozen=True)
class Chunk(Generic[Cache]):
    """A chunk holds tokens to compute at `start`. They overwrite the cache from there on."""

    cache: Cache
    start: int
    tokens: Sequence[int]
    logit_rows: Sequence[int] = ()  # which of `tokens` need logits


class PassInterruptedError(Exception):
    """A pass was interrupted. Each cache is still intact before its chunk's start."""


class Runner(Protocol[Cache]):
    has_checkpoints: bool
    """If this is true, a cache rolls back only to some positions, and chunks must start there."""

    def new_cache(self) -> Cache: ...

    def fork(self, cache: Cache) -> Cache:
        """Return a cache with the same contents. Writing to either leaves the other alone."""

    def truncate(self, cache: Cache, length: int) -> int:
        """Drop all but the first `length` positions, and return how many could be kept."""

    def run(self, chunks: Sequence[Chunk[Cache]]) -> Sequence[Logits]:
        """Run one pass. Return an array of [logit row, vocabulary] for each chunk."""

    def interrupt(self) -> None:
        """Make any pass in flight raise PassInterruptedError soon. Any thread may call this."""

    def size(self, length: int, shared: int) -> int:
        """Return the bytes for `length` positions, in a fork that shares the first `shared`."""

    def close(self) -> None: ...


@runtime_checkable
class ExportingRunner(Runner[Cache], Protocol):
    """This kind of runner has caches that can be kept in files."""

    def export(self, cache: Cache, length: int) -> NDArray[np.floating]:
        """Return the first `length` positions, with no trace of later ones, on any thread."""

    def restore(self, exported: NDArray[np.floating]) -> Cache:
        """Make a cache from what `export` returned. Any thread may call this."""
