"""What the engine needs of a model: caches, and a forward pass over several of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, runtime_checkable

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
    has_checkpoints: bool
    """Whether a cache can return only to some positions, at which a chunk must then start."""

    def new_cache(self) -> Cache: ...

    def fork(self, cache: Cache) -> Cache:
        """A cache with the same contents. Writing to either leaves the other alone."""

    def truncate(self, cache: Cache, length: int) -> int:
        """Let go of all but the first `length` positions. Returns how many it could keep."""

    def run(self, chunks: Sequence[Chunk[Cache]]) -> Sequence[Any]:
        """One forward pass. Each chunk gets an array or a tensor of [logit row, vocabulary]."""

    def interrupt(self) -> None:
        """From any thread: have the pass in flight, if any, raise PassInterruptedError soon."""

    def size(self, length: int, shared: int) -> int:
        """Bytes for `length` positions, in a fork that hasn't written to the first `shared`."""

    def close(self) -> None: ...


@runtime_checkable
class ExportingRunner(Runner[Cache], Protocol):
    """Its caches can be kept in files."""

    def export(self, cache: Cache, length: int) -> NDArray[np.float32]:
        """The first `length` positions, and no trace of later ones. For any thread."""

    def restore(self, exported: NDArray[np.float32]) -> Cache:
        """For any thread."""


def as_array(logits: Any) -> Logits:
    """A copy in main memory."""
    return np.array(logits if isinstance(logits, np.ndarray) else logits.cpu().numpy())
