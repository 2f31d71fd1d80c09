"""This module keeps each of llama.cpp's sequences in cells whose order is that of its positions.

Attention sums over cells in their order, and llama.cpp puts a token in the first free cell. After a
rollback that may be before the sequence's other cells, which would change the rounding. So no cell
is freed until the pool's end is reached, and the live cells are then moved down, in order.
"""

import ctypes
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import llama_cpp as llama
import numpy as np

RESERVED_SEQUENCES = 2
# Cells are moved so many at a time. llama.cpp wouldn't save those beyond a sliding window.
_MOVED_CELLS = 96


class Cells:
    """This pool leaves the order to llama.cpp, which a recurrent state needs."""

    def __init__(self, context: Any) -> None:
        self._context, self._memory = context, llama.llama_get_memory(context)

    def make_room(self, count: int) -> None:
        """Call this before a pass of so many rows."""

    def note_added(self, sequence: int) -> None:
        """Call this after a pass for each of its rows, in their order."""

    def compact(self) -> None:
        """Free the dead cells, and move the live ones down."""

    def fork(self, source: int, target: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def truncate(self, sequence: int, length: int) -> None:
        if not llama.llama_memory_seq_rm(self._memory, sequence, length, -1):
            raise RuntimeError("llama.cpp can't roll this model's cache back")


class OrderedCells(Cells):
    """It has two sequences of its own: one holds the dead cells, and one those being moved."""

    def __init__(self, context: Any, first_reserved: int) -> None:
        super().__init__(context)
        self._dead, self._moving = first_reserved, first_reserved + 1
        self._size, self._end = llama.llama_n_ctx(context), 0  # every cell from `_end` on is free
        self._cells: defaultdict[int, list[int]] = defaultdict(list)  # by sequence and position
        self._owner_counts = np.zeros(self._size, int)

    def make_room(self, count: int) -> None:
        if self._end + count > self._size:
            self.compact()

    def note_added(self, sequence: int) -> None:
        self._append([sequence], 1)

    def fork(self, source: int, target: int) -> None:
        super().fork(source, target)
        self._cells[target] = self._cells[source].copy()
        self._owner_counts[self._cells[source]] += 1

    def truncate(self, sequence: int, length: int) -> None:
        """Cells that were never noted, such as padding, are at the pool's end, and are freed."""
        if length < len(cells := self._cells[sequence]):
            self._owner_counts[cells[length:]] -= 1
            # Forks share a prefix, so the cells that nobody has any more are the last.
            first = length + np.count_nonzero(self._owner_counts[cells[length:]])
            llama.llama_memory_seq_cp(self._memory, sequence, self._dead, int(first), len(cells))
            del cells[length:]
        super().truncate(sequence, length)

    def compact(self) -> None:
        super().truncate(self._dead, 0)
        live = np.flatnonzero(self._owner_counts).tolist()
        self._end = next((at for at, cell in enumerate(live) if at != cell), len(live))
        self._owner_counts[self._end :] = 0
        owners: defaultdict[int, list[int]] = defaultdict(list)
        positions: dict[int, int] = {}
        for sequence, cells in self._cells.items():
            start = bisect_left(cells, self._end)
            for position, cell in enumerate(cells[start:], start):
                owners[cell].append(sequence)
                positions[cell] = position
            del cells[start:]
        for start in range(self._end, len(live), _MOVED_CELLS):
            # Cells with the same owners have consecutive positions, and come after shared ones.
            runs: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
            for cell in live[start : start + _MOVED_CELLS]:
                runs[tuple(owners[cell])].append(positions[cell])
            saved = [self._take_out(each, run[0], run[-1] + 1) for each, run in runs.items()]
            for (each, run), state in zip(runs.items(), saved, strict=True):
                self._put_back(each, state, len(run))

    def _take_out(self, owners: tuple[int, ...], start: int, end: int) -> Any:
        llama.llama_memory_seq_cp(self._memory, owners[0], self._moving, start, end)
        state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(self._context, self._moving))()
        llama.llama_state_seq_get_data(self._context, state, len(state), self._moving)
        for sequence in (*owners, self._moving):
            llama.llama_memory_seq_rm(self._memory, sequence, start, end)
        return state

    def _put_back(self, owners: tuple[int, ...], state: Any, count: int) -> None:
        if not llama.llama_state_seq_set_data(self._context, state, len(state), self._moving):
            raise RuntimeError("llama.cpp can't move its cache")
        for sequence in owners:
            super().fork(self._moving, sequence)
        super().truncate(self._moving, 0)
        self._append(owners, count)

    def _append(self, owners: Collection[int], count: int) -> None:
        for sequence in owners:
            self._cells[sequence] += range(self._end, self._end + count)
        self._owner_counts[self._end : self._end + count] = len(owners)
        self._end += count
