"""This runner runs recurrent and hybrid models through transformers' own forward pass."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .checkpoints import MOST_CHECKPOINTS, Checkpoints
from .interface import Chunk, Logits, PassInterruptedError
from .transformers_runner import to_host

_State: TypeAlias = list[dict[str, Any]]  # each layer's attributes, but for its keys and values
_BY_POSITION = ("keys", "values")


@dataclass
class RecurrentCache:
    layers: DynamicCache
    length: int = 0
    checkpoints: Checkpoints[_State] = field(default_factory=Checkpoints)


class RecurrentRunner:
    """Set `stepwise` for a model that can continue from a state only one token at a time."""

    has_checkpoints = True

    def __init__(self, model: Any, stepwise: bool = False) -> None:
        self._model, self._stepwise = model, stepwise
        self._interrupted = False

    def new_cache(self) -> RecurrentCache:
        cache: Any = DynamicCache(config=self._model.config)
        # A window would drop the positions that a rollback needs.
        cache.layers = [
            DynamicLayer() if type(each) is DynamicSlidingWindowLayer else each
            for each in cache.layers
        ]
        if any(getattr(each, "is_sliding", False) for each in cache.layers):
            raise NotImplementedError("a layer has both a state and a sliding window")
        return RecurrentCache(cache)

    def fork(self, cache: RecurrentCache) -> RecurrentCache:
        return RecurrentCache(copy.deepcopy(cache.layers), cache.length, cache.checkpoints.copy())

    def truncate(self, cache: RecurrentCache, length: int) -> int:
        if length < cache.length:
            cache.length, state = cache.checkpoints.rewind(length)
            if state:
                _return_to(cache.layers, state, cache.length)
            else:
                cache.layers = self.new_cache().layers
        return cache.length

    @torch.no_grad()
    def run(self, chunks: Sequence[Chunk[RecurrentCache]]) -> list[Logits]:
        """Run the chunks one after the other. An interrupt takes effect only between two."""
        results, self._interrupted = [], False
        for chunk in chunks:
            if self._interrupted:
                raise PassInterruptedError
            results.append(self._run_one(chunk))
        return to_host(results)

    def interrupt(self) -> None:
        self._interrupted = True

    def size(self, length: int, shared: int) -> int:
        state, position = self._bytes
        return (1 + MOST_CHECKPOINTS) * state + length * position

    def close(self) -> None:
        pass

    @cached_property
    def _bytes(self) -> tuple[int, int]:
        """Return the size in bytes of a state, and that of one position."""
        self.run([Chunk(cache := self.new_cache(), 0, [0])])
        state = _bytes_in(_state_of(cache.layers))
        return state, _bytes_in([vars(each) for each in cache.layers.layers]) - state

    def _run_one(self, chunk: Chunk[RecurrentCache]) -> torch.Tensor:
        cache, tokens = chunk.cache, list(chunk.tokens)
        if self.truncate(cache, chunk.start) != chunk.start:
            raise ValueError("a chunk must start where its cache can return to")
        if cache.checkpoints.is_due(chunk.start, len(tokens)):
            cache.checkpoints.add(chunk.start, _state_of(cache.layers))
        from_end = [row - len(tokens) for row in chunk.logit_rows]
        steps = [[token] for token in tokens] if self._stepwise and chunk.start else [tokens]
        logits = [self._forward(cache, step, -min(from_end, default=-1)) for step in steps]
        return torch.cat(logits)[from_end].float()

    def _forward(self, cache: RecurrentCache, tokens: list[int], kept: int) -> torch.Tensor:
        start, cache.length = cache.length, cache.length + len(tokens)
        logits: torch.Tensor = self._model(
            input_ids=torch.tensor([tokens], device=self._model.device),
            position_ids=torch.arange(start, cache.length, device=self._model.device)[None],
            cache=cache.layers,
            use_cache=True,
            logits_to_keep=kept,
        ).logits[0]
        return logits


def _state_of(cache: Any) -> _State:
    attributes = (vars(layer).items() for layer in cache.layers)
    return copy.deepcopy([{k: v for k, v in each if k not in _BY_POSITION} for each in attributes])


def _return_to(cache: Any, state: _State, length: int) -> None:
    for layer, attributes in zip(cache.layers, copy.deepcopy(state), strict=True):
        vars(layer).update(attributes)
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]


def _bytes_in(tree: Any) -> int:
    return sum(each.nbytes for each in tree_leaves(tree) if isinstance(each, torch.Tensor))
