"""This module says what the backend needs from a model's files, whatever their format."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import joblib

from ...engine.runners.interface import Runner
from ...engine.sampler import Sampler
from ...engine.scheduler import PassSizes
from ...settings import Settings


class Loaded(NamedTuple):
    runner: Runner[Any]
    memory: int  # bytes, for all caches
    vocabulary: int  # the number of logits, which need not be the tokenizer's size
    end_tokens: Collection[int]
    sampler: Sampler  # with the model's own settings
    rounding: str  # why its logits' bits depend on how the work is cut, if they do
    shares_caches: bool = False  # whether a fork costs no copy
    tile: int = 1  # it computes this many rows at once, used or not
    sizes: PassSizes | None = None  # if they needn't be measured


class Source(Protocol):
    """A source opens quickly, so that bad settings are reported before the weights are read."""

    tokenizer: Any
    longest_context: int | None

    def load(self, context_tokens: int, system_tokens: int) -> Loaded: ...


def threads(settings: Settings) -> int:
    """Return the thread count. joblib heeds a container's CPU quota and affinity; torch doesn't."""
    count: int = settings.threads or joblib.cpu_count(only_physical_cores=True)
    return count
