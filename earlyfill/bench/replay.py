"""This module types a trace into a server in real time, and times the reply."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..client import Client, Reply
from ..errors import EarlyfillError, SetupError
from ..protocol import Mode, Options, Stats, Trial
from .target import Target, reaching
from .traces import Event, Trace

LINE_CHARS = 60  # about a line: enough to start reading

_TURNS_EACH = 3  # at least, so that a crowd is at full strength for most of its run
_REPLY_SECONDS = 2  # from a submit to that typist's next first key
_COSTS = {
    "cpu_seconds": "process_cpu_seconds_total",
    "extra_requests": "earlyfill_extra_requests_total",
}
_WARM_UP = Trace(id="warm-up", events=[Event(0, 0, 0, "Hello!")], submit_ms=200, text="Hello!")


@dataclass(frozen=True)
class Measurement:
    trace: str
    mode: Mode
    model: str
    reply: str
    first_text_ms: float
    first_60_chars_ms: float  # or the whole reply, if it is shorter
    whole_reply_ms: float
    stats: Stats
    cpu_seconds: float | None = None  # in a crowd, an equal share of the total
    extra_requests: float | None = None  # likewise
    earlier_turns: int = 0


@dataclass(frozen=True)
class Contender:
    """A contender is one column of the report: a mode, on a server with certain settings."""

    name: str
    mode: Mode
    target: Target
    # What a trial begins with. With None, a trace's earlier messages are sent before it instead.
    cache: Literal["warm", "cold"] | None = None
    model: str | None = None  # for a server that has named none


def replays(traces: int, users: int) -> int:
    return traces if users == 1 else max(traces, _TURNS_EACH * users)


async def replay_all(
    contenders: Sequence[Contender],
    traces: Sequence[Trace],
    options: Options,
    advance: Callable[[], None] = lambda: None,
    users: int = 1,
) -> dict[str, list[Measurement]]:
    await warm_up(contenders, options)
    if users > 1:
        return {
            each.name: await replay(each, traces, options, advance, users) for each in contenders
        }
    # Contenders take turns on each trace, so that a machine's slow spell falls on all of them.
    results: dict[str, list[Measurement]] = {each.name: [] for each in contenders}
    for trace in traces:
        for each in contenders:
            results[each.name] += await replay(each, [trace], options, advance)
    return results


async def warm_up(contenders: Sequence[Contender], options: Options) -> None:
    for each in contenders:
        await _turn(each, _WARM_UP, options)


async def replay(
    contender: Contender,
    traces: Sequence[Trace],
    options: Options,
    advance: Callable[[], None] = lambda: None,
    users: int = 1,
) -> list[Measurement]:
    """Replay the traces on a fixed schedule, so that the same submits collide in every mode."""
    turns: dict[int, Measurement] = {}
    rng, began = random.Random(0), time.perf_counter()
    spread = statistics.median(trace.submit_ms for trace in traces) / 1000 if users > 1 else 0

    async def user(first: int) -> None:
        due = began + rng.uniform(0, spread)
        for number in range(first, replays(len(traces), users), users):
            trace = traces[number % len(traces)]
            await asyncio.sleep(due - time.perf_counter())  # or later, after a slow reply
            due += trace.submit_ms / 1000 + _REPLY_SECONDS
            if users == 1 and contender.mode == "off":
                # The typing changes nothing, but the server should be as idle as a user finds it.
                trace = trace.model_copy(
                    update={"events": [], "submit_ms": min(trace.submit_ms, 300)}
                )
            turns[number] = await _turn(contender, trace, options, is_alone=users == 1)
            advance()

    before = await _spent(contender.target)
    await asyncio.gather(*map(user, range(users)))
    shares = _each(before, await _spent(contender.target), len(turns)) if users > 1 else {}
    return [replace(turns[number], **shares) for number in sorted(turns)]


async def _spent(target: Target) -> dict[str, float]:
    """A counter that has never counted is left out of /metrics, and so starts at nothing."""
    totals = await target.metrics(list(_COSTS.values()))
    return {field: totals.get(name, 0) for field, name in _COSTS.items() if totals}


def _each(before: dict[str, float], after: dict[str, float], turns: int) -> dict[str, Any]:
    return {field: (after[field] - before[field]) / turns for field in before.keys() & after}


async def _turn(
    contender: Contender, trace: Trace, options: Options, is_alone: bool = False
) -> Measurement:
    """Replay one trace in a conversation of its own, so that it finds no other turn's cache."""
    mode, target, history = contender.mode, contender.target, trace.whole_turns
    trial = contender.cache and Trial(history=history, cold=contender.cache == "cold")
    try:
        with reaching(target):
            async with target.connect(
                mode, options, drafts=True, model=contender.model, trial=trial
            ) as client:
                if client.ready.mode != mode:
                    advice = "Leave it out of --modes, or with a holdout, give it --allow-trials."
                    raise SetupError(f"The server doesn't allow {mode}. {advice}")
                for text in [] if trial else history[::2]:
                    await (await client.submit(text)).done()
                before = await _spent(target) if is_alone else {}
                await _type(client, trace)
                measurement = await _measure(client, trace)
                costs = _each(before, await _spent(target), 1) if is_alone else {}
                await client.delete()
                return replace(measurement, earlier_turns=len(history) // 2, **costs)
    except EarlyfillError as error:
        raise SetupError(f"The server refused trace {trace.id}: {error.message}") from None


async def _measure(client: Client, trace: Trace) -> Measurement:
    submitted = time.perf_counter()
    reply = await client.submit(trace.text)
    arrivals = await _arrivals(reply, submitted)
    whole = (time.perf_counter() - submitted) * 1000
    done = await reply.done()

    def wait_for(chars: int) -> float:
        return round(next((ms for length, ms in arrivals if length >= chars), whole), 2)

    return Measurement(
        trace=trace.id,
        mode=client.ready.mode,
        model=client.ready.model,
        reply=done.text,
        first_text_ms=wait_for(1),
        first_60_chars_ms=wait_for(LINE_CHARS),
        whole_reply_ms=round(whole, 2),
        stats=done.stats,
    )


async def _arrivals(reply: Reply, submitted: float) -> list[tuple[int, float]]:
    """Return the reply's length and the time at each piece. A withdrawn draft doesn't count."""
    arrivals, length = [], 0
    try:
        async for piece in reply:
            length += len(piece)
            arrivals.append((length, (time.perf_counter() - submitted) * 1000))
    except EarlyfillError as error:
        if error.code != "withdrawn":
            raise
        return await _arrivals(reply, submitted)
    return arrivals


async def _type(client: Client, trace: Trace) -> None:
    started = time.perf_counter()

    async def sleep_until(ms: float) -> None:
        await asyncio.sleep(started + ms / 1000 - time.perf_counter())

    for ms, box in trace.boxes():
        await sleep_until(ms)
        await client.input(box)
    await sleep_until(trace.submit_ms)
