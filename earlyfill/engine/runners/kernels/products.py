"""This module writes the code that multiplies rounded rows by a panel of quantised weights.

A lone row is bound by memory, so it reads the packed weights. For more rows, a strip of the panel
is unpacked once into the first-level cache. Either way each output adds the same scaled integer
sums in the same order, one group after another, so the bits don't depend on the rows beside it.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import ir

from .dots import DotPath
from .emitter import F32, I8, I16, I32, I64, Value, function, repeat
from .layout import TILE_ROWS
from .quants import STEP, Quant, Scaling
from .rounding import HALF_SUMS_AT, SCALE_AT, SPAN, SPAN_BYTES, SUM_AT
from .vectors import CACHE_LINE_BYTES, WIDTH

_STRIP = 256  # inputs
_VECTOR_BYTES = 4 * WIDTH
_TILE_SPAN_BYTES = TILE_ROWS * SPAN_BYTES
# An unpacked span has a vector of codes for each step, and then two vectors for scaling.
_SCALING_AT = SPAN // STEP * _VECTOR_BYTES
_UNPACKED_BYTES = _SCALING_AT + 2 * _VECTOR_BYTES
_AHEAD = 4096  # bytes, from the end of what is being read to what is being fetched


class _Span(NamedTuple):
    """These load SPAN inputs' weights, for the outputs from a given one on."""

    codes: Callable[[int, int], Value]  # by output and step
    scaling: Callable[[int, int], Scaling]  # by output and group


