"""This runner is the fast path. It computes many sequences in one pass of the CPU kernels."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np

from .interface import Chunk, Logits, PassInterruptedError
from .kernels.attention import page_items, page_views
from .kernels.compiling import prepare_forward
from .kernels.forward import forward, plan_stages
from .kernels.layout import (
    DOWN,
    GATE,
    HEAD,
    KEY,
    PAGE_TOKENS,
    QUERY,
    TILE_ROWS,
    Activations,
    Batch,
    Matrix,
    Weights,
)
from .kernels.packing import aligned_zeros
from .kernels.rounding import rounded_bytes
from .kernels.tickets import interrupt, new_tickets, was_interrupted
from .kernels.vectors import WIDTH, Array


@dataclass
class PagedCache:
    """Keys and values are written by position, so appending and rolling back copy nothing."""

    pages: list[Array] = field(default_factory=list)
    borrowed: int = 0  # leading pages that another cache has too, and that writing must copy


class KernelRunner:
    has_checkpoints = False

    def __init__(self, weights: Weights, threads: int) -> None:
        self._weights = weights
        self._threads = threads
        self._tickets = new_tickets()
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="earlyfill-kernel")
        prepare_forward(*self._arguments([Chunk(self.new_cache(), 0, [0], [0])]), 0)

    def new_cache(self) -> PagedCache:
        return PagedCache()

    def fork(self, cache: PagedCache) -> PagedCache:
        cache.borrowed = len(cache.pages)
        return PagedCache(list(cache.pages), cache.borrowed)

    def truncate(self, cache: PagedCache, length: int) -> int:
        del cache.pages[_pages_for(length) :]
        cache.borrowed = min(cache.borrowed, len(cache.pages))
        return length

    def run(self, chunks: Sequence[Chunk[PagedCache]]) -> list[Logits]:
        weights, batch, work, plan, self._tickets = self._arguments(chunks)
        enter = partial(forward, weights, batch, work, plan, self._tickets)
        for thread in range(1, self._threads):
            self._pool.submit(enter, thread)
        enter(0)
        if was_interrupted(self._tickets):
            raise PassInterruptedError
        ends = list(accumulate(len(chunk.logit_rows) for chunk in chunks))
        return np.split(work.logits[:, : weights.vocabulary], ends[:-1])

    def interrupt(self) -> None:
        interrupt(self._tickets)

    def size(self, length: int, shared: int) -> int:
        page_bytes = page_items(self._weights) * self._weights.cache_item_bytes
        return (_pages_for(length) - shared // PAGE_TOKENS) * page_bytes

    def export(self, cache: PagedCache, length: int) -> Array:
        pages = np.stack(cache.pages[: _pages_for(length)])
        for half in page_views(self._weights, pages[-1]):
            for slot in range((length - 1) % PAGE_TOKENS + 1, PAGE_TOKENS):
                half[:, slot // WIDTH, slot % WIDTH] = 0
        return pages

    def restore(self, exported: Array) -> PagedCache:
        cache = PagedCache([self._new_page() for _ in exported])
        for page, contents in zip(cache.pages, exported, strict=True):
            page[:] = contents
        return cache

    def close(self) -> None:
        self._pool.shutdown()

    def _arguments(
        self, chunks: Sequence[Chunk[PagedCache]]
    ) -> tuple[Weights, Batch, Activations, Array, Array]:
        for chunk in chunks:
            self._make_writable(chunk)
        batch = _batch(chunks)
        if not 0 <= batch.tokens.min() <= batch.tokens.max() < self._weights.vocabulary:
            raise ValueError("a token is outside the model's vocabulary")  # kernels don't check
        plan = plan_stages(self._weights, batch, self._threads)
        return self._weights, batch, self._activations(batch), plan, new_tickets()

    def _make_writable(self, chunk: Chunk[PagedCache]) -> None:
        cache = chunk.cache
        first = chunk.start // PAGE_TOKENS
        if first < cache.borrowed:
            own = self._new_page()
            own[:] = cache.pages[first]
            cache.pages[first:] = [own]
            cache.borrowed = first
        while len(cache.pages) < _pages_for(chunk.start + len(chunk.tokens)):
            cache.pages.append(self._new_page())

    def _new_page(self) -> Array:
        is_half = self._weights.cache_item_bytes == 2
        items, dtype = page_items(self._weights), np.float16 if is_half else np.float32
        # Attention reads the same part of each page. Were their sizes round numbers, those parts
        # would compete for a few sets of the processor's cache. One head's share more spreads them.
        heads = len(self._weights.matrices) * self._weights.kv_heads
        return aligned_zeros((items + items // heads,), dtype)[:items]

    def _activations(self, batch: Batch) -> Activations:
        weights, rows = self._weights, len(batch.tokens)

        def zeros(*shape: int) -> Array:
            return np.zeros(shape, np.float32)

        def outputs(matrix: Matrix) -> int:
            return int(matrix["panels"]) * WIDTH

        layer = weights.matrices[0]
        widest = int(layer["inputs"].max())
        return Activations(
            hidden=zeros(rows, outputs(layer[DOWN])),
            normed=zeros(rows, outputs(layer[DOWN])),
            queries=zeros(rows, outputs(layer[QUERY])),
            keys=zeros(rows, outputs(layer[KEY])),
            values=zeros(rows, outputs(layer[KEY])),
            attended=zeros(rows, weights.heads * weights.head_size),
            gated=zeros(rows, outputs(layer[GATE])),
            rounded=np.zeros(rounded_bytes(rows, widest) if weights.is_quantised else 0, np.uint8),
            sums=aligned_zeros((self._threads, rows, WIDTH), np.float32),
            rotation=zeros(rows, 2, len(weights.rope_frequencies)),
            scores=zeros(self._threads, TILE_ROWS, batch.pages.shape[1] * PAGE_TOKENS),
            divisors=zeros(self._threads, TILE_ROWS),
            logits=zeros(len(batch.logit_rows), outputs(weights.vocabulary_matrices[HEAD])),
        )


def _pages_for(length: int) -> int:
    return -(-length // PAGE_TOKENS)


def _batch(chunks: Sequence[Chunk[PagedCache]]) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    sequences: list[int] = []
    blocks: list[tuple[int, int]] = []
    logit_rows: list[int] = []
    pages = np.zeros((len(chunks), max(len(chunk.cache.pages) for chunk in chunks)), np.int64)
    for index, chunk in enumerate(chunks):
        first, count = len(tokens), len(chunk.tokens)
        tokens += chunk.tokens
        positions += range(chunk.start, chunk.start + count)
        sequences += [index] * count
        blocks += [(first + at, min(TILE_ROWS, count - at)) for at in range(0, count, TILE_ROWS)]
        logit_rows += [first + row for row in chunk.logit_rows]
        pages[index, : len(chunk.cache.pages)] = [page.ctypes.data for page in chunk.cache.pages]
    return Batch(
        np.array(tokens, np.int64),
        np.array(positions, np.int64),
        np.array(sequences, np.int64),
        pages,
        np.array(blocks, np.int64),
        np.array(logit_rows, np.int64),
    )
