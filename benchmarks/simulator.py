"""This replays traces against the real Speculator on a fake clock, for a made-up engine."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from earlyfill import EarlyfillError, Finish, Request, Settings, Speculator, Text, TextBox
from earlyfill.backends.interface import (
    MOST_PARALLEL_DRAFTS,
    Backend,
    BackendInfo,
    Control,
    Owner,
    Report,
    Session,
    SessionState,
)
from earlyfill.bench.replay import LINE_CHARS
from earlyfill.bench.summary import Percentiles
from earlyfill.bench.traces import Trace
from earlyfill.metrics import Metrics
from earlyfill.predictors.interface import Ending, Predictor, Typing

from .clock import run_on_fake_clock
from .dataset import history_of

_TOKEN = "word "
_REPLY_TOKENS = 16  # no wait that is measured needs more


@dataclass
class SimulatedEngine(Backend):
    """Drafts don't slow each other. One that can pause spends a pass on each of their tokens."""

    first_text_seconds: float
    token_seconds: float
    can_pause: bool = False
    requests: int = 0
    passes: int = 0
    metrics: Metrics = field(default_factory=Metrics)

    @property
    def info(self) -> BackendInfo:
        if self.can_pause:
            return BackendInfo("simulated", 10**6, "passes", math.inf)
        return BackendInfo("simulated", 10**6, "requests", undo_seconds=2.5)

    def open(self, owner: Owner, report: Report) -> Session:
        return _SimulatedSession(self)


@dataclass
class _SimulatedSession(Session):
    engine: SimulatedEngine

    @property
    def state(self) -> SessionState:
        return SessionState(
            passes=self.engine.passes,
            pass_seconds=self.engine.token_seconds,
            parallel_drafts=MOST_PARALLEL_DRAFTS,
        )

    async def generate(self, request: Request, control: Control) -> Finish:
        if not control.pay():
            raise EarlyfillError("rate_limited", "The budget for drafts is spent.")
        self.engine.requests += 1
        control.begin()
        if self.engine.can_pause:
            await asyncio.wait([control.submitted])
        while control.tokens < _REPLY_TOKENS:
            await self._write_token(control)
        return Finish()

    async def advance(self, control: Control, chars: int, passes: int) -> None:
        tokens = min(math.ceil(chars / len(_TOKEN)), control.tokens + passes, _REPLY_TOKENS)
        while self.engine.can_pause and control.tokens < tokens:
            await self._write_token(control)

    async def _write_token(self, control: Control) -> None:
        engine = self.engine
        engine.passes += 1
        await asyncio.sleep(engine.token_seconds if control.tokens else engine.first_text_seconds)
        control.count_token()
        control.emit(Text(_TOKEN))


@dataclass
class Oracle:
    """This predictor knows the future, from `lead_chars` before a message's end."""

    lead_chars: int = 1000
    sent: str = field(default="", init=False)

    async def __call__(self, _request: Request, typing: Typing) -> list[Ending]:
        rest = self.sent[len(typing.text) :]
        is_known = self.sent.startswith(typing.text) and len(rest) <= self.lead_chars
        return [Ending(rest, 1)] * is_known


class Outcome(NamedTuple):
    """Waits are in milliseconds, and costs are means for a message."""

    first_text: Percentiles
    first_line: Percentiles
    first_text_ready: float  # the share within 16 ms
    extra_requests: float
    extra_passes: float


def simulate(
    traces: Sequence[Trace],
    engine: SimulatedEngine,
    settings: Settings,
    predictor: Predictor | None = None,
) -> Outcome:
    """Each trace is a conversation of its own, on one server that has just started."""
    speculator, extra = Speculator(settings, backend=engine, predictor=predictor), []

    async def replay(trace: Trace) -> tuple[float, float]:
        if isinstance(predictor, Oracle):
            predictor.sent = trace.text
        box, before = speculator.box(), engine.requests
        waits = await _type_and_send(trace, box)
        box.close()
        extra.append(engine.requests - before - 1)
        return waits

    async def replay_all() -> list[tuple[float, float]]:
        return [await replay(trace) for trace in traces]

    engine.requests = engine.passes = 0
    first_texts, first_lines = zip(*run_on_fake_clock(replay_all()), strict=True)
    return Outcome(
        Percentiles.of(first_texts),
        Percentiles.of(first_lines),
        fmean(wait <= 16 for wait in first_texts),
        fmean(extra),
        engine.passes / len(traces) - _REPLY_TOKENS,
    )


async def _type_and_send(trace: Trace, box: TextBox) -> tuple[float, float]:
    loop, history, arrivals = asyncio.get_running_loop(), history_of(trace), []
    started = loop.time()
    for ms, text in trace.boxes():
        await asyncio.sleep(started + ms / 1000 - loop.time())
        box.update(text, history=history)
    await asyncio.sleep(started + trace.submit_ms / 1000 - loop.time())
    submitted = loop.time()
    async for event in box.submit(trace.text, history=history):
        if isinstance(event, Text):
            arrivals += [(loop.time() - submitted) * 1000] * len(event.text)
    return arrivals[0], arrivals[LINE_CHARS - 1]