class _Writer:
    def __init__(self, quant: Quant, path: DotPath) -> None:
        self._quant, self._path, self._lanes = quant, path, path.lanes
        self._outputs = range(0, WIDTH, path.lanes)  # the first of each register
        self._block_bytes = quant.block.itemsize * WIDTH
        self._spans, self._groups = quant.inputs // SPAN, SPAN // quant.group
        self._span_bytes = self._block_bytes // self._spans
        self.module = ir.Module(quant.name)
        self._unpack = self._write_unpack()
        self._write_multiply()
        self._write_read()

    def _write_unpack(self) -> Any:
        """Write `unpack(blocks, inputs, strip)`."""
        blocks, inputs, strip = function(self.module, "unpack", 3)

        def unpack(index: Value, _: list[Value]) -> None:
            block, first = blocks + index * self._block_bytes, index * self._spans
            for number in range(self._spans):
                span, at = self._packed(block, number), strip + (first + number) * _UNPACKED_BYTES
                for output in self._outputs:
                    vectors = [span.codes(output, step) for step in range(SPAN // STEP)]
                    for group in range(self._groups):
                        vectors += filter(None, span.scaling(output, group))
                    for place, vector in enumerate(vectors):
                        (at + (place * _VECTOR_BYTES + 4 * output)).store(vector)

        repeat(inputs // self._quant.inputs, unpack)
        blocks.builder.ret_void()
        return blocks.builder.function

    def _write_multiply(self) -> None:
        """Write `multiply(panel, inputs, rounded, rows, sums)`, which adds to [row, WIDTH] sums."""
        panel, inputs, rounded, rows, sums = function(self.module, "multiply", 5)
        builder, strip = panel.builder, _new_strip(panel.builder)
        with builder.if_else(rows.equals(1)) as (lone, several):
            with lone:
                self._lone_row(panel, inputs, rounded, sums)
            with several:
                repeat(
                    inputs,
                    lambda start, _: self._strip(panel, inputs, start, strip, rounded, rows, sums),
                    step=_STRIP,
                )
        builder.ret_void()

    def _write_read(self) -> None:
        """Write `read(panel, inputs, output, floats)`, which gives one output's weights."""
        panel, inputs, output, floats = function(self.module, "read", 4)
        quant, builder, strip = self._quant, panel.builder, _new_strip(panel.builder)

        def read_block(start: Value, _: list[Value]) -> None:
            def read(at: Value, _: list[Value]) -> None:
                span, place = strip + at // SPAN * _UNPACKED_BYTES + output * 4, at % SPAN
                byte = (span + place // STEP * _VECTOR_BYTES + place % STEP).load(I8)
                code = Value(builder, builder.zext(byte.raw, I32)) - quant.offset
                scale = span + _SCALING_AT + place // quant.group * _VECTOR_BYTES
                weight = code.to_float() * scale.load(F32)
                if not quant.offset:
                    weight += (scale + _VECTOR_BYTES).load(F32)
                (floats + (start + at) * 4).store(weight)

            count = start.constant(quant.inputs)
            builder.call(self._unpack, [self._block(panel, start).raw, count.raw, strip.raw])
            repeat(count, read)

        repeat(inputs, read_block, step=quant.inputs)
        builder.ret_void()

    def _lone_row(self, panel: Value, inputs: Value, rounded: Value, sums: Value) -> None:
        def add_block(index: Value, totals: list[Value]) -> list[Value]:
            block = panel + index * self._block_bytes
            x = rounded + index * (self._spans * _TILE_SPAN_BYTES)
            for number in range(self._spans):
                ahead = block + (self._block_bytes + _AHEAD + number * self._span_bytes)
                _fetch(ahead, ahead.constant(self._span_bytes))
                span = self._packed(block, number)
                totals = self._add_span(totals, span, x + number * _TILE_SPAN_BYTES)
            return totals

        self._add_to(sums, 1, partial(repeat, inputs // self._quant.inputs, add_block))

    def _strip(
        self,
        panel: Value,
        inputs: Value,
        start: Value,
        strip: Value,
        rounded: Value,
        rows: Value,
        sums: Value,
    ) -> None:
        builder, count = panel.builder, (inputs - start).at_most(_STRIP)
        builder.call(self._unpack, [self._block(panel, start).raw, count.raw, strip.raw])
        spans, tiles = count // SPAN, (rows + (TILE_ROWS - 1)) // TILE_ROWS
        # The tiles share the fetching of a later strip, so memory and arithmetic overlap.
        ahead = self._block(panel, start + count) + _AHEAD
        share = (tiles + (self._span_bytes - 1)) // tiles

        def add_tile(tile: Value, _: list[Value]) -> None:
            x = rounded + (tile * inputs + start) // SPAN * _TILE_SPAN_BYTES

            def add_span(index: Value, totals: list[Value]) -> list[Value]:
                _fetch(ahead + (tile * spans + index) * share, share)
                span = self._unpacked(strip + index * _UNPACKED_BYTES)
                return self._add_span(totals, span, x + index * _TILE_SPAN_BYTES)

            left = (rows - tile * TILE_ROWS).at_most(TILE_ROWS)
            for size in range(1, TILE_ROWS + 1):
                with builder.if_then(left.equals(size)):
                    at = sums + tile * (TILE_ROWS * _VECTOR_BYTES)
                    self._add_to(at, size, partial(repeat, spans, add_span))

        repeat(tiles, add_tile)

    def _add_to(self, sums: Value, rows: int, add: Callable[[list[Value]], list[Value]]) -> None:
        """Keep the sums of some rows in registers while `add` works on them."""
        places = [sums + at for at in range(0, rows * _VECTOR_BYTES, 4 * self._lanes)]
        totals = add([place.load(F32, self._lanes) for place in places])
        for place, total in zip(places, totals, strict=True):
            place.store(total)

    def _add_span(self, totals: list[Value], span: _Span, x: Value) -> list[Value]:
        """Add one span's products to the totals, which are [row, register]."""
        quant, lanes, steps = self._quant, self._lanes, self._quant.group // STEP
        rows = [x + row * SPAN_BYTES for row in range(len(totals) // len(self._outputs))]

        def operands(first: int, step: int) -> list[tuple[Value, Value]]:
            codes = [span.codes(output, first + step) for output in self._outputs]
            inputs = [(row + (first + step) * STEP).broadcast(I32, lanes) for row in rows]
            return [(each, four) for four in inputs for each in codes]

        for group in range(self._groups):
            starts = [self._offset_products(row, group) for row in rows]
            dots = [start for start in starts for _ in self._outputs]
            dots = self._path.accumulate(dots, partial(operands, group * steps), steps, quant.bits)
            scalings = [span.scaling(output, group) for output in self._outputs]
            terms = [(row, *scaling) for row in rows for scaling in scalings]
            totals = list(totals)
            for at, (row, scale, minimum) in enumerate(terms):
                both_scales = scale * (row + SCALE_AT).broadcast(F32, lanes)
                totals[at] = totals[at].plus_product(dots[at].to_float(), both_scales)
                if minimum:
                    row_sum = (row + SUM_AT).broadcast(F32, lanes)
                    totals[at] = totals[at].plus_product(minimum, row_sum)
        return totals

    def _offset_products(self, row: Value, group: int) -> Value:
        """Return what the type's offset adds to a group's integer sum."""
        halves = [(row + HALF_SUMS_AT + at).broadcast(I32, self._lanes) for at in (0, 4)]
        if not self._quant.offset:
            return halves[0].constant(0)
        negated_sum = halves[group] if self._groups == 2 else halves[0] + halves[1]
        return negated_sum << (self._quant.offset.bit_length() - 1)

    def _block(self, panel: Value, start: Value) -> Value:
        return panel + start // self._quant.inputs * self._block_bytes

    def _packed(self, block: Value, number: int) -> _Span:
        quant, fields = self._quant, self._quant.block.fields
        assert fields

        @cache
        def load(output: int, field: str, index: int = 0) -> Value:
            kind, start = fields[field][0].base, fields[field][1]
            at = block + (start * WIDTH + (index * WIDTH + output) * kind.itemsize)
            is_float = kind.kind == "f"
            return (
                at.load(I16, self._lanes).from_float16() if is_float else at.load(I32, self._lanes)
            )

        return _Span(
            lambda output, step: quant.codes(partial(load, output), number * SPAN // STEP + step),
            lambda output, n: quant.scaling(partial(load, output), number * self._groups + n),
        )

    def _unpacked(self, span: Value) -> _Span:
        def scaling(output: int, group: int) -> Scaling:
            at = span + (_SCALING_AT + group * _VECTOR_BYTES + 4 * output)
            minimum = None if self._quant.offset else (at + _VECTOR_BYTES).load(F32, self._lanes)
            return at.load(F32, self._lanes), minimum

        return _Span(
            lambda output, step: (span + (step * _VECTOR_BYTES + 4 * output)).load(
                I32, self._lanes
            ),
            scaling,
        )


def _fetch(start: Value, size: Value) -> None:
    """Prefetch in a loop. LLVM would gather single prefetches into bursts, which stall."""
    repeat(size, lambda at, _: (start + at).prefetch(), step=CACHE_LINE_BYTES)


def _new_strip(builder: Any) -> Value:
    memory = builder.alloca(I8, _STRIP // SPAN * _UNPACKED_BYTES)
    memory.align = CACHE_LINE_BYTES
    return Value(builder, builder.ptrtoint(memory, I64))


def write_module(quant: Quant, path: DotPath) -> str:
    """Return LLVM's source of the functions `multiply` and `read`."""
    return str(_Writer(quant, path).module)
