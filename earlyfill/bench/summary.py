"""This module reduces measurements to the figures that are reported."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import quantiles
from typing import TypeVar, get_args

from ..protocol import Adoption
from .replay import Measurement

_Number = TypeVar("_Number", int, float)

_ENOUGH_TURNS, _LEAST_CPU_SECONDS = 20, 0.05  # the second is for each message


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p95: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Percentiles":
        known = list(values)
        cuts = quantiles(known, n=100, method="inclusive") if len(known) > 1 else known * 99
        return cls(*(round(float(cuts[percent - 1]), 2) for percent in (50, 90, 95)))


@dataclass(frozen=True)
class Summary:
    first_text_ms: Percentiles
    first_60_chars_ms: Percentiles
    whole_reply_ms: Percentiles
    cpu_seconds: float | None
    speculative_tokens: int | None
    wasted_tokens: int | None
    adoption: Mapping[Adoption, float]  # shares of the turns
    same_replies: int  # as the first mode's
    turns: Sequence[Measurement]
    extra_requests: float | None = None


@dataclass(frozen=True)
class Report:
    traces: str
    model: str
    users: int
    modes: Mapping[str, Summary]
    version: int = 1
    round_trip_ms: float = 0  # that was added
    is_cold: bool = False

    @property
    def is_paid_in_requests(self) -> bool:
        """Tell whether the engine is elsewhere, so that earlyfill's own CPU time says little."""
        return any(each.extra_requests for each in self.modes.values())

    @property
    def has_cpu_time(self) -> bool:
        """Tell whether it is enough to compare. With the engine elsewhere, it is next to none."""
        baseline = next(iter(self.modes.values()))
        is_known = all(each.cpu_seconds is not None for each in self.modes.values())
        is_enough = (baseline.cpu_seconds or 0) >= _LEAST_CPU_SECONDS * len(baseline.turns)
        return is_known and is_enough and not self.is_paid_in_requests

    @property
    def warning(self) -> str:
        count = len(next(iter(self.modes.values())).turns)
        few = f"p90 and p95 say little: they need {_ENOUGH_TURNS} messages, and there were {count}."
        return few if count < _ENOUGH_TURNS else ""


def summarise(
    traces: str,
    results: Mapping[str, Sequence[Measurement]],
    users: int = 1,
    round_trip_ms: float = 0,
    is_cold: bool = False,
) -> Report:
    baseline = next(iter(results.values()))
    modes = {name: _summary(turns, baseline) for name, turns in results.items()}
    return Report(
        traces, baseline[0].model, users, modes, round_trip_ms=round_trip_ms, is_cold=is_cold
    )


def _summary(turns: Sequence[Measurement], baseline: Sequence[Measurement]) -> Summary:
    return Summary(
        first_text_ms=Percentiles.of(turn.first_text_ms for turn in turns),
        first_60_chars_ms=Percentiles.of(turn.first_60_chars_ms for turn in turns),
        whole_reply_ms=Percentiles.of(turn.whole_reply_ms for turn in turns),
        cpu_seconds=_total([turn.cpu_seconds for turn in turns]),
        speculative_tokens=_total([turn.stats.speculative_tokens for turn in turns]),
        wasted_tokens=_total([turn.stats.wasted_tokens for turn in turns]),
        adoption={
            kind: sum(turn.stats.adoption == kind for turn in turns) / len(turns)
            for kind in get_args(Adoption)
        },
        same_replies=sum(a.reply == b.reply for a, b in zip(turns, baseline, strict=True)),
        turns=turns,
        extra_requests=_total([turn.extra_requests for turn in turns]),
    )


def _total(values: Sequence[_Number | None]) -> _Number | None:
    known = [value for value in values if value is not None]
    return sum(known) if len(known) == len(values) else None
