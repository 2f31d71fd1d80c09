"""This module has the ways to sum products of 8-bit integers, one for each kind of processor.

Each 32-bit lane holds four unsigned codes of one output, and meets four signed inputs. The sums
are exact, so every path gives the same integers.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from . import processor
from .emitter import I8, I16, I32, Value

# For a step, this gives each sum's codes and inputs.
Operands: TypeAlias = Callable[[int], list[tuple[Value, Value]]]


class DotPath(NamedTuple):
    name: str
    lanes: int
    features: tuple[str, ...]
    quads: str = ""  # the instruction that adds four products to a 32-bit sum
    pairs: str = ""  # else the one that sums two products in 16 bits,
    widen: str = ""  # and the one that sums two of those in 32

    def accumulate(
        self, sums: list[Value], operands: Operands, steps: int, bits: int
    ) -> list[Value]:
        """Add the products of so many steps to each sum. The codes have `bits` bits."""
        if self.quads:
            for step in range(steps):
                sums = [self._add_quads(s, *o) for s, o in zip(sums, operands(step), strict=True)]
            return sums
        if bits < 8:
            return self._in_16_bits(sums, operands, steps, bits, 1)
        for shift in (0, 4):  # even one pair of whole bytes could overflow

            def nibbles(step: int, shift: int = shift) -> list[tuple[Value, Value]]:
                return [((codes >> shift) & 0x0F0F0F0F, x) for codes, x in operands(step)]

            sums = self._in_16_bits(sums, nibbles, steps, 4, 1 << shift)
        return sums

    def _in_16_bits(
        self, sums: list[Value], operands: Operands, steps: int, bits: int, factor: int
    ) -> list[Value]:
        run = 2 ** (7 - bits)  # the steps whose pairs of products fit in 16 bits together
        for first in range(0, steps, run):
            pairs = [self._pairs(*each) for each in operands(first)]
            for step in range(first + 1, min(first + run, steps)):
                pairs = [
                    self._add(p, self._pairs(*o))
                    for p, o in zip(pairs, operands(step), strict=True)
                ]
            sums = [
                self._add(s, self._widened(p, factor)) for s, p in zip(sums, pairs, strict=True)
            ]
        return sums

    def _add(self, total: Value, term: Value) -> Value:
        return (total + term).pinned() if self.pairs else total + term

    def _add_quads(self, total: Value, codes: Value, inputs: Value) -> Value:
        return total.call(self.quads, total.raw.type, codes.as_lanes(I8), inputs.as_lanes(I8))

    def _pairs(self, codes: Value, inputs: Value) -> Value:
        w, x = codes.as_lanes(I16), inputs.as_lanes(I16)
        if self.pairs:
            return codes.as_lanes(I8).call(self.pairs, w.raw.type, inputs.as_lanes(I8))
        return (w & 0xFF) * (x << 8).shift_signed(8) + (w >> 8) * x.shift_signed(8)

    def _widened(self, pairs: Value, factor: int) -> Value:
        both = pairs.as_lanes(I32)
        if self.widen:
            return pairs.call(self.widen, both.raw.type, pairs.constant(factor))
        return ((both << 16).shift_signed(16) + both.shift_signed(16)) * factor


PORTABLE = DotPath("portable", 8, ())
PATHS = (  # the fastest first
    DotPath("AVX-512 VNNI", 16, ("avx512vnni", "avx512bw"), quads="llvm.x86.avx512.vpdpbusd.512"),
    DotPath(
        "AVX-512",
        16,
        ("avx512bw",),
        pairs="llvm.x86.avx512.pmaddubs.w.512",
        widen="llvm.x86.avx512.pmaddw.d.512",
    ),
    DotPath("AVX-VNNI", 8, ("avxvnni",), quads="llvm.x86.avx512.vpdpbusd.256"),
    DotPath(
        "AVX2", 8, ("avx2",), pairs="llvm.x86.avx2.pmadd.ub.sw", widen="llvm.x86.avx2.pmadd.wd"
    ),
    PORTABLE,
)


def usable_paths() -> list[DotPath]:
    return [path for path in PATHS if all(map(processor.has, path.features))]
