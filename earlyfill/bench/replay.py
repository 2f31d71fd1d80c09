"""Types a trace into a server in real time, and times the reply."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..client import Client, connect
from ..errors import EarlyfillError, SetupError
from ..protocol import Mode, Options, Stats
from .target import Target, reaching
from .traces import Event, Trace

LINE_CHARS = 60  # about a line: enough to start reading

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
    cpu_seconds: float | None
    stats: Stats


@dataclass(frozen=True)
class Contender:
    """A column of the report: a mode, on a server with certain settings."""

    name: str
    mode: Mode
    target: Target


async def replay_all(
    contenders: Sequence[Contender],
    traces: Sequence[Trace],
    options: Options,
    advance: Callable[[], None],
) -> dict[str, list[Measurement]]:
    """Contenders take turns on each trace, so that a machine's slow spell falls on all of them."""
    for each in contenders:
        await replay(each.target, _WARM_UP, each.mode, options)
    results: dict[str, list[Measurement]] = {each.name: [] for each in contenders}
    for trace in traces:
        for each in contenders:
            results[each.name].append(await replay(each.target, trace, each.mode, options))
            advance()
    return results


async def replay(target: Target, trace: Trace, mode: Mode, options: Options) -> Measurement:
    """Each replay is a conversation of its own, so none finds another's cache."""
    try:
        with reaching(target):
            async with connect(target.socket_url, mode=mode, options=options, proxy=None) as client:
                if client.ready.mode != mode:
                    raise SetupError(f"The server doesn't allow {mode}. Leave it out of --modes.")
                measurement = await _measure(target, client, trace)
                await client.delete()
                return measurement
    except EarlyfillError as error:
        raise SetupError(f"The server refused trace {trace.id}: {error.message}") from None


async def _measure(target: Target, client: Client, trace: Trace) -> Measurement:
    cpu_before = await target.cpu_seconds()
    if client.ready.mode == "off":
        # The typing changes nothing, but the server should be as idle as a real user finds it.
        await asyncio.sleep(min(trace.submit_ms / 1000, 0.3))
    else:
        await _type(client, trace)

    submitted = time.perf_counter()
    reply = await client.submit(trace.text)
    arrivals, length = [], 0
    async for piece in reply:
        length += len(piece)
        arrivals.append((length, (time.perf_counter() - submitted) * 1000))
    whole = (time.perf_counter() - submitted) * 1000
    done, cpu_after = await reply.done(), await target.cpu_seconds()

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
        cpu_seconds=None if cpu_before is None or cpu_after is None else cpu_after - cpu_before,
        stats=done.stats,
    )


async def _type(client: Client, trace: Trace) -> None:
    started = time.perf_counter()

    async def sleep_until(ms: float) -> None:
        await asyncio.sleep(started + ms / 1000 - time.perf_counter())

    for ms, box in trace.boxes():
        await sleep_until(ms)
        await client.input(box)
    await sleep_until(trace.submit_ms)
