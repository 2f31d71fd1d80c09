"""This module multiplies matrices, in tiles of four rows by one vector of columns."""

from typing import Any, TypeAlias

from .layout import BFLOAT16, FLOAT16, QUANTISED, TILE_ROWS, Matrix
from .vectors import (
    WIDTH,
    Array,
    Vector,
    bfloat16s_at,
    broadcast,
    call_at,
    exp,
    float16s_at,
    floats_at,
    inline_kernel,
    kernel,
    lane,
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


@inline_kernel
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
def _multiply_floats(x: Array, panel: Any, depth: int, sums: Array) -> None:
    rows, size = len(sums), depth * WIDTH
    bias = filled(load(sums, 0))
    # The tiles of this panel share the fetching of the next, so memory and arithmetic overlap.
    step = -(-WIDTH * TILE_ROWS // (rows + -rows % TILE_ROWS))
    for row in range(0, rows, TILE_ROWS):
        ahead = size + min(row // TILE_ROWS * depth * step, size)
        tile = accumulate(bias, x, row_starts(row, rows, x.shape[1]), panel, depth, ahead, step)
        for i in range(min(TILE_ROWS, rows - row)):
            store(sums, (row + i) * WIDTH, tile[i])


@kernel
def _multiply(x: Array, rounded: Array, matrix: Matrix, index: int, sums: Array) -> None:
    """Compute one panel's outputs for each row of `sums`, from `x` or from its rounded form."""
    panel, bias = matrix.address + index * matrix.panel_bytes, floats_at(matrix.bias)
    for row in range(len(sums)):
        store(sums, row * WIDTH, load(bias, index * WIDTH))
    if matrix.kind == QUANTISED:
        call_at(
            matrix.multiply, panel, matrix.inputs, rounded.ctypes.data, len(sums), sums.ctypes.data
        )
    elif matrix.kind == BFLOAT16:
        _multiply_floats(x, bfloat16s_at(panel), matrix.inputs, sums)
    elif matrix.kind == FLOAT16:
        _multiply_floats(x, float16s_at(panel), matrix.inputs, sums)
    else:
        _multiply_floats(x, floats_at(panel), matrix.inputs, sums)


@kernel
def _read_floats(panel: Any, column: int, inputs: int, out: Array) -> None:
    for i in range(inputs):
        out[i] = lane(load_weights(panel, i * WIDTH), column)


@kernel
def read_output(matrix: Matrix, output: int, out: Array) -> None:
    """Copy one output's weights, as float32."""
    index, column = divmod(output, WIDTH)
    panel = matrix.address + index * matrix.panel_bytes
    if matrix.kind == QUANTISED:
        call_at(matrix.read, panel, matrix.inputs, column, out.ctypes.data)
    elif matrix.kind == BFLOAT16:
        _read_floats(bfloat16s_at(panel), column, matrix.inputs, out)
    elif matrix.kind == FLOAT16:
        _read_floats(float16s_at(panel), column, matrix.inputs, out)
    else:
        _read_floats(floats_at(panel), column, matrix.inputs, out)


@kernel
def share(total: int, task: int, tasks: int) -> range:
    return range(total * task // tasks, total * (task + 1) // tasks)


@kernel
def project(
    x: Array, rounded: Array, matrix: Matrix, panels: range, sums: Array, out: Array, add: bool
) -> None:
    """Compute some columns of `out = x @ matrix`, or of `out += x @ matrix`."""
    for panel in panels:
        _multiply(x, rounded, matrix, panel, sums[: len(out)])
        for row in range(len(out)):
            at, result = row * out.shape[1] + panel * WIDTH, load(sums, row * WIDTH)
            store(out, at, result + load(out, at) if add else result)


@kernel
def project_gated(
    x: Array, rounded: Array, matrix: Matrix, panels: range, sums: Array, out: Array
) -> None:
    """Compute some columns of `out = silu(out) * (x @ matrix)`."""
    for panel in panels:
        _multiply(x, rounded, matrix, panel, sums)
        for row in range(len(out)):
            at = row * out.shape[1] + panel * WIDTH
            gate = load(out, at)
            store(out, at, gate / (splat(1.0) + exp(splat(0.0) - gate)) * load(sums, row * WIDTH))
