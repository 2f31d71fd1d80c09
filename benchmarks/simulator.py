"""Replays traces against the real Speculator on a fake clock, for a made-up engine."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from earlyfill import Finish, Message, Request, Settings, Text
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
from earlyfill.predictors.interface import Ending, Predictor, Rhythm, Typing
from earlyfill.speculation.shared import Shared
from earlyfill.speculation.speculator import Speculator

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

    @property
    def info(self) -> BackendInfo:
        return BackendInfo("simulated", 10**6, self.can_pause, undo_seconds=2.5)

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
        self.engine.requests += 1
        control.begin()
        while self.engine.can_pause and (allowed := await control.next_allowance()):
            tokens = min(-(-allowed.chars // len(_TOKEN)), control.pieces + allowed.passes)
            while control.pieces < min(tokens, _REPLY_TOKENS) and not allowed.done.done():
                await self._write_token(control)
            if not allowed.done.done():
                allowed.done.set_result(None)
        while control.pieces < _REPLY_TOKENS:
            await self._write_token(control)
        return Finish()

    async def _write_token(self, control: Control) -> None:
        engine = self.engine
        engine.passes += 1
        await asyncio.sleep(engine.token_seconds if control.pieces else engine.first_text_seconds)
        control.emit(Text(_TOKEN))


@dataclass
class Oracle:
    """A predictor that knows the future, from `lead_chars` before a message's end."""

    lead_chars: int = 1000
    sent: str = field(default="", init=False)

    async def __call__(self, _request: Request, typing: Typing) -> list[Ending]:
        rest = self.sent[len(typing.text) :]
        is_known = self.sent.startswith(typing.text) and len(rest) <= self.lead_chars
        return [Ending(rest, 1)] * is_known


class Outcome(NamedTuple):
    """Waits in milliseconds, and costs as means for a message."""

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
    shared, metrics = Shared(predictor), Metrics()

    async def replay(trace: Trace) -> tuple[float, float]:
        if isinstance(predictor, Oracle):
            predictor.sent = trace.text
        speculator = Speculator(engine, Owner("", "", ""), settings, metrics, shared=shared)
        waits = await _send(await _type(trace, speculator, settings), speculator)
        speculator.close()
        return waits

    async def replay_all() -> list[tuple[float, float]]:
        return [await replay(trace) for trace in traces]

    engine.requests = engine.passes = 0
    first_texts, first_lines = zip(*run_on_fake_clock(replay_all()), strict=True)
    return Outcome(
        Percentiles.of(first_texts),
        Percentiles.of(first_lines),
        fmean(wait <= 16 for wait in first_texts),
        engine.requests / len(traces) - 1,
        engine.passes / len(traces) - _REPLY_TOKENS,
    )


async def _type(trace: Trace, speculator: Speculator, settings: Settings) -> Request:
    loop, history, rhythm, before = asyncio.get_running_loop(), history_of(trace), Rhythm(), ""
    started = loop.time()
    for ms, box in trace.boxes():
        await asyncio.sleep(started + ms / 1000 - loop.time())
        rhythm.key(loop.time(), len(box) - len(before))
        request, before = Request((*history, Message("user", box))), box
        speculator.update(request, rhythm.typing(box), settings.mode)
    await asyncio.sleep(started + trace.submit_ms / 1000 - loop.time())
    return request


async def _send(request: Request, speculator: Speculator) -> tuple[float, float]:
    loop, arrivals = asyncio.get_running_loop(), []
    submitted = loop.time()
    async for event in speculator.commit(request):
        if isinstance(event, Text):
            arrivals += [(loop.time() - submitted) * 1000] * len(event.text)
    return arrivals[0], arrivals[LINE_CHARS - 1]
