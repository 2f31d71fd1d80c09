"""This runner runs a GGUF model on llama.cpp. Each cache is a sequence in one pool of cells."""

import ctypes
import math
import os
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NamedTuple

import llama_cpp as llama
import numpy as np

from .checkpoints import MOST_CHECKPOINTS, Checkpoints
from .interface import Chunk, Logits, PassInterruptedError
from .llama_cells import RESERVED_SEQUENCES, Cells, OrderedCells

# llama.cpp would take other kernels from 8 rows on. It reads this once, at its first pass.
os.environ.setdefault("GGML_CPU_TILED_MM", "0")
# If this is set, a lone token's attention is split among threads, at lengths beyond the check's.
os.environ.pop("LLAMA_KV_ROWS_DISABLE", None)

_MOST_ROWS = 512  # twice the largest pass size
# An exact pass has one of these sizes, so that the check can try each. From 64 rows on, attention
# sums in tiles.
_EXACT_ROWS = (*range(1, 9), 16, 32, 60)

_MOST_CACHES = 120
# For a branch that is forked before it has room, and for a system prompt that is being replaced.
_SPARE_CACHES, _SPARE_CELLS = 2, 64
_RECURRENT_PART = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_ABORTED = 2
# llama.cpp asks after every operation whether to stop, and a Python callback would wait for the
# GIL each time. The length of a string that is empty or not gives the same answer.
_IS_SET = ctypes.cast(
    ctypes.CDLL("msvcrt" if sys.platform == "win32" else None).strlen, llama.ggml_abort_callback
)


class Footprint(NamedTuple):
    """Both sizes are in bytes. Only a recurrent model has a state, which includes checkpoints."""

    position: int
    state: int


@dataclass(eq=False)
class LlamaCache:
    id: int
    length: int
    checkpoints: Checkpoints[Any]


class _Row(NamedTuple):
    sequence: int
    position: int
    token: int
    logits: Logits | None = None  # where they go, if they are wanted


