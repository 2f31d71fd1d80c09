"""This module computes causal attention over a paged cache.

A page holds PAGE_TOKENS positions of every layer and head. Its keys and values are laid out as
weight panels, so both of attention's products are the matrix kernel's own tile.
"""

import numpy as np

from .layout import PAGE_TOKENS, TILE_ROWS, Activations, Batch, Weights
from .matmul import Starts, Tile, accumulate, filled, row_starts
from .vectors import (
    WIDTH,
    Array,
    exp,
    float16s_at,
    floats_at,
    inline_kernel,
    kernel,
    lane,
    load,
    maximum,
    put,
    splat,
    store,
)

_KEYS, _VALUES = 0, 1
_KEYS_AHEAD, _VALUES_AHEAD = 2, 3  # pages, between the one that is read and the one that is fetched


def page_items(weights: Weights) -> int:
    padded_head = weights.head_size + -weights.head_size % WIDTH
    return len(weights.attention_norm) * weights.kv_heads * 2 * PAGE_TOKENS * padded_head


def page_views(weights: Weights, page: Array) -> tuple[Array, Array]:
    """Return keys and values, each [layer and head, position // WIDTH, position % WIDTH, ...]."""
    padded_head = weights.head_size + -weights.head_size % WIDTH
    halves = page.reshape(-1, 2, PAGE_TOKENS * padded_head)
    keys = halves[:, _KEYS].reshape(len(halves), -1, padded_head // WIDTH, WIDTH, WIDTH)
    values = halves[:, _VALUES].reshape(len(halves), -1, PAGE_TOKENS // WIDTH, WIDTH, WIDTH)
    return keys.transpose(0, 1, 4, 2, 3), values.transpose(0, 2, 3, 1, 4)


@kernel
def _panel(weights: Weights, page: int, layer: int, head: int, kind: int, index: int) -> int:
    """Locate keys as [dimension, WIDTH positions], or values as [position, WIDTH dimensions]."""
    padded_head = weights.head_size + -weights.head_size % WIDTH
    start = ((layer * weights.kv_heads + head) * 2 + kind) * PAGE_TOKENS * padded_head
    depth = padded_head if kind == _KEYS else PAGE_TOKENS
    return page + weights.cache_item_bytes * (start + index * depth * WIDTH)


@kernel
def _write(source: Array, panel: int, is_half: bool, start: int, stride: int) -> None:
    if is_half:
        for i in range(len(source)):
            put(float16s_at(panel), start + i * stride, source[i])
    else:
        for i in range(len(source)):
            put(floats_at(panel), start + i * stride, source[i])


@kernel
def write_cache(
    weights: Weights, batch: Batch, work: Activations, layer: int, head: int, row: int
) -> None:
    size, is_half = weights.head_size, weights.cache_item_bytes == 2
    key, value = work.keys[row, head * size :][:size], work.values[row, head * size :][:size]
    page_index, slot = divmod(batch.positions[row], PAGE_TOKENS)
    page = batch.pages[batch.sequences[row], page_index]
    keys = _panel(weights, page, layer, head, _KEYS, slot // WIDTH)
    _write(key, keys, is_half, slot % WIDTH, WIDTH)
    for start in range(0, size, WIDTH):
        values = _panel(weights, page, layer, head, _VALUES, start // WIDTH)
        _write(value[start : start + WIDTH], values, is_half, slot * WIDTH, 1)


@inline_kernel
def _accumulate(
    sums: Tile, x: Array, starts: Starts, panel: int, depth: int, gap: int, item_bytes: int
) -> Tile:
    """Pages lie apart, so the processor can't foresee them. Fetch from `gap` bytes on."""
    if item_bytes == 2:
        return accumulate(sums, x, starts, float16s_at(panel), depth, gap // 2, WIDTH)
    return accumulate(sums, x, starts, floats_at(panel), depth, gap // 4, WIDTH)


@kernel
def _exponentiate(scores: Array, oldest: int, visible: int, length: int, scale: float) -> float:
    """Do a softmax but for its division, and return the divisor. Unseen positions get exactly 0."""
    for position in range(oldest):
        scores[position] = -np.inf
    for position in range(visible, length + -length % WIDTH):
        scores[position] = -np.inf
    peaks = load(scores, 0)
    for at in range(WIDTH, length, WIDTH):
        peaks = maximum(peaks, load(scores, at))
    peak = lane(peaks, 0)
    for i in range(1, WIDTH):
        peak = max(peak, lane(peaks, i))
    totals = splat(0.0)
    for at in range(0, length, WIDTH):
        shares = exp((load(scores, at) - splat(peak)) * splat(scale))
        store(scores, at, shares)
        totals = totals + shares
    total: float = lane(totals, 0)
    for i in range(1, WIDTH):
        total += lane(totals, i)
    return total


@kernel
def _locate(weights: Weights, head: int, query: int) -> tuple[int, int]:
    """Return the row and the column of the nth query that reads a key head."""
    group = weights.heads // weights.kv_heads
    return query // group, (head * group + query % group) * weights.head_size


@kernel
def _query_start(weights: Weights, queries: Array, head: int, query: int) -> int:
    row, column = _locate(weights, head, query)
    return row * len(queries[0]) + column


@kernel
def attend(
    weights: Weights, batch: Batch, work: Activations, layer: int, task: int, thread: int
) -> None:
    """Compute attention for one block of rows and one key head."""
    # One head's tasks follow each other, so its keys and values stay in the processor's cache.
    head, block = divmod(task, len(batch.blocks))
    item_bytes = weights.cache_item_bytes
    first_row, rows = batch.blocks[block, 0], batch.blocks[block, 1]
    group, size = weights.heads // weights.kv_heads, weights.head_size
    pages, scores = batch.pages[batch.sequences[first_row]], work.scores[thread]
    end, window = (first_row + rows) * group, weights.windows[layer]

    for first in range(first_row * group, end, TILE_ROWS):
        count = min(TILE_ROWS, end - first)
        length = batch.positions[(first + count - 1) // group] + 1
        since = max(0, batch.positions[first // group] + 1 - window) // PAGE_TOKENS * PAGE_TOKENS
        a, b, c, d = row_starts(first, end, 1)
        queries = (
            _query_start(weights, work.queries, head, a),
            _query_start(weights, work.queries, head, b),
            _query_start(weights, work.queries, head, c),
            _query_start(weights, work.queries, head, d),
        )
        for at in range(since, length, WIDTH):
            page, slot = divmod(at, PAGE_TOKENS)
            keys = _panel(weights, pages[page], layer, head, _KEYS, slot // WIDTH)
            gap = pages[min(page + _KEYS_AHEAD, len(pages) - 1)] - pages[page]
            sums = _accumulate(
                filled(splat(0.0)), work.queries, queries, keys, size, gap, item_bytes
            )
            for i in range(count):
                store(scores[i], at, sums[i])

        divisors = work.divisors[thread]
        for i in range(count):
            visible = batch.positions[(first + i) // group] + 1 - since
            seen = scores[i, since:]
            divisors[i] = _exponentiate(seen, visible - window, visible, length - since, size**-0.5)

        a, b, c, d = row_starts(0, count, scores.shape[1])
        for start in range(0, size, WIDTH):
            sums = filled(splat(0.0))
            for at in range(since, length, PAGE_TOKENS):
                page = pages[at // PAGE_TOKENS]
                values = _panel(weights, page, layer, head, _VALUES, start // WIDTH)
                shares = (a + at, b + at, c + at, d + at)
                gap = pages[min(at // PAGE_TOKENS + _VALUES_AHEAD, len(pages) - 1)] - page
                depth = min(PAGE_TOKENS, length - at)
                sums = _accumulate(sums, scores, shares, values, depth, gap, item_bytes)
            for i in range(count):
                row, column = _locate(weights, head, first + i)
                mixed = sums[i] / splat(divisors[i])
                if start + WIDTH <= size:
                    store(work.attended[row], column + start, mixed)
                else:
                    for j in range(size - start):
                        work.attended[row, column + start + j] = lane(mixed, j)
