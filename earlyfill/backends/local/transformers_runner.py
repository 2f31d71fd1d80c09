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

    @torch.no_grad()
    def rolls_back_correctly(self) -> bool:
        """A recurrent layer gives no error when cropped, only wrong logits. So try it."""
        wanted, mistyped = list(range(10, 22)), list(range(30, 36))
        whole = torch.tensor([wanted], device=self._model.device)
        expected = self._model(input_ids=whole, use_cache=False).logits[0, 6:].float().cpu().numpy()
        cache = self.new_cache()
        try:
            self._run_one(Chunk(cache, 0, wanted[:6] + mistyped))
            actual = self._run_one(Chunk(cache, 6, wanted[6:], range(6)))
        except Exception:  # each architecture has its own way to reject a plain cache
            return False
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        return bool(
            cache.get_seq_length() == len(wanted)
            and abs(actual - expected).max() <= tolerance * abs(expected).max()
        )
