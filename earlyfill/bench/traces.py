"""This module reads typing traces from a file, records them, and generates them."""

import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    model_validator,
)

from ..errors import SetupError
from ..text import read_text, shared_length

_LONGEST_PAUSE_MS = 2000

_Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Event(NamedTuple):
    ms: _Milliseconds
    start: NonNegativeInt
    deleted: NonNegativeInt
    inserted: str


class Trace(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str = ""
    events: list[Event]
    submit_ms: _Milliseconds
    text: str
    history: list[str] = []  # the turns before it, the user's first

    @property
    def whole_turns(self) -> list[str]:
        """Return the history without a last message that has no reply."""
        return self.history[: len(self.history) // 2 * 2]

    def boxes(self) -> Iterator[tuple[float, str]]:
        """Yield the time of each event, and what the text box holds after it."""
        box = ""
        for ms, start, deleted, inserted in self.events:
            box = box[:start] + inserted + box[start + deleted :]
            yield ms, box

    @model_validator(mode="after")
    def _check(self) -> Self:
        times = [event.ms for event in self.events] + [self.submit_ms]
        if times != sorted(times):
            raise ValueError("its events and submit_ms are not in time order")
        if ["", *(box for _, box in self.boxes())][-1] != self.text:
            raise ValueError("its events don't add up to its text")
        if not self.text.strip():
            raise ValueError("its text is empty")
        return self


def read_traces(path: Path) -> list[Trace]:
    traces = []
    # Not splitlines(), which also splits at separators that a JSON string may hold.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line := line.strip().lstrip("\ufeff"):  # joined files have a BOM in mid-file
                traces.append(Trace.model_validate_json(line))
        except ValidationError as invalid:
            error = invalid.errors()[0]
            field = "".join(f"{part}: " for part in error["loc"][:1])
            problem = error["msg"].removeprefix("Value error, ")
            raise SetupError(f"{path}, line {number} is not a trace: {field}{problem}.") from None
    if not traces:
        raise SetupError(f"{path} holds no traces.")
    return traces


class Recorder:
    """A recorder makes a trace of a box's edits. It shortens long pauses, for a quicker replay."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._box = ""
        self._last = 0.0

    def edit(self, box: str) -> None:
        start = shared_length(self._box, box)
        self._events.append(Event(self._now(), start, len(self._box) - start, box[start:]))
        self._box = box

    def submit(self, text: str) -> Trace | None:
        """Return the finished trace, or None if the recorder didn't see this text being typed."""
        if text != self._box:
            return None
        return Trace(id="typed", events=self._events, submit_ms=self._now(), text=text)

    def _now(self) -> float:
        before, self._last = self._last, time.monotonic()
        pause = min((self._last - before) * 1000, _LONGEST_PAUSE_MS)
        return self._events[-1].ms + pause if self._events else 0


_MESSAGES = (
    "Why is the sky blue?",
    "how do vaccines work",
    "What is the difference between weather and climate?",
    "Give me three ideas for a rainy afternoon.",
    "who painted the ceiling of the Sistine Chapel",
    "How does a heat pump warm a house in winter?",
    "explain compound interest to a child",
    "What causes the tides?",
    "Write a short poem about a lighthouse.",
    "best way to keep bread fresh",
)


def generate_traces(count: int = len(_MESSAGES), seed: int = 0) -> list[Trace]:
    """Make up typing, with keys about 160 ms apart, some typos, and Enter after about 300 ms."""
    rng = random.Random(seed)
    return [_type_out(f"generated-{i}", _MESSAGES[i % len(_MESSAGES)], rng) for i in range(count)]


def _type_out(id: str, text: str, rng: random.Random) -> Trace:
    edits = []
    for at, character in enumerate(text):
        if rng.random() < 0.05:
            edits += [(at, 0, rng.choice("etaoinsr")), (at, 1, "")]
        edits.append((at, 0, character))
    events: list[Event] = []
    ms = 0
    for edit in edits:
        ms += round(160 * rng.lognormvariate(0, 0.6)) if events else 0
        events.append(Event(ms, *edit))
    submit_ms = ms + round(300 * rng.lognormvariate(0, 0.4))
    return Trace(id=id, events=events, submit_ms=submit_ms, text=text)
