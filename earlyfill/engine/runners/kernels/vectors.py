"""This module makes a vector of floats a Numba type, so kernels get SIMD from plain Python.

Memory is addressed by flat index into a contiguous array, with no bounds checks.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core.cgutils import get_or_insert_function, unpack_tuple
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    overload,
    register_model,
    type_callable,
)

from . import halves, processor

# Two registers wide: four rows of sums then keep both multiply-add units busy.
WIDTH = 32 if processor.has("avx512f") else 16
CACHE_LINE_BYTES = 64

Array: TypeAlias = np.ndarray[Any, Any]
Vector: TypeAlias = Any
_Function = TypeVar("_Function", bound=Callable[..., Any])

_I32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)


def kernel(function: _Function, **options: bool) -> _Function:
    """Compile without reference counts, which threads would fight over. Kernels can't allocate."""
    return cast(_Function, njit(nogil=True, error_model="numpy", _nrt=False, **options)(function))


def inline_kernel(function: _Function) -> _Function:
    """Compile into each caller, so that a tile of sums stays in registers across calls."""
    return kernel(function, forceinline=True)


class _VectorType(types.Type):
    pass


_vector = _VectorType("Vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def instruction(returns: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *values)` into a function for kernels. Arrays arrive as pointers."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(
                    signature.args[0], unpack_tuple(builder, args[0]), strict=True
                )
            ]
            result = emit(builder, *values)
            return context.get_dummy_value() if returns is types.void else result

        def declare(_context: Any, *args: Any) -> Any:
            return returns(types.StarArgTuple.from_types(args)), generate

        return cast(Callable[..., Any], intrinsic(declare))

    return define


def call(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    """Emit a call of an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(get_or_insert_function(builder.module, kind, name), args)


def _constant(values: list[int]) -> Any:
    return ir.Constant(ir.VectorType(_I32, len(values)), values)


def _at(builder: Any, data: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), kind.as_pointer())


def _splat(builder: Any, value: Any) -> Any:
    single = builder.insert_element(_FLOATS(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(single, single, _constant([0] * WIDTH))


@instruction(_vector)
def load(builder: Any, data: Any, index: Any) -> Any:
    return builder.load(_at(builder, data, index, _FLOATS), align=4)


@instruction(_vector)
def _load_float16(builder: Any, data: Any, index: Any) -> Any:
    bits = builder.load(_at(builder, data, index, ir.VectorType(ir.IntType(16), WIDTH)), align=2)
    return halves.widen(builder, bits)


@instruction(_vector)
def _load_bfloat16(builder: Any, data: Any, index: Any) -> Any:
    # Lanes i and i + WIDTH/2 share a 32-bit word, so widening is one shift and one mask.
    half = WIDTH // 2
    words = builder.load(_at(builder, data, index, ir.VectorType(_I32, half)), align=2)
    low = builder.shl(words, _constant([16] * half))
    high = builder.and_(words, _constant([-0x10000] * half))
    lanes = builder.shuffle_vector(low, high, _constant(list(range(WIDTH))))
    return builder.bitcast(lanes, _FLOATS)


def load_weights(array: Array, index: int) -> Vector:
    """Load weights as float32. Numba lacks 16-bit floats: int16 holds bfloat16, uint16 float16."""
    raise TypeError("only a kernel can call this")


@overload(load_weights, strict=False, jit_options={"_nrt": False})
def _choose_load(array: Any, index: Any) -> Any:
    loads = {types.int16: _load_bfloat16, types.uint16: _load_float16, types.float32: load}
    chosen = loads[array.dtype]
    return lambda array, index: chosen(array, index)


@instruction(types.void)
def store(builder: Any, data: Any, index: Any, value: Any) -> None:
    builder.store(value, _at(builder, data, index, _FLOATS), align=4)


@instruction(types.CPointer(types.float32))
def floats_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


@instruction(types.CPointer(types.uint16))
def float16s_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(16).as_pointer())


@instruction(types.CPointer(types.int16))
def bfloat16s_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(16).as_pointer())


@instruction(types.void)
def put(builder: Any, data: Any, index: Any, value: Any) -> None:
    """Store one float32, which is rounded to float16 if `data` has 16 bits."""
    if data.type.pointee != value.type:
        value = halves.narrow(builder, value)
    builder.store(value, builder.gep(data, [index]))


@instruction(types.void)
def call_at(builder: Any, address: Any, *integers: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in integers])
    builder.call(builder.inttoptr(address, kind.as_pointer()), integers)


@instruction(types.void)
def prefetch(builder: Any, data: Any, index: Any) -> None:
    """Start reading a vector into the second-level cache. An index past the end is harmless."""
    start = _at(builder, data, index, ir.IntType(8))
    item_bytes = 4 if data.type.pointee == ir.FloatType() else 2
    for offset in range(0, WIDTH * item_bytes, CACHE_LINE_BYTES):
        line = builder.gep(start, [_I32(offset)])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))


@instruction(_vector)
def broadcast(builder: Any, data: Any, index: Any) -> Any:
    """Return a vector with the float at `index` in every lane."""
    return _splat(builder, builder.load(builder.gep(data, [index])))


@instruction(_vector)
def splat(builder: Any, value: Any) -> Any:
    """Return a vector with a 32-bit or 64-bit float in every lane."""
    narrow = value if value.type == ir.FloatType() else builder.fptrunc(value, ir.FloatType())
    return _splat(builder, narrow)


@instruction(types.float32)
def lane(builder: Any, value: Any, index: Any) -> Any:
    return builder.extract_element(value, index)


@instruction(_vector)
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{WIDTH}f32", _FLOATS, a, b, c)


@instruction(_vector)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@instruction(_vector)
def minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@instruction(_vector)
def _round(builder: Any, value: Any) -> Any:
    return call(builder, f"llvm.rint.v{WIDTH}f32", _FLOATS, value)


@instruction(_vector)
def _power_of_two(builder: Any, exponent: Any) -> Any:
    whole = builder.fptosi(exponent, ir.VectorType(_I32, WIDTH))
    biased = builder.add(whole, _constant([127] * WIDTH))
    return builder.bitcast(builder.shl(biased, _constant([23] * WIDTH)), _FLOATS)


def _define_operator(symbol: Callable[..., Any], opcode: str) -> None:
    lower_builtin(symbol, _vector, _vector)(
        lambda _context, builder, _signature, args: getattr(builder, opcode)(*args)
    )
    type_callable(symbol)(lambda _context: lambda a, b: _vector if a == b == _vector else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@kernel
def exp(x: Vector) -> Vector:
    """Return e to the x, to float32's precision. Masking relies on an exact 0 from -88 down."""
    x = minimum(splat(88.0), maximum(splat(-88.0), x))
    exponent = _round(x * splat(1.4426950408889634))
    # ln 2 in two parts, the first short enough for its product to be exact.
    rest = multiply_add(exponent, splat(-0.693359375), x)
    rest = multiply_add(exponent, splat(2.12194440e-4), rest)
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, rest, splat(coefficient))
    return series * _power_of_two(exponent)
