"""This module rounds rows of activations to 8 bits, for the products with quantised weights.

Each span of a row gets its own scale. Nothing depends on the other rows, so nor do the results.
The spans of a tile's rows lie together: [tile, span, row of the tile, SPAN_BYTES].
"""

from typing import Any

from llvmlite import ir
from numba import types

from .emitter import F32, I8, I32, Value
from .layout import TILE_ROWS
from .vectors import Array, instruction, kernel

SPAN = 32
# After a span's bytes come its scale, its sum as a float, and each half's negated integer sum.
SCALE_AT, SUM_AT, HALF_SUMS_AT, SPAN_BYTES = 32, 36, 40, 48

_LEAST_PEAK = 0x0D800000  # the bits of 2**-100, whose inverse is still finite


def rounded_bytes(rows: int, inputs: int) -> int:
    return (rows + -rows % TILE_ROWS) * (inputs // SPAN) * SPAN_BYTES


@instruction(types.void)
def _round_span(builder: Any, source: Any, target: Any) -> None:
    x, out = Value(builder, source), Value(builder, target)
    # Magnitudes compare as their bits do, and a NaN then reaches the scale.
    peak = (x.load(I32, SPAN) & 0x7FFFFFFF).call(f"llvm.vector.reduce.umax.v{SPAN}i32", I32)
    peak = peak.call("llvm.umax.i32", I32, peak.constant(_LEAST_PEAK))
    scale = Value(builder, builder.fdiv(builder.bitcast(peak.raw, F32), F32(127)))
    (out + SCALE_AT).store(scale)
    half, totals = SPAN // 2, []
    scales = (out + SCALE_AT).broadcast(F32, half)
    for index in range(2):
        scaled = Value(
            builder, builder.fdiv((x + 4 * half * index).load(F32, half).raw, scales.raw)
        )
        nearest = scaled.call(f"llvm.rint.v{half}f32", scaled.raw.type)
        whole = Value(builder, builder.fptosi(nearest.raw, ir.VectorType(I32, half)))
        (out + half * index).store(
            Value(builder, builder.trunc(whole.raw, ir.VectorType(I8, half)))
        )
        totals.append(whole.call(f"llvm.vector.reduce.add.v{half}i32", I32))
        (out + HALF_SUMS_AT + 4 * index).store(totals[-1] * -1)
    (out + SUM_AT).store((totals[0] + totals[1]).to_float() * scale)


@kernel
def round_row(x: Array, row: int, inputs: int, rounded: Array) -> None:
    spans = inputs // SPAN
    source = x.ctypes.data + row * x.strides[0]
    target = (
        rounded.ctypes.data + (row // TILE_ROWS * spans * TILE_ROWS + row % TILE_ROWS) * SPAN_BYTES
    )
    for span in range(spans):
        _round_span(source + span * SPAN * 4, target + span * TILE_ROWS * SPAN_BYTES)
