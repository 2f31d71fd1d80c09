"""This module splits recorded typing into a part for fitting and tuning, and a held-out part."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from earlyfill.bench.traces import Trace, read_traces
from earlyfill.core import Message, Messages, Role

# The first traces of each file are held out, with every trace of the same dialogues.
_HELD_OUT = {"enter": 30, "click": 100, "chat": 18}


class Split(NamedTuple):
    fitting: list[Trace]
    held_out: list[Trace]


def split(folder: Path, kind: str) -> Split:
    traces = read_traces(folder / f"{kind}.jsonl")
    held = {dialogue_of(each) for each in traces[: _HELD_OUT[kind]]}
    parts = Split([], [])
    for trace in traces:
        (parts.held_out if dialogue_of(trace) in held else parts.fitting).append(trace)
    return parts


def dialogue_of(trace: Trace) -> str:
    return [*trace.history, trace.text][0]


def history_of(trace: Trace) -> Messages:
    roles: tuple[Role, ...] = ("user", "assistant")
    return tuple(Message(roles[at % 2], text) for at, text in enumerate(trace.history))


def turns_of(trace: Trace) -> Iterator[tuple[Messages, Message]]:
    """Yield each turn up to the trace's own, paired with the turns before it."""
    turns = (*history_of(trace), Message("user", trace.text))
    return ((turns[:at], turn) for at, turn in enumerate(turns))
