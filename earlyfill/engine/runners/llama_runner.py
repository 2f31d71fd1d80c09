"""This runner runs a GGUF model on llama.cpp. Each cache is a sequence in one pool of cells."""

import ctypes
import math
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NamedTuple

import llama_cpp as llama
import numpy as np

from .checkpoints import MOST_CHECKPOINTS, Checkpoints
from .interface import Chunk, Logits, PassInterruptedError

MOST_ROWS = 512  # twice the largest pass size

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


class LlamaRunner:
    """The pool takes `memory` bytes from the start. A fork shares its cells until they differ."""

    def __init__(self, model: Any, threads: int, memory: int, context_tokens: int) -> None:
        self.has_checkpoints = _is_recurrent(model)
        self._model, self._memory_bytes = model, memory
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        position, state = footprint(model)
        self._caches = max(2, min(_MOST_CACHES, memory // 2 // state)) if state else _MOST_CACHES
        room = max(0, memory - self._caches * state)
        self._cells = max(1, min(room // max(1, position), self._caches * context_tokens))
        sequences = self._caches + _SPARE_CACHES
        self._context = _new_context(model, self._cells + _SPARE_CELLS, sequences, threads)
        self._pool = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(MOST_ROWS, 0, 1)
        self._free = list(reversed(range(sequences)))
        self._dropped: SimpleQueue[int] = SimpleQueue()  # any thread may drop a cache
        self._stop = ctypes.create_string_buffer(2)
        if not self.has_checkpoints:  # a state that is half written can't be repaired
            llama.llama_set_abort_callback(self._context, _IS_SET, ctypes.addressof(self._stop))

    def new_cache(self) -> LlamaCache:
        self._reclaim()
        cache = LlamaCache(self._free.pop(), 0, Checkpoints())
        weakref.finalize(cache, self._dropped.put, cache.id)
        return cache

    def fork(self, cache: LlamaCache) -> LlamaCache:
        fork = self.new_cache()
        llama.llama_memory_seq_cp(self._pool, cache.id, fork.id, -1, -1)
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
        if not llama.llama_memory_seq_rm(self._pool, cache.id, length, -1):
            raise RuntimeError("llama.cpp can't roll this model's cache back")
        cache.length = length
        return length

    def run(self, chunks: Sequence[Chunk[LlamaCache]]) -> list[Logits]:
        self._reclaim()
        self._stop.value, self._batch.n_tokens = b"", 0
        rows = [self._add(chunk) for chunk in chunks]
        if code := llama.llama_decode(self._context, self._batch):
            for chunk in chunks:
                llama.llama_memory_seq_rm(self._pool, chunk.cache.id, chunk.start, -1)
            raise (
                PassInterruptedError if code == _ABORTED else RuntimeError(f"llama_decode: {code}")
            )
        for chunk in chunks:
            chunk.cache.length += len(chunk.tokens)
        return list(map(self._logits, rows))

    def interrupt(self) -> None:
        self._stop.value = b"!"

    def size(self, length: int, shared: int) -> int:
        """Charge the larger of a cache's shares of cells and of sequences, so neither runs out."""
        by_cells = math.ceil(self._memory_bytes * (length - shared) / self._cells)
        return max(by_cells, self._memory_bytes // self._caches)

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)

    def _add(self, chunk: Chunk[LlamaCache]) -> list[int]:
        """Add a chunk to the batch, and return the rows that will have its logits."""
        cache, batch, first = chunk.cache, self._batch, self._batch.n_tokens
        if (
            first + len(chunk.tokens) > MOST_ROWS
            or self.truncate(cache, chunk.start) != chunk.start
        ):
            raise ValueError("a chunk must fit the batch, and start where its cache can return to")
        if self.has_checkpoints and cache.checkpoints.is_due(chunk.start, len(chunk.tokens)):
            size = llama.llama_state_seq_get_size_ext(self._context, cache.id, _RECURRENT_PART)
            state = (ctypes.c_uint8 * size)()
            llama.llama_state_seq_get_data_ext(
                self._context, state, size, cache.id, _RECURRENT_PART
            )
            cache.checkpoints.add(chunk.start, state)
        for at, token in enumerate(chunk.tokens):
            row = first + at
            batch.token[row], batch.pos[row] = token, chunk.start + at
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, cache.id
            batch.logits[row] = at in chunk.logit_rows
        batch.n_tokens += len(chunk.tokens)
        return [first + row for row in chunk.logit_rows]

    def _logits(self, rows: list[int]) -> Logits:
        logits = np.empty((len(rows), self._vocabulary), np.float32)
        for target, row in zip(logits, rows, strict=True):
            source = llama.llama_get_logits_ith(self._context, row)
            ctypes.memmove(target.ctypes.data, source, target.nbytes)
        return logits

    def _reclaim(self) -> None:
        while not self._dropped.empty():
            self._free.append(self._dropped.get())
            llama.llama_memory_seq_rm(self._pool, self._free[-1], -1, -1)


def footprint(model: Any) -> Footprint:
    """Measure a model by saving sequences of two lengths, since llama.cpp tells no other size."""
    context, sizes = _new_context(model, cells=8, sequences=1, threads=1), []
    for _ in range(2):
        llama.llama_decode(context, llama.llama_batch_get_one((llama.llama_token * 1)(0), 1))
        sizes.append(llama.llama_state_seq_get_size(context, 0))
    llama.llama_free(context)
    position = sizes[1] - sizes[0]
    state = (1 + MOST_CHECKPOINTS) * (sizes[0] - position)
    return Footprint(position, state if _is_recurrent(model) else 0)


def _is_recurrent(model: Any) -> bool:
    return bool(llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model))


def _new_context(model: Any, cells: int, sequences: int, threads: int) -> Any:
    options = llama.llama_context_default_params()
    # llama.cpp ends the process if a batch has fewer rows than there are sequences.
    options.n_ctx, options.n_seq_max = max(cells, sequences), sequences
    options.n_batch = options.n_ubatch = min(options.n_ctx, MOST_ROWS)
    options.n_threads = options.n_threads_batch = threads
    options.kv_unified = True  # else each sequence has a fixed part of the cells
    options.swa_full = True  # else a sliding window drops what a rollback needs
    if not (context := llama.llama_init_from_model(model, options)):
        raise MemoryError("llama.cpp couldn't make a context")
    return context
