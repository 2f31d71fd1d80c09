"""This module says what a run of the benchmarks reads, and where it keeps its measurements."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import TypeAdapter

from earlyfill.bench.summary import Report
from earlyfill.bench.traces import Event, Trace, generate_traces, read_traces
from earlyfill.errors import SetupError
from earlyfill.text import filler

from .dataset import split

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUND_TRIP_MS = 80

Kind: TypeAlias = Literal["enter", "click", "paste", "chat"]
KINDS: tuple[Kind, ...] = ("enter", "click", "paste")

_REPORT = TypeAdapter(Report)
_REACH_FOR_MOUSE_MS = 1500
_PASTED_WORDS = 130
_GENERATED = 100


def size_of(model: str) -> str:
    """Return the size in a model's name, such as `135m`."""
    return model.split("-")[1].lower()


@dataclass(frozen=True)
class Run:
    folder: Path | None  # of traces
    limit: int | None
    output: Path

    def capped(self, count: int) -> int:
        return min(count, self.limit or count)

    def traces(self, kind: Kind, count: int) -> list[Trace]:
        if self.folder:
            return read_traces(self.folder / f"{kind}.jsonl")[: self.capped(count)]
        return [_as_kind(trace, kind) for trace in generate_traces(self.capped(count))]

    def held_out(self, kind: Kind, count: int = 200) -> list[Trace]:
        """Return traces that played no part in fitting the predictor or in tuning the policy."""
        if self.folder:
            return split(self.folder, kind).held_out[: self.capped(count)]
        return self.traces(kind, min(count, _GENERATED))

    def save(self, name: str, report: Report) -> None:
        (self.output / f"{name}.json").write_bytes(_REPORT.dump_json(report, indent=2))

    def saved(self, name: str) -> Report:
        path = self.output / f"{name}.json"
        if not path.exists():
            raise SetupError(f"{path} is missing. Run the section that writes it first.")
        return _REPORT.validate_json(path.read_bytes())


def _as_kind(trace: Trace, kind: Kind) -> Trace:
    """Turn generated typing, which ends with Enter, into the given kind of typing."""
    if kind == "click":
        return trace.model_copy(update={"submit_ms": trace.submit_ms + _REACH_FOR_MOUSE_MS})
    if kind == "paste":
        pasted = f"{filler(_PASTED_WORDS, random.Random(trace.id))}.\n\n"
        typed = [event._replace(start=event.start + len(pasted)) for event in trace.events]
        events = [Event(0, 0, 0, pasted), *typed]
        return trace.model_copy(update={"events": events, "text": pasted + trace.text})
    return trace
