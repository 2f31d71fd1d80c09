"""This runner runs any attention model on any device, through transformers' own forward pass.

Chunks are padded on the left into one batch. The model's own attention then applies, with any
window, cap or bias, and a layer takes as many kernel launches for many conversations as for one.
The batch stays from pass to pass, and is written in place while its caches' ends stay in line.
"""

import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from .interface import Chunk, Logits, PassInterruptedError

# Padding may double a batch's rows, or its cached positions, and add this many more.
_SPARE_ROWS, _SPARE_POSITIONS = 32, 1024
_BLOCK = 64  # a batch's room grows by this many positions


@dataclass(eq=False)
class RowCache:
    """Each position has a row of all layers' keys and values."""

    rows: torch.Tensor
    batch: "_Batch | None" = None  # if the rows lie in one, which may then be written in place


@dataclass(eq=False)
class _Batch:
    rows: torch.Tensor  # by cache and position
    caches: list["weakref.ref[RowCache]"]
    offsets: list[int]  # the padding before each cache

    def length_for(self, chunks: Sequence[Chunk[RowCache]]) -> int | None:
        """Return where the chunks would all end in this batch, if they are its own and fit."""
        if [each() for each in self.caches] != [chunk.cache for chunk in chunks]:
            return None
        end, *others = (sum(each) for each in zip(self.offsets, map(_end, chunks), strict=True))
        return end if end <= self.rows.shape[1] and set(others) <= {end} else None

    def dissolve(self, but: Collection[RowCache] = ()) -> None:
        """Write to it no more. A view would keep all of it in memory, so each cache gets a copy."""
        for cache in filter(None, (each() for each in self.caches)):
            if cache.batch is self:
                is_copied = len(self.caches) > 1 and cache not in but
                cache.rows, cache.batch = cache.rows.clone() if is_copied else cache.rows, None


class TransformersRunner:
    """This runner batches chunks. Without `batches`, it runs them one after the other."""

    has_checkpoints = False

    def __init__(self, model: Any, batches: bool = True) -> None:
        self._model, self._batches = model, batches
        self._interrupted = False
        self._shared: set[_Batch] = set()  # the last pass's batches of several caches
        sample: Any = DynamicCache()
        with torch.no_grad():
            model(torch.zeros(1, 1, dtype=torch.long, device=model.device), cache=sample)
        # A layer that uses another's keys has none.
        self._has_keys = [layer.keys is not None for layer in sample.layers]
        tensors = [
            t for layer in sample.layers for t in (layer.keys, layer.values) if t is not None
        ]
        self._shapes = [(each.shape[1], each.shape[3]) for each in tensors]  # heads, and their size
        self._empty = tensors[0].new_zeros(0, sum(each.numel() for each in tensors))

    def new_cache(self) -> RowCache:
        return RowCache(self._empty)

    def fork(self, cache: RowCache) -> RowCache:
        if cache.batch:
            cache.batch.dissolve()
        return RowCache(cache.rows)

    def truncate(self, cache: RowCache, length: int) -> int:
        cache.rows = cache.rows[:length]
        return length

    @torch.no_grad()
    def run(self, chunks: Sequence[Chunk[RowCache]]) -> list[Logits]:
        """Run the chunks in batches. An interrupt takes effect only between two batches."""
        results: dict[int, torch.Tensor] = {}
        self._interrupted = False
        for batch in _batched(chunks) if self._batches else ([each] for each in chunks):
            if self._interrupted:
                raise PassInterruptedError
            results |= zip(map(id, batch), self._forward(batch), strict=True)
        shared = {c.cache.batch for c in chunks if c.cache.batch and len(c.cache.batch.caches) > 1}
        for each in self._shared - shared:
            each.dissolve()
        self._shared = shared
        return to_host([results[id(chunk)] for chunk in chunks])

    def interrupt(self) -> None:
        self._interrupted = True

    def size(self, length: int, shared: int) -> int:
        return int(_in_blocks(length) * self._empty.shape[1] * self._empty.element_size())

    def export(self, cache: RowCache, length: int) -> NDArray[np.float32]:
        return cache.rows[:length].float().cpu().numpy()

    def restore(self, exported: NDArray[np.float32]) -> RowCache:
        return RowCache(torch.from_numpy(exported).to(self._empty))

    def close(self) -> None:
        pass

    def _forward(self, chunks: list[Chunk[RowCache]]) -> list[torch.Tensor]:
        device, ends = self._model.device, [_end(chunk) for chunk in chunks]
        batch, length = self._batch_for(chunks)
        width, rows = max(len(chunk.tokens) for chunk in chunks), batch.rows[:, :length]
        padded = [[-1] * (width - len(chunk.tokens)) + list(chunk.tokens) for chunk in chunks]
        ids = torch.tensor(padded, device=device)
        positions = (
            torch.arange(-length, 0, device=device) + torch.tensor(ends, device=device)[:, None]
        )
        from_end = [[row - len(chunk.tokens) for row in chunk.logit_rows] for chunk in chunks]
        logits = self._model(
            input_ids=ids.clamp(min=0),
            attention_mask=(positions >= 0).long() if any(batch.offsets) else None,
            position_ids=positions[:, -width:].clamp(min=0),
            cache=self._cache_in(rows, is_new=ids >= 0),
            use_cache=True,
            logits_to_keep=-min(min(each, default=-1) for each in from_end),
        ).logits
        for row, chunk, end in zip(rows, chunks, ends, strict=True):
            chunk.cache.rows = row[length - end :]
        return [each[wanted].float() for each, wanted in zip(logits, from_end, strict=True)]

    def _batch_for(self, chunks: list[Chunk[RowCache]]) -> tuple[_Batch, int]:
        """Return a batch that holds these caches, and the position at which their chunks end."""
        caches = [chunk.cache for chunk in chunks]
        if (batch := caches[0].batch) and (length := batch.length_for(chunks)):
            return batch, length
        for each in {cache.batch for cache in caches if cache.batch}:
            each.dissolve(but=caches)
        length = max(map(_end, chunks))
        rows = self._empty.new_zeros(len(chunks), _in_blocks(length), self._empty.shape[1])
        offsets = [length - _end(chunk) for chunk in chunks]
        batch = _Batch(rows, list(map(weakref.ref, caches)), offsets)
        for row, chunk, offset in zip(rows, chunks, offsets, strict=True):
            kept = row[offset : offset + chunk.start].copy_(chunk.cache.rows[: chunk.start])
            chunk.cache.rows, chunk.cache.batch = kept, batch
        return batch, length

    def _cache_in(self, rows: torch.Tensor, is_new: torch.Tensor) -> DynamicCache:
        parts = rows.split([heads * size for heads, size in self._shapes], dim=2)
        views = (
            p.unflatten(2, s).transpose(1, 2) for p, s in zip(parts, self._shapes, strict=True)
        )
        cache: Any = DynamicCache()
        cache.layers = [
            _LayerInBatch(next(views), next(views), is_new) if has_keys else DynamicLayer()
            for has_keys in self._has_keys
        ]
        return cache  # type: ignore[no-any-return]


