"""This module lays matrices of any type out in panels, in one piece of memory. No bit is lost."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .dots import DotPath, usable_paths
from .layout import BFLOAT16, FLOAT16, FLOAT32, MATRIX, QUANTISED
from .quants import Quant, spread_fifth_bits
from .routines import compile_routines
from .vectors import CACHE_LINE_BYTES, WIDTH, Array

FLOAT_KINDS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}


class Projection(NamedTuple):
    """This is a matrix before it is packed. Each is read once, so that one at a time is held."""

    kind: torch.dtype | Quant
    outputs: int
    inputs: int
    read: Callable[[], Array]  # gives the bytes, as [output, byte]
    bias: Array | None = None
    release: Callable[[], None] = lambda: None

    @property
    def row_bytes(self) -> int:
        if isinstance(self.kind, Quant):
            return self.inputs // self.kind.inputs * self.kind.block.itemsize
        return self.inputs * self.kind.itemsize

    @property
    def panels(self) -> int:
        return -(-self.outputs // WIDTH)

    @property
    def packed_bytes(self) -> int:
        size = self.panels * WIDTH * (4 + self.row_bytes)  # with the bias
        return size + -size % CACHE_LINE_BYTES


class Matrices(NamedTuple):
    """These are the first fields of `Weights`."""

    memory: Array
    vocabulary_matrices: Array
    matrices: Array

    @property
    def is_quantised(self) -> bool:
        return QUANTISED in self.matrices["kind"] or QUANTISED in self.vocabulary_matrices["kind"]


def aligned_zeros(shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE_BYTES
    return raw[start : start + size].view(dtype).reshape(shape)


def pack_matrices(
    embedding: Projection,
    head: Projection,
    layers: Sequence[Sequence[Projection]],
    path: DotPath | None = None,
) -> Matrices:
    """Pack the largest matrices first, while there is the least else in memory."""
    projections = [head] if head is embedding else [embedding, head]
    first_layer = len(projections)
    projections += [each for layer in layers for each in layer]
    sizes = [each.packed_bytes for each in projections]
    memory = aligned_zeros((sum(sizes),), np.uint8)
    places, path = np.split(memory, np.cumsum(sizes)[:-1]), path or usable_paths()[0]
    records = np.array(
        [_pack(*each, path) for each in zip(projections, places, strict=True)], MATRIX
    )
    by_layer = records[first_layer:].reshape(len(layers), -1)
    return Matrices(memory, records[[0, first_layer - 1]], by_layer)


def _pack(projection: Projection, place: Array, path: DotPath) -> tuple[int, ...]:
    """Fill the matrix's place, and return its record."""
    kind, panels, panel_bytes = projection.kind, projection.panels, projection.row_bytes * WIDTH
    bias = place[: 4 * panels * WIDTH].view(np.float32)
    if projection.bias is not None:
        bias[: projection.outputs] = projection.bias
    target = place[bias.nbytes :][: panels * panel_bytes].reshape(panels, panel_bytes)
    rows = projection.read()
    if padding := -len(rows) % WIDTH:
        rows = np.pad(rows, ((0, padding), (0, 0)))
    sizes = projection.inputs, panels, panel_bytes, target.ctypes.data, bias.ctypes.data
    if isinstance(kind, Quant):
        _pack_blocks(rows, kind, target)
        routines = compile_routines(kind, path)
        record = QUANTISED, *sizes, routines.multiply, routines.read
    else:
        _pack_floats(rows, kind, target)
        record = FLOAT_KINDS[kind], *sizes, 0, 0
    projection.release()
    return record


def _pack_floats(rows: Array, dtype: torch.dtype, target: Array) -> None:
    source = torch.from_numpy(rows).view(dtype).unflatten(0, (-1, WIDTH))
    packed = torch.from_numpy(target).view(dtype).unflatten(1, (-1, WIDTH))
    if dtype == torch.bfloat16:  # paired as `load_weights` expects
        paired = source.unflatten(1, (2, WIDTH // 2)).permute(0, 3, 2, 1)
        packed.unflatten(2, (WIDTH // 2, 2)).copy_(paired)
    else:
        packed.copy_(source.transpose(1, 2))


def _pack_blocks(rows: Array, quant: Quant, target: Array) -> None:
    """Turn [output, block, item] into [panel, block, item, output of the panel]."""
    blocks = rows.view(quant.block).reshape(len(target), WIDTH, -1)
    fields = [
        (name, quant.block[name].base, (*quant.block[name].shape, WIDTH))
        for name in quant.block.names or ()
    ]
    packed = target.view(np.dtype(fields))
    for name, *_ in fields:
        items = spread_fifth_bits(blocks[name]) if name == "fifth_bits" else blocks[name]
        packed[name] = items.transpose(0, 2, 3, 1)
