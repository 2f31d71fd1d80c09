"""Any causal model, on any device, through transformers' own forward pass."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache

from .interface import Chunk, Logits, PassInterruptedError


class TransformersRunner:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._interrupted = False

    def new_cache(self) -> DynamicCache:
        # Given no config, it keeps every position even of a sliding window, so it can roll back.
        return DynamicCache()

    def fork(self, cache: DynamicCache) -> DynamicCache:
        return copy.deepcopy(cache)

    def truncate(self, cache: DynamicCache, length: int) -> None:
        cache.crop(length - cache.get_seq_length())

    def run(self, chunks: Sequence[Chunk[DynamicCache]]) -> list[Logits]:
        """One chunk after the other, so it can be interrupted only between two."""
        results, self._interrupted = [], False
        for chunk in chunks:
            if self._interrupted:
                raise PassInterruptedError
            results.append(self._run_one(chunk))
        return results

    def interrupt(self) -> None:
        self._interrupted = True

    def size(self, length: int, shared: int) -> int:
        return length * sum(tensor.nbytes for tensor in self._one_position)

    def export(self, cache: DynamicCache, length: int) -> NDArray[np.float32]:
        """A row for each position, since layers may differ in shape."""
        rows = [tensor[0, :, :length].transpose(0, 1).flatten(1) for tensor in _tensors(cache)]
        return torch.cat(rows, dim=1).float().cpu().numpy()

    def restore(self, exported: NDArray[np.float32]) -> DynamicCache:
        likes = self._one_position
        rows = torch.from_numpy(exported).split([like.numel() for like in likes], dim=1)
        tensors = [
            each.unflatten(1, (like.shape[1], -1)).transpose(0, 1)[None].to(like)
            for each, like in zip(rows, likes, strict=True)
        ]
        cache = self.new_cache()
        for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            cache.update(keys, values, layer)
        return cache

    def close(self) -> None:
        pass

    @cached_property
    def _one_position(self) -> list[torch.Tensor]:
        cache = self.new_cache()
        self._run_one(Chunk(cache, 0, [0]))
        return _tensors(cache)

    @torch.no_grad()
    def _run_one(self, chunk: Chunk[DynamicCache]) -> Logits:
        self.truncate(chunk.cache, chunk.start)
        from_end = [row - len(chunk.tokens) for row in chunk.logit_rows]
        logits = self._model(
            input_ids=torch.tensor([chunk.tokens], device=self._model.device),
            cache=chunk.cache,
            use_cache=True,
            logits_to_keep=-min(from_end, default=-1),
        ).logits
        rows: Logits = logits[0, from_end].float().cpu().numpy()
        return rows


def _tensors(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
