"""Threads share a pass by each taking the next numbered task until none is left.

Unlike a fixed split, this doesn't wait for a thread that starts late or loses its core.
"""

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from .vectors import Array, call, instruction, kernel

_TAKEN, _FINISHED, _INTERRUPTED = 0, 16, 32  # far enough apart to be on separate cache lines
_SPINS_BEFORE_YIELDING = 4000


def new_tickets() -> Array:
    return np.zeros(_INTERRUPTED + 1, np.int64)


def interrupt(tickets: Array) -> None:
    """Make the threads skip the tasks that are left."""
    tickets[_INTERRUPTED] = 1


def was_interrupted(tickets: Array) -> bool:
    return bool(tickets[_INTERRUPTED])


@instruction(types.int64)
def _increment(builder: Any, data: Any, index: Any) -> Any:
    return builder.atomic_rmw("add", builder.gep(data, [index]), ir.IntType(64)(1), "acq_rel")


@instruction(types.int64)
def _read(builder: Any, data: Any, index: Any) -> Any:
    return builder.load_atomic(builder.gep(data, [index]), "acquire", align=8)


@instruction(types.void)
def _yield_core(builder: Any) -> None:
    call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", ir.IntType(32))


@kernel
def take(tickets: Array) -> int:
    ticket: int = _increment(tickets, _TAKEN)
    return ticket


@kernel
def goes_on(tickets: Array) -> bool:
    return not _read(tickets, _INTERRUPTED)


@kernel
def finish(tickets: Array) -> None:
    _increment(tickets, _FINISHED)


@kernel
def wait_for(tickets: Array, finished: int) -> None:
    spins = 0
    while _read(tickets, _FINISHED) < finished:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            _yield_core()
