"""This module describes GGUF's types of quantised weights.

In each, a weight is `scale * (code - offset) + minimum`, with an unsigned code of a few bits. A
group of weights shares the scale and the minimum, and a block of groups is the unit in the file.

A block keeps its bytes in memory. Packing only lays the blocks of several outputs side by side, so
that a vector holds the same word of each. The functions here pick the codes out of such vectors.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from .emitter import Value

STEP = 4  # codes in a 32-bit lane, which one instruction multiplies and sums
_EACH_BYTE = 0x01010101


class Block(Protocol):
    def __call__(self, field: str, index: int = 0) -> Value:
        """Load an item of a field, for a vector of outputs. A float16 arrives as float32."""


Scaling = tuple[Value, Value | None]  # the scale, and the minimum if the type has one


class Quant(NamedTuple):
    name: str
    ggml_type: int
    block: np.dtype[np.void]  # its fields, as in the file
    inputs: int  # in a block
    bits: int
    codes: Callable[[Block, int], Value]  # gives a block's nth step
    scaling: Callable[[Block, int], Scaling]  # gives that of a block's nth group
    offset: int = 0  # a power of two, if the type has no minimum
    group: int = 32


def _bits(word: Value, start: int, count: int, to: int = 0) -> Value:
    """Move `count` bits of each byte from `start` to `to`, and clear the rest."""
    return (word << (to - start)) & (((1 << count) - 1 << to) * _EACH_BYTE)


def _four_bits(block: Block, step: int) -> Value:
    return _bits(block("low", step % 4), step // 4 * 4, 4)


def _five_bits(block: Block, step: int) -> Value:
    return _four_bits(block, step) | _bits(block("fifth_bits"), step, 1, to=4)


def _eight_bits(block: Block, step: int) -> Value:
    return block("signed", step) ^ (0x80 * _EACH_BYTE)


def _four_bits_k(block: Block, step: int) -> Value:
    group, word = divmod(step, 8)
    return _bits(block("low", group // 2 * 8 + word), group % 2 * 4, 4)


def _five_bits_k(block: Block, step: int) -> Value:
    return _four_bits_k(block, step) | _bits(block("high", step % 8), step // 8, 1, to=4)


def _six_bits_k(block: Block, step: int) -> Value:
    half, quarter, word = step // 32, step // 8 % 4, step % 8
    low = _bits(block("low", half * 16 + quarter % 2 * 8 + word), quarter // 2 * 4, 4)
    return low | _bits(block("high", half * 8 + word), 2 * quarter, 2, to=4)


def _scale(block: Block, _group: int) -> Scaling:
    return block("scale"), None


def _scale_and_minimum(block: Block, _group: int) -> Scaling:
    return block("scale"), block("minimum")


def _factors_k(block: Block, group: int) -> Scaling:
    """Each group has two factors of 6 bits. The later four keep their top bits in the others'."""

    def factor(which: int) -> Value:
        word = block("factors", which)
        if group >= 4:
            word = _bits(block("factors", 2), 4 * which, 4) | _bits(word, 6, 2, to=4)
        return ((word >> group % 4 * 8) & 63).to_float()

    return block("scale") * factor(0), block("minimum") * -1 * factor(1)


def _signed_factor_k(block: Block, group: int) -> Scaling:
    factor = (block("factors", group // 4) << (24 - group % 4 * 8)).shift_signed(24)
    return block("scale") * factor.to_float(), None


def _fields(**counts: int) -> np.dtype[np.void]:
    kinds = {"scale": "<f2", "minimum": "<f2"}
    return np.dtype([(name, kinds.get(name, "<u4"), (count,)) for name, count in counts.items()])


_with_minimum = partial(_fields, scale=1, minimum=1)

QUANTS = (
    Quant("Q4_0", 2, _fields(scale=1, low=4), 32, 4, _four_bits, _scale, offset=8),
    Quant("Q4_1", 3, _with_minimum(low=4), 32, 4, _four_bits, _scale_and_minimum),
    Quant("Q5_0", 6, _fields(scale=1, fifth_bits=1, low=4), 32, 5, _five_bits, _scale, offset=16),
    Quant("Q5_1", 7, _with_minimum(fifth_bits=1, low=4), 32, 5, _five_bits, _scale_and_minimum),
    Quant("Q8_0", 8, _fields(scale=1, signed=8), 32, 8, _eight_bits, _scale, offset=128),
    Quant("Q4_K", 12, _with_minimum(factors=3, low=32), 256, 4, _four_bits_k, _factors_k),
    Quant("Q5_K", 13, _with_minimum(factors=3, high=8, low=32), 256, 5, _five_bits_k, _factors_k),
    Quant(
        "Q6_K",
        14,
        _fields(low=32, high=16, factors=4, scale=1),
        256,
        6,
        _six_bits_k,
        _signed_factor_k,
        offset=32,
        group=16,
    ),
)


def spread_fifth_bits(words: np.ndarray) -> np.ndarray:
    """Move each code's bit from its own place in the word to bit `step` of its lane's byte."""
    spread = np.zeros_like(words)
    for step in range(8):  # the product puts copies of the four bits seven places apart
        spread |= ((words >> STEP * step & 15) * 0x204081 & _EACH_BYTE) << step
    return spread
