"""The doctor measures what early prefill does on a backend, and lists what it can't promise."""

import asyncio
import random
import time
from contextlib import suppress
from statistics import median
from typing import Literal, NamedTuple
from uuid import uuid4

from .backends.interface import Backend, Owner
from .backends.registry import start_backend
from .core import Finish, Mode, Progress, Reasoning, Request, Sampling, Text, Usage
from .errors import EarlyfillError, SetupError
from .metrics import Metrics
from .settings import Settings
from .speculation.box import Listener
from .speculation.speculator import Speculator
from .text import filler

_TOKENS = 12
_WORDS, _ROUNDS = 300, 3
_WORTHWHILE = 1.5  # times shorter; less may be noise
_PATIENCE_SECONDS = 60


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    text: str


class _Answer(NamedTuple):
    text: str
    wait_ms: float
    usage: Usage


async def examine(settings: Settings) -> list[Finding]:
    # It types nobody's words, and running it is as good as setting a mode.
    backend = start_backend(
        settings := settings.model_copy(update={"mode": settings.chosen_mode}), Metrics()
    )
    try:
        await backend.is_ready()
        typist = _Typist(backend, settings)
        await typist.ask("Hello")
        is_service = settings.backend == "openai"
        findings = await _check_warming(typist, is_service)
        findings.append(await _check_rollback(typist, is_service))
        return findings + [Finding("note", caveat) for caveat in backend.info.caveats]
    except EarlyfillError as error:
        cause = f"Its server {error.__cause__}." if error.__cause__ else error.message
        raise SetupError(f"The backend gave no reply. {cause}") from None
    finally:
        await backend.close()


class _Typist(Listener):
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend, self._settings = backend, settings
        self._progress, self.refusal = Progress(), ""
        self.sampling = settings.sampling(Sampling(_TOKENS))

    def show(self, progress: Progress) -> None:
        self._progress = progress

    def message(self) -> str:
        words = min(_WORDS, self.backend.info.context_tokens // 16)
        return f"{filler(words, random.Random())}. What is the capital of France?"

    async def ask(self, text: str, typed: str | None = None, mode: Mode = "prefill") -> _Answer:
        self._progress = Progress()
        speculator = Speculator(self._settings, backend=self.backend)
        box = speculator.open(Owner(id := uuid4().hex, id, id), self)
        request = Request.asking(text, self._settings.system_prompt, sampling=self.sampling)
        try:
            if typed:
                box.follow(request.with_last_text(typed), typed, mode, is_sent=True)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        while not _is_ready(self._progress, typed, mode):
                            if box.session.state.refusal:
                                break
                            await asyncio.sleep(0.005)
                self.refusal = box.session.state.refusal
            submitted = time.perf_counter()
            events = [(time.perf_counter(), each) async for each in box.commit(request)]
        finally:
            box.close(erase=True)
        reply = "".join(each.text for _, each in events if isinstance(each, Text | Reasoning))
        usage = next(each.usage for _, each in events if isinstance(each, Finish))
        return _Answer(reply, (events[0][0] - submitted) * 1000, usage)


def _is_ready(progress: Progress, typed: str, mode: Mode) -> bool:
    return progress.prefilled_chars == len(typed) and (
        mode != "draft" or progress.drafted_tokens > 0
    )


async def _check_warming(typist: _Typist, is_service: bool) -> list[Finding]:
    cold, warm = [], []
    for _ in range(_ROUNDS):
        cold.append(await typist.ask(typist.message()))
        text = typist.message()
        warm.append(await typist.ask(text, typed=text))
    before, after = (median(each.wait_ms for each in answers) for answers in (cold, warm))
    usage, advice = warm[-1].usage, typist.backend.info.cache_advice
    waits = f"first text after {before:.0f} ms cold and {after:.0f} ms warmed"
    if before < _WORTHWHILE * after:
        advice = (
            f"Typed text isn't warmed, since {typist.refusal}. {advice}"
            if typist.refusal
            else advice
        )
        problem = f"Warming doesn't shorten the wait: {waits}. {advice}"
        if is_service:  # it needs no cache for drafts
            return [Finding("note", problem), await _check_drafting(typist, before)]
        return [Finding("FAIL", problem)]
    reuse = (
        Finding("note", "The engine doesn't report its reuse, so reused_tokens will be null.")
        if usage.reused_tokens is None
        else Finding("ok", f"{usage.reused_tokens} of {usage.prompt_tokens} tokens were reused.")
    )
    return [Finding("ok", f"Warming shortens the wait {before / after:.1f} times: {waits}."), reuse]


async def _check_drafting(typist: _Typist, cold_ms: float) -> Finding:
    text = typist.message()
    answer = await typist.ask(text, typed=text, mode="draft")
    if answer.usage.adoption != "whole":
        return Finding("FAIL", "No draft was ready either. Check that --draft-budget isn't 0.")
    waits = f"from {cold_ms:.0f} ms to {answer.wait_ms:.1f} ms"
    return Finding("ok", f"A draft shortens the wait {waits}. Use --mode draft.")


async def _check_rollback(typist: _Typist, is_service: bool) -> Finding:
    """A wrong rollback spoils every reply, where rounding changes only the odd one."""
    typist.sampling, same = Sampling(_TOKENS, temperature=0), 0
    try:
        await typist.ask("Hello")
    except EarlyfillError as error:
        return Finding("note", f"Replies can't be compared at temperature 0. {error.message}")
    for _ in range(_ROUNDS):
        text = typist.message()
        mistyped = text.replace("What is the capital of France?", "Write a poem about the sea.")
        same += (await typist.ask(text)).text == (await typist.ask(text, typed=mistyped)).text
    count = f"After an edit, {same} of {_ROUNDS} replies were the same as without typing."
    if same == _ROUNDS:
        return Finding("ok", count)
    return Finding("note" if same or is_service else "FAIL", count)  # a service may just vary
