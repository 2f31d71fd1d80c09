"""This module projects the measured token counts onto an 8B model. It measures nothing itself."""

from collections.abc import Sequence
from statistics import mean, median
from typing import NamedTuple

from earlyfill.bench.replay import LINE_CHARS, Measurement
from earlyfill.bench.traces import Trace
from earlyfill.protocol import MODES

from .page import number, table
from .run import KINDS, Run

_TYPISTS = 10_000


class Machine(NamedTuple):
    pass_ms: float  # reading the weights once
    tokens_a_second: float  # when arithmetic is the limit

    def ms_for(self, tokens: int) -> float:
        return max(self.pass_ms, tokens / self.tokens_a_second * 1000)


GPU, LAPTOP = Machine(7, 25_000), Machine(50, 150)


def calculate(run: Run) -> str:
    waits, costs = [], []
    for kind in KINDS:
        report = run.saved(f"rivals-{kind}")
        off = report.modes["off"].turns
        traces = run.traces(kind, len(off))
        rate = _TYPISTS / mean(trace.submit_ms / 1000 for trace in traces)
        for mode in MODES:
            turns = report.modes[mode].turns
            cells = [_waits(each, turns, off, traces) for each in (GPU, LAPTOP)]
            waits.append([kind, mode, number(median(map(tokens_left, turns))), *cells])
            tokens = mean(map(tokens_computed, turns))
            gpus = rate * tokens / GPU.tokens_a_second
            costs.append([kind, mode, f"{rate:,.0f}", f"{tokens:.0f}", number(gpus)])
    return "\n\n".join(
        [
            table(["typing", "mode", "prompt tokens left at the submit", "GPU", "laptop"], waits),
            table(["typing", "mode", "messages a second", "tokens for each", "GPUs"], costs),
        ]
    )


def tokens_left(turn: Measurement) -> int:
    return (turn.stats.prompt_tokens or 0) - (turn.stats.reused_tokens or 0)


def tokens_computed(turn: Measurement) -> int:
    undrafted = (turn.stats.output_tokens or 0) - (turn.stats.drafted_tokens or 0)
    return (turn.stats.speculative_tokens or 0) + tokens_left(turn) + undrafted


def wait_ms(
    machine: Machine, turn: Measurement, off: Measurement, trace: Trace, tokens: int
) -> float:
    """Estimate the wait on this machine until the reply has `tokens` tokens."""
    cold = machine.ms_for(tokens_left(off))
    if turn.mode == "off":
        return cold + (tokens - 1) * machine.pass_ms
    behind = max(0, cold - trace.submit_ms)  # a paste may outlast the typing
    undrafted = tokens - (turn.stats.drafted_tokens or 0)
    if turn.stats.adoption != "whole":
        return behind + machine.ms_for(tokens_left(turn)) + (tokens - 1) * machine.pass_ms
    # No draft starts before the last key, and none goes further than the measured one did.
    head_start = trace.submit_ms - trace.events[-1].ms
    return max(0, behind + tokens * machine.pass_ms - head_start, undrafted * machine.pass_ms)


def _waits(
    machine: Machine,
    turns: Sequence[Measurement],
    off: Sequence[Measurement],
    traces: Sequence[Trace],
) -> str:
    replayed = list(zip(turns, off, traces, strict=True))
    first = median(wait_ms(machine, *each, tokens=1) for each in replayed)
    line = median(wait_ms(machine, *each, tokens=_tokens_in_a_line(each[0])) for each in replayed)
    return f"{first:,.0f} / {line:,.0f}"


def _tokens_in_a_line(turn: Measurement) -> int:
    share = min(1, LINE_CHARS / max(1, len(turn.reply)))
    return max(1, round((turn.stats.output_tokens or 0) * share))
