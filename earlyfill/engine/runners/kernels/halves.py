"""This module emits conversions between float32 and the bits of a float16."""

from typing import Any

from llvmlite import ir

from .processor import CONVERTS_FLOAT16

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
_BIAS = 2.0**112  # between the two types' exponents
_EXTRA_BITS, _MAGNITUDE, _LARGEST = 13, 0x7FFF, 0x7BFF


def widen(builder: Any, bits: Any) -> Any:
    """Convert a vector of 16-bit integers."""
    words, floats = (ir.VectorType(each, bits.type.count) for each in (_I32, _F32))
    if CONVERTS_FLOAT16:
        halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), bits.type.count))
        return builder.fpext(halves, floats)
    moved = builder.shl(builder.sext(bits, words), words(_EXTRA_BITS))
    moved = builder.and_(moved, words(1 << 31 | _MAGNITUDE << _EXTRA_BITS))
    return builder.fmul(builder.bitcast(moved, floats), floats(_BIAS))


def narrow(builder: Any, value: Any) -> Any:
    """Convert one float32, to the nearest float16."""
    if CONVERTS_FLOAT16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _I16)
    bits = builder.bitcast(builder.fmul(value, _F32(1 / _BIAS)), _I32)
    rounded = builder.add(builder.and_(bits, _I32(2**31 - 1)), _I32(1 << _EXTRA_BITS - 1))
    size = builder.lshr(rounded, _I32(_EXTRA_BITS))
    size = builder.select(builder.icmp_unsigned("<", size, _I32(_LARGEST)), size, _I32(_LARGEST))
    sign = builder.and_(builder.lshr(bits, _I32(16)), _I32(0x8000))
    return builder.trunc(builder.or_(size, sign), _I16)