class LlamaRunner:
    """The pool takes `memory` bytes from the start. A fork shares its cells until they differ.

    If it `keeps_order`, each token's sums are taken in one order, however the work is cut.
    """

    def __init__(
        self, model: Any, threads: int, memory: int, context_tokens: int, keeps_order: bool
    ) -> None:
        self.has_checkpoints = is_recurrent(model)
        self.tile = 1  # rows are padded to a multiple of this, if a kernel differs for fewer
        self._sizes = _EXACT_ROWS if keeps_order else range(1, _MOST_ROWS + 1)
        self._model, self._memory_bytes = model, memory
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        position, state = footprint(model)
        self._caches = max(2, min(_MOST_CACHES, memory // 2 // state)) if state else _MOST_CACHES
        room = max(0, memory - self._caches * state)
        self._cells = max(1, min(room // max(1, position), self._caches * context_tokens))
        sequences = self._caches + _SPARE_CACHES
        reserved = (1 + RESERVED_SEQUENCES) * keeps_order  # the first holds the padding
        self._padding, cells = sequences, self._cells + _SPARE_CELLS
        self._context = _new_context(model, cells, sequences + reserved, threads, keeps_order)
        self._pool = (
            OrderedCells(self._context, sequences + 1) if keeps_order else Cells(self._context)
        )
        self._batch = llama.llama_batch_init(_MOST_ROWS, 0, 1)
        self._free = list(reversed(range(sequences)))
        self._dropped: SimpleQueue[int] = SimpleQueue()  # any thread may drop a cache
        self._stop = ctypes.create_string_buffer(2)
        if not self.has_checkpoints:  # a state that is half written can't be repaired
            llama.llama_set_abort_callback(self._context, _IS_SET, ctypes.addressof(self._stop))

    @property
    def pass_rows(self) -> list[int]:
        """List the numbers of rows, and of rows with logits, that llama.cpp is ever given."""
        return [size for size in self._sizes if size % self.tile == 0]

    def new_cache(self) -> LlamaCache:
        self._reclaim()
        cache = LlamaCache(self._free.pop(), 0, Checkpoints())
        weakref.finalize(cache, self._dropped.put, cache.id)
        return cache

    def fork(self, cache: LlamaCache) -> LlamaCache:
        fork = self.new_cache()
        self._pool.fork(cache.id, fork.id)
        fork.length, fork.checkpoints = cache.length, cache.checkpoints.copy()
        return fork

    def truncate(self, cache: LlamaCache, length: int) -> int:
        if length >= cache.length:
            return cache.length
        if self.has_checkpoints:
            length, state = cache.checkpoints.rewind(length)
            if state:
                llama.llama_state_seq_set_data_ext(
                    self._context, state, len(state), cache.id, _RECURRENT_PART
                )
        self._pool.truncate(cache.id, length)
        cache.length = length
        return length

    def run(self, chunks: Sequence[Chunk[LlamaCache]]) -> list[Logits]:
        self._reclaim()
        self._stop.value = b""
        results = [np.empty((len(c.logit_rows), self._vocabulary), np.float32) for c in chunks]
        rows = [row for each in zip(chunks, results, strict=True) for row in self._rows(*each)]
        try:
            while rows:
                padded = len(rows) + -len(rows) % self.tile
                size = max(each for each in self.pass_rows if each <= padded)
                self._decode(rows[:size])
                del rows[:size]
        except (PassInterruptedError, RuntimeError):
            for chunk in chunks:
                with suppress(RuntimeError):  # a recurrent state may be past repair
                    self._pool.truncate(chunk.cache.id, chunk.start)
            raise
        for chunk in chunks:
            chunk.cache.length += len(chunk.tokens)
        return results

    def interrupt(self) -> None:
        self._stop.value = b"!"

    def size(self, length: int, shared: int) -> int:
        """Charge the larger of a cache's shares of cells and of sequences, so neither runs out."""
        by_cells = math.ceil(self._memory_bytes * (length - shared) / self._cells)
        return max(by_cells, self._memory_bytes // self._caches)

    def compact(self) -> None:
        self._pool.compact()

    def close(self, keeps_model: bool = False) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._context)
        if not keeps_model:
            llama.llama_model_free(self._model)

    def _rows(self, chunk: Chunk[LlamaCache], logits: Logits) -> list[_Row]:
        """Make the chunk's cache ready for it, and return its rows."""
        if self.truncate(cache := chunk.cache, chunk.start) != chunk.start:
            raise ValueError("a chunk must start where its cache can return to")
        if self.has_checkpoints and cache.checkpoints.is_due(chunk.start, len(chunk.tokens)):
            size = llama.llama_state_seq_get_size_ext(self._context, cache.id, _RECURRENT_PART)
            state = (ctypes.c_uint8 * size)()
            llama.llama_state_seq_get_data_ext(
                self._context, state, size, cache.id, _RECURRENT_PART
            )
            cache.checkpoints.add(chunk.start, state)
        wanted = dict(zip(chunk.logit_rows, logits, strict=True))
        return [
            _Row(cache.id, chunk.start + at, token, wanted.get(at))
            for at, token in enumerate(chunk.tokens)
        ]

    def _decode(self, rows: list[_Row]) -> None:
        padding = [_Row(self._padding, at, 0) for at in range(-len(rows) % self.tile)]
        # The last layer runs only on the rows that have logits, so their number is padded too.
        batch, wanted = self._batch, sum(each.logits is not None for each in rows)
        lacking = min(each for each in (0, *self.pass_rows) if each >= wanted) - wanted
        batch.n_tokens = len(rows) + len(padding)
        for at, row in enumerate(rows + padding):
            batch.token[at], batch.pos[at] = row.token, row.position
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, row.sequence
            batch.logits[at] = row.logits is not None or lacking > 0
            lacking -= row.logits is None
        self._pool.make_room(batch.n_tokens)
        code = llama.llama_decode(self._context, batch)
        if padding:
            self._pool.truncate(self._padding, 0)
        if code:
            raise (
                PassInterruptedError if code == _ABORTED else RuntimeError(f"llama_decode: {code}")
            )
        for at, row in enumerate(rows):
            self._pool.note_added(row.sequence)
            if row.logits is not None:
                source = llama.llama_get_logits_ith(self._context, at)
                ctypes.memmove(row.logits.ctypes.data, source, row.logits.nbytes)

    def _reclaim(self) -> None:
        while not self._dropped.empty():
            self._free.append(self._dropped.get())
            self._pool.truncate(self._free[-1], 0)


def footprint(model: Any) -> Footprint:
    """Measure a model by saving sequences of two lengths, since llama.cpp tells no other size."""
    context, sizes = _new_context(model, cells=8, sequences=1, threads=1), []
    for _ in range(2):
        llama.llama_decode(context, llama.llama_batch_get_one((llama.llama_token * 1)(0), 1))
        sizes.append(llama.llama_state_seq_get_size(context, 0))
    llama.llama_free(context)
    position = sizes[1] - sizes[0]
    state = (1 + MOST_CHECKPOINTS) * (sizes[0] - position)
    return Footprint(position, state if is_recurrent(model) else 0)


def is_recurrent(model: Any) -> bool:
    return bool(llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model))


def _new_context(
    model: Any, cells: int, sequences: int, threads: int, keeps_order: bool = False
) -> Any:
    options = llama.llama_context_default_params()
    # llama.cpp ends the process if a batch has fewer rows than there are sequences.
    options.n_ctx, options.n_seq_max = max(cells, sequences), sequences
    options.n_batch = options.n_ubatch = min(options.n_ctx, _MOST_ROWS)
    options.n_threads = options.n_threads_batch = threads
    if keeps_order:  # the other attention's sums depend on where the cells lie
        options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
    options.kv_unified = True  # else each sequence has a fixed part of the cells
    options.swa_full = True  # else a sliding window drops what a rollback needs
    if not (context := llama.llama_init_from_model(model, options)):
        raise MemoryError("llama.cpp couldn't make a context")
    return context
