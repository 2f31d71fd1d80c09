"""This module multiplies matrices, in tiles of four rows by one vector of columns."""

from typing import TypeAlias

from .layout import TILE_ROWS, Matrix
from .vectors import (
    WIDTH,
    Array,
    Vector,
    broadcast,
    exp,
    kernel,
    load,
    load_weights,
    multiply_add,
    prefetch,
    splat,
    store,
)

Tile: TypeAlias = tuple[Vector, Vector, Vector, Vector]
Starts: TypeAlias = tuple[int, int, int, int]


@kernel
def filled(value: Vector) -> Tile:
    return value, value, value, value


@kernel
def row_starts(first: int, end: int, stride: int) -> Starts:
    """Return where a tile's rows start. A short tile repeats its last row, and ignores repeats."""
    last = end - 1
    return (
        first * stride,
        min(first + 1, last) * stride,
        min(first + 2, last) * stride,
        min(first + 3, last) * stride,
    )


@kernel
def accumulate(
    sums: Tile, x: Array, starts: Starts, panel: Array, depth: int, ahead: int, step: int
) -> Tile:
    """Add four rows of `x` times a panel, and prefetch from `ahead`, `step` further per input."""
    a, b, c, d = sums
    for k in range(depth):
        prefetch(panel, ahead + k * step)
        weights = load_weights(panel, k * WIDTH)
        a = multiply_add(broadcast(x, starts[0] + k), weights, a)
        b = multiply_add(broadcast(x, starts[1] + k), weights, b)
        c = multiply_add(broadcast(x, starts[2] + k), weights, c)
        d = multiply_add(broadcast(x, starts[3] + k), weights, d)
    return a, b, c, d


@kernel
def _product(x: Array, row: int, rows: int, matrix: Matrix, layer: int, index: int) -> Tile:
    panel = matrix.panels[layer, index]
    depth = len(panel)
    # The tiles of this panel share the fetching of the next, so memory and arithmetic overlap.
    step = -(-WIDTH * TILE_ROWS // (rows + -rows % TILE_ROWS))
    ahead = panel.size + min(row // TILE_ROWS * depth * step, panel.size)
    bias = filled(load(matrix.bias[layer], index * WIDTH))
    return accumulate(bias, x, row_starts(row, rows, x.shape[1]), panel, depth, ahead, step)


@kernel
def share(total: int, task: int, tasks: int) -> range:
    return range(total * task // tasks, total * (task + 1) // tasks)


@kernel
def project(
    x: Array, matrix: Matrix, layer: int, out: Array, add: bool, task: int, tasks: int
) -> None:
    """Compute one task's columns of `out = x @ matrix`, or of `out += x @ matrix`."""
    rows = len(out)
    for panel in share(matrix.panels.shape[1], task, tasks):
        for row in range(0, rows, TILE_ROWS):
            sums = _product(x, row, rows, matrix, layer, panel)
            for i in range(min(TILE_ROWS, rows - row)):
                at = (row + i) * out.shape[1] + panel * WIDTH
                store(out, at, sums[i] + load(out, at) if add else sums[i])


@kernel
def project_gated(x: Array, matrix: Matrix, layer: int, out: Array, task: int, tasks: int) -> None:
    """Compute one task's columns of `out = silu(x @ gate) * (x @ up)`."""
    rows = len(out)
    for pair in share(matrix.panels.shape[1] // 2, task, tasks):
        for is_up in range(2):
            for row in range(0, rows, TILE_ROWS):
                sums = _product(x, row, rows, matrix, layer, 2 * pair + is_up)
                for i in range(min(TILE_ROWS, rows - row)):
                    at = (row + i) * out.shape[1] + pair * WIDTH
                    if is_up:
                        store(out, at, load(out, at) * sums[i])
                    else:
                        store(out, at, sums[i] / (splat(1.0) + exp(splat(0.0) - sums[i])))
