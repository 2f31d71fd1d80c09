"""Any causal model, on any device, through transformers' own forward pass."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache

from .runner import Chunk, Logits


class TransformersRunner:
    def __init__(self, model: Any) -> None:
        self._model = model

    def new_cache(self) -> DynamicCache:
        # Given no config, it keeps every position even of a sliding window, so it can roll back.
        return DynamicCache()

    def fork(self, cache: DynamicCache) -> DynamicCache:
        return copy.deepcopy(cache)

    def truncate(self, cache: DynamicCache, length: int) -> None:
        cache.crop(length - cache.get_seq_length())

    def run(self, chunks: Sequence[Chunk[DynamicCache]]) -> list[Logits]:
        return [self._run_one(chunk) for chunk in chunks]

    def close(self) -> None:
        pass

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