class _LayerInBatch(DynamicLayer):
    """This layer writes a pass's keys and values into the room at the end of the batch's rows."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, is_new: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._whole, self._is_new = (keys, values), is_new[:, None, :, None]
        self._past = keys.shape[2] - is_new.shape[1]
        self.keys, self.values = keys[:, :, : self._past], values[:, :, : self._past]
        self.is_initialized, self.device = True, keys.device

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # A short chunk's padding lies over its last cached positions, which must stay.
        for whole, new in zip(self._whole, (key_states, value_states), strict=True):
            room = whole[:, :, self._past :]
            room.copy_(torch.where(self._is_new, new, room))
        self.keys, self.values = self._whole
        return self._whole


def to_host(logits: list[torch.Tensor]) -> list[Logits]:
    """Fetch a pass's logits together, so that a GPU is waited for once, and not for each row."""
    starts = np.cumsum([len(each) for each in logits[:-1]], dtype=int)
    return np.split(torch.cat(logits).cpu().numpy(), starts)


def _in_blocks(positions: int) -> int:
    return positions + -positions % _BLOCK


def _end(chunk: Chunk[RowCache]) -> int:
    return chunk.start + len(chunk.tokens)


def _batched(chunks: Sequence[Chunk[RowCache]]) -> Iterator[list[Chunk[RowCache]]]:
    """Group the chunks into as few batches as the limits on padding allow."""

    def is_dense(sizes: list[int], spare: int) -> bool:
        return len(sizes) * max(sizes) <= 2 * sum(sizes) + spare

    batch: list[Chunk[RowCache]] = []
    for chunk in sorted(chunks, key=lambda each: (len(each.tokens), _end(each))):
        grown = [*batch, chunk]
        rows, positions = [len(each.tokens) for each in grown], list(map(_end, grown))
        if not (is_dense(rows, _SPARE_ROWS) and is_dense(positions, _SPARE_POSITIONS)):
            yield batch
            grown = [chunk]
        batch = grown
    yield batch
