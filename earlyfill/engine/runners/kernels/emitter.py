"""This module is a thin layer over llvmlite, so that generated vector code reads as arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

from . import halves
from .vectors import call

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()

Kind: TypeAlias = Any  # an LLVM type


@dataclass(frozen=True)
class Value:
    """This is a scalar or a vector in a function that is being written. Operators emit code."""

    builder: Any
    raw: Any

    @property
    def element(self) -> Kind:
        return getattr(self.raw.type, "element", self.raw.type)

    def __add__(self, other: "Value | int") -> "Value":
        return self._apply("fadd" if self.element == F32 else "add", other)

    def __sub__(self, other: "Value | int") -> "Value":
        return self._apply("fsub" if self.element == F32 else "sub", other)

    def __mul__(self, other: "Value | int") -> "Value":
        return self._apply("fmul" if self.element == F32 else "mul", other)

    def __floordiv__(self, other: "Value | int") -> "Value":
        return self._apply("udiv", other)

    def __mod__(self, other: "Value | int") -> "Value":
        return self._apply("urem", other)

    def __and__(self, other: "Value | int") -> "Value":
        return self._apply("and_", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self._apply("or_", other)

    def __xor__(self, other: "Value | int") -> "Value":
        return self._apply("xor", other)

    def __lshift__(self, bits: int) -> "Value":
        """Shift left, or to the right by a negative count."""
        return self._apply("shl" if bits > 0 else "lshr", abs(bits)) if bits else self

    def __rshift__(self, bits: int) -> "Value":
        return self << -bits

    def shift_signed(self, bits: int) -> "Value":
        return self._apply("ashr", bits)

    def equals(self, other: int) -> Any:
        return self.builder.icmp_signed("==", self.raw, self.constant(other).raw)

    def at_most(self, other: int) -> "Value":
        return self.call("llvm.smin.i64", I64, self.constant(other))

    def constant(self, number: float) -> "Value":
        """Return a number as a value of this one's type."""
        return Value(self.builder, self.raw.type(number))

    def as_lanes(self, element: Kind) -> "Value":
        """Return the same bits as a vector of other integers."""
        lanes = self.raw.type.count * self.element.width // element.width
        return Value(self.builder, self.builder.bitcast(self.raw, ir.VectorType(element, lanes)))

    def to_float(self) -> "Value":
        lanes = getattr(self.raw.type, "count", 0)
        kind = ir.VectorType(F32, lanes) if lanes else F32
        return Value(self.builder, self.builder.sitofp(self.raw, kind))

    def from_float16(self) -> "Value":
        return Value(self.builder, halves.widen(self.builder, self.raw))

    def pinned(self) -> "Value":
        """Make x86 compute this here. Left alone, LLVM reorders sums until they leave registers."""
        kind = ir.FunctionType(self.raw.type, [self.raw.type])
        return Value(self.builder, self.builder.asm(kind, "", "=v,0", [self.raw], side_effect=True))

    def plus_product(self, a: "Value", b: "Value") -> "Value":
        return a.call(f"llvm.fmuladd.v{self.raw.type.count}f32", self.raw.type, b, self)

    def call(self, name: str, returns: Kind, *others: "Value") -> "Value":
        raw = call(self.builder, name, returns, self.raw, *(each.raw for each in others))
        return Value(self.builder, raw)

    # The rest is for addresses, which are integers that count bytes.

    def load(self, element: Kind, lanes: int = 0) -> "Value":
        kind = ir.VectorType(element, lanes) if lanes else element
        return Value(self.builder, self.builder.load(self._pointer(kind), align=1))

    def broadcast(self, element: Kind, lanes: int) -> "Value":
        kind, zeros = ir.VectorType(element, lanes), ir.VectorType(I32, lanes)(None)
        single = self.builder.insert_element(kind(ir.Undefined), self.load(element).raw, I32(0))
        return Value(self.builder, self.builder.shuffle_vector(single, single, zeros))

    def store(self, value: "Value") -> None:
        self.builder.store(value.raw, self._pointer(value.raw.type), align=1)

    def prefetch(self) -> None:
        """Start reading a line into the second-level cache. Any address is harmless."""
        line = self._pointer(I8)
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))

    def _pointer(self, kind: Kind) -> Any:
        return self.builder.inttoptr(self.raw, kind.as_pointer())

    def _apply(self, opcode: str, other: "Value | int") -> "Value":
        operand = other if isinstance(other, Value) else self.constant(other)
        return Value(self.builder, getattr(self.builder, opcode)(self.raw, operand.raw))


def function(module: Any, name: str, arguments: int) -> list[Value]:
    """Begin a function of integers and addresses, and return its arguments."""
    defined = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * arguments), name)
    defined.attributes.add("nounwind")
    builder = ir.IRBuilder(defined.append_basic_block())
    return [Value(builder, each) for each in defined.args]


def repeat(
    end: Value,
    body: Callable[[Value, list[Value]], Sequence[Value] | None],
    carried: Sequence[Value] = (),
    step: int = 1,
) -> list[Value]:
    """Emit `for index in range(0, end, step): carried = body(index, carried)`, with end > 0."""
    builder, before = end.builder, end.builder.block
    builder.branch(loop := builder.append_basic_block())
    builder.position_at_end(loop)
    firsts = [end.constant(0), *carried]
    index, *current = (Value(builder, builder.phi(each.raw.type)) for each in firsts)
    results = list(body(index, current) or ())
    following = index + step
    for phi, first, later in zip([index, *current], firsts, [following, *results], strict=True):
        phi.raw.add_incoming(first.raw, before)
        phi.raw.add_incoming(later.raw, builder.block)
    after = builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", following.raw, end.raw), loop, after)
    builder.position_at_end(after)
    return results
