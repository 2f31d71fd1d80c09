"""Measures what early prefill does on a backend, and lists what it can't promise there."""

import asyncio
import random
import time
from contextlib import suppress
from statistics import median
from typing import Literal, NamedTuple
from uuid import uuid4

from .backends.interface import Backend, Owner, Sampling
from .backends.registry import start_backend
from .core.request import build_chat
from .errors import EarlyfillError, SetupError
from .metrics import Metrics
from .protocol import Stats, Status
from .settings import Settings
from .text import filler

_GREEDY = Sampling(max_tokens=12, temperature=0, top_p=None, seed=0)
_WORDS, _ROUNDS = 300, 3
_WORTHWHILE = 1.5  # times shorter; less may be noise
_PATIENCE_SECONDS = 60


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    text: str


class _Answer(NamedTuple):
    text: str
    wait_ms: float
    stats: Stats


async def examine(settings: Settings) -> list[Finding]:
    backend = start_backend(settings, Metrics())
    try:
        await backend.is_ready()
        patient = _Patient(backend, settings.system_prompt)
        await patient.ask("Hello")
        findings = [*await _check_warming(patient), await _check_rollback(patient)]
        return findings + [Finding("note", caveat) for caveat in backend.caveats]
    except EarlyfillError as error:
        raise SetupError(f"The backend gave no reply ({error.code}). See the log above.") from None
    finally:
        await backend.close()


class _Patient:
    def __init__(self, backend: Backend, system: str | None) -> None:
        self.backend, self._system = backend, system

    def message(self) -> str:
        words = min(_WORDS, self.backend.context_tokens // 16)
        return f"{filler(words, random.Random())}. What is the capital of France?"

    async def ask(self, text: str, typed: str | None = None) -> _Answer:
        statuses: asyncio.Queue[Status] = asyncio.Queue()
        slot = self.backend.open(Owner(*[uuid4().hex] * 3), statuses.put_nowait)
        pieces: list[tuple[float, str]] = []
        try:
            if typed:
                await slot.prefill(build_chat(self._system, (), typed), "turn")
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        while (await statuses.get()).prefilled_chars != len(typed):
                            pass
            submitted = time.perf_counter()
            outcome = await slot.reply(
                build_chat(self._system, (), text),
                _GREEDY,
                lambda piece: pieces.append((time.perf_counter(), piece)),
                asyncio.Event(),
            )
        finally:
            slot.close(erase=True)
        first = pieces[0][0] if pieces else time.perf_counter()
        return _Answer(
            "".join(each for _, each in pieces), (first - submitted) * 1000, outcome.stats
        )


async def _check_warming(patient: _Patient) -> list[Finding]:
    cold, warm = [], []
    for _ in range(_ROUNDS):
        cold.append(await patient.ask(patient.message()))
        text = patient.message()
        warm.append(await patient.ask(text, typed=text))
    before, after = (median(each.wait_ms for each in answers) for answers in (cold, warm))
    stats, advice = warm[-1].stats, patient.backend.cache_advice
    waits = f"first text after {before:.0f} ms cold and {after:.0f} ms warmed"
    if before < _WORTHWHILE * after:
        return [Finding("FAIL", f"Warming doesn't shorten the wait: {waits}. {advice}")]
    reuse = (
        Finding("note", "The engine doesn't report its reuse, so reused_tokens will be null.")
        if stats.reused_tokens is None
        else Finding("ok", f"{stats.reused_tokens} of {stats.prompt_tokens} tokens were reused.")
    )
    return [Finding("ok", f"Warming shortens the wait {before / after:.1f} times: {waits}."), reuse]


async def _check_rollback(patient: _Patient) -> Finding:
    """A wrong rollback spoils every reply, where rounding changes only the odd one."""
    same = 0
    for _ in range(_ROUNDS):
        text = patient.message()
        mistyped = text.replace("What is the capital of France?", "Write a poem about the sea.")
        same += (await patient.ask(text)).text == (await patient.ask(text, typed=mistyped)).text
    count = f"After an edit, {same} of {_ROUNDS} replies were the same as without typing."
    return Finding("ok" if same == _ROUNDS else "note" if same else "FAIL", count)
