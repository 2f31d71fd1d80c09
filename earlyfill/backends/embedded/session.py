"""A session is a text box's side of the embedded engine, on the event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import partial

from cachetools import LRUCache

from ...core import Finish, Progress, Request
from ...engine.jobs import Generation, Prefill
from ...engine.requests import EngineRequest, Kind, Result, SpeculativeRequest, Submission
from ...engine.runners.interface import Logits
from ...engine.sequence import Meter, Snapshot
from ...errors import EarlyfillError
from ...predictors.features import Context
from ...predictors.fitted import default_predictor
from ...predictors.interface import Ending, Typing
from ...text import shared_length
from ..interface import Control, Owner, PrefillUntil, Prefix, Report, Session, SessionState
from .model import Model

_PROMPTS_KEPT, _GUESS_SOURCES = 8, 4
_PROBES_KEPT, _PROBE_SECONDS = 6, 10  # each is a row of logits, which --kv-memory doesn't count


class EmbeddedSession(Session):
    def __init__(
        self, model: Model, owner: Owner, report: Report, tenant: Meter, user: Meter
    ) -> None:
        self.predictor = self._predict
        self._model, self._engine = model, model.engine
        self._conversation, self._report = owner.conversation, report
        self._disk_cache = model.disk_cache if owner.is_stored else None
        self._loop = asyncio.get_running_loop()
        self._sequence = self._engine.open(self._on_loop(self._report_progress), tenant, user)
        self._restoring: asyncio.Task[Snapshot | None] | None = None
        self._forgetting: asyncio.TimerHandle | None = None
        self._drafting: list[asyncio.Future[Result]] = []  # the drafts being worked on
        self._jobs: dict[Control, asyncio.Future[tuple[Request, Generation]]] = {}
        # These come from unsent text, and `_drop_speculation` clears them.
        self._prompts: LRUCache[object, list[int]] = LRUCache(_PROMPTS_KEPT)
        self._probed: LRUCache[tuple[int, ...], Logits] = LRUCache(_PROBES_KEPT)
        self._guess_sources: list[Generation] = []  # recent drafts, the newest first
        self._typed: tuple[int, list[int]] = 0, []  # the text's length, and the prompt to its end

    @property
    def state(self) -> SessionState:
        now, sequence = self._engine.clock(), self._sequence
        load = self._engine.busy.read(now) - sequence.user.read(now)
        is_overloaded = self._engine.is_overloaded(now)
        costs = sequence.drafting_passes, sequence.speculated, self._engine.pass_seconds
        state = SessionState(load, is_overloaded, *costs, self._model.parallel_drafts)
        return state._replace(delays_replies=self._engine.is_replying_beside(sequence))

    async def tokenize(self, request: Request, *, urgent: bool) -> list[int]:
        key = request.messages, request.tools, request.reply_prefix, date.today()  # for templates
        prompt = self._prompts.get(key) or await self._model.encode(request, urgent)
        self._prompts[key] = prompt
        return prompt

    async def prefill(self, request: Request, until: PrefillUntil, pay: object = None) -> None:
        await self._restore("typing")
        prompt = await self._prompt(replace(request, reply_prefix=""), urgent=False)
        typed = len(self._follow_typing(request, prompt))
        # The prompt's last token is left to the submit, which needs its logits.
        length = {"words": typed - 1, "text": typed, "turn": len(prompt) - 1}[until]
        self._begin(SpeculativeRequest(Prefill(prompt[:length])))

    async def warm(self, prefix: Prefix, pay: object = None) -> None:
        await self.prefill(prefix.request.with_last_text(""), "text")

    async def generate(self, request: Request, control: Control) -> Finish:
        prompt = await self._prompt(request, urgent=control.submitted.done())
        emit = self._on_loop(control.emit)
        control.begin()
        job = await self._model.generation(request, prompt, emit, urgent=control.submitted.done())
        self._job_of(control).set_result((request, job))
        await asyncio.wait([control.submitted])
        return await self._reply(job, control)

    async def advance(self, control: Control, chars: int, passes: int) -> None:
        await control.wait_for(made := self._job_of(control))
        await self._restore("typing")
        if control.is_held:
            (request, job), done = made.result(), self._loop.create_future()
            others = (each for each in self._guess_sources if each is not job)
            self._guess_sources = [job, *others][:_GUESS_SOURCES]
            self._follow_typing(request, job.tokens[: job.prompt_length])
            self._speculate(job, done, chars, passes)
            try:
                await control.wait_for(done)
            finally:
                done.cancel()

    def forget_unsent(self) -> None:
        self._drop_speculation()
        self._engine.call(self._engine.forget_unsent, self._sequence)

    def close(self, erase: bool) -> None:
        self._engine.call(self._engine.close, self._sequence)
        if erase and self._disk_cache:  # on the engine's thread, so after any last save
            self._engine.call(self._disk_cache.erase, self._conversation)

    def _job_of(self, control: Control) -> asyncio.Future[tuple[Request, Generation]]:
        if control not in self._jobs:
            self._jobs[control] = self._loop.create_future()
            control.cancelled.add_done_callback(lambda _: self._jobs.pop(control))
        return self._jobs[control]

    async def _reply(self, job: Generation, control: Control) -> Finish:
        await asyncio.sleep(0)  # let a draft's text go out before the engine takes every core
        await self._restore("reply")
        done: asyncio.Future[Result] = self._loop.create_future()
        submission = Submission(job, self._resolving(done), control.submitted.result())
        self._begin(submission)
        self._engine.preempt(self._sequence)
        self._drop_speculation()
        control.cancelled.add_done_callback(lambda _: self._stop(submission))
        if isinstance(result := await done, EarlyfillError):
            raise result
        assert result
        if disk_cache := self._disk_cache:
            save = partial(disk_cache.save, self._conversation)
            self._engine.call(self._engine.snapshot, self._sequence, save)
        return result

    async def _predict(self, request: Request, typing: Typing) -> list[Ending]:
        await self._restore("typing")
        prompt = await self._prompt(replace(request, reply_prefix=""), urgent=False)
        typed = self._follow_typing(request, prompt)
        fitted, model, context = default_predictor(), self._model, Context.of(request.messages[:-1])
        after = partial(fitted.after_word, typing.text, context)
        endings = await model.predictor.endings(typed, self._probe, after, model.guess_endings)
        if endings is None:
            await self.prefill(request, "words")
        return fitted.endings(context, typing) if endings is None else endings

    async def _probe(self, tokens: list[int]) -> Logits:
        logits = self._probed.get(tuple(tokens))
        if logits is None:
            probe, done = Prefill(tokens, needs_logits=True), self._loop.create_future()
            self._speculate(probe, done)
            if error := await done:
                raise error
            logits = probe.logits
            assert logits is not None
            self._probed[tuple(tokens)] = logits
        if self._forgetting:
            self._forgetting.cancel()
        self._forgetting = self._loop.call_later(_PROBE_SECONDS, self._probed.clear)
        return logits

    async def _prompt(self, request: Request, urgent: bool) -> list[int]:
        prompt, limit = await self.tokenize(request, urgent=urgent), self._model.context_tokens
        if len(prompt) >= limit:
            problem = f"This message's prompt takes {len(prompt)} tokens, and the context holds"
            raise EarlyfillError("too_long", f"{problem} {limit}. Shorten it.")
        return prompt

    async def _restore(self, kind: Kind) -> None:
        """Bring an evicted cache back from its file. The reading outlasts a newer key."""
        if (disk_cache := self._disk_cache) and self._sequence.cache is None:
            reading = self._restoring or asyncio.create_task(disk_cache.load(self._conversation))
            self._restoring = reading
            await asyncio.shield(reading)
            self._restoring = None
            if snapshot := reading.result():
                self._engine.call(self._engine.restore, self._sequence, snapshot, kind)

    def _drop_speculation(self) -> None:
        self._guess_sources, self._typed = [], (0, [])
        self._prompts.clear()
        self._probed.clear()

    def _follow_typing(self, request: Request, prompt: list[int]) -> list[int]:
        typed = prompt[: self._model.template.open_length(prompt)]
        self._typed = len(request.messages[-1].text), typed
        return typed

    def _report_progress(self, progress: Progress, cached: list[int]) -> None:
        chars, typed = self._typed
        uncached = self._model.template.decode(typed[shared_length(typed, cached) :])
        self._report(replace(progress, prefilled_chars=max(0, chars - len(uncached))))

    def _speculate(
        self,
        job: Generation | Prefill,
        done: asyncio.Future[Result],
        chars: int = 0,
        passes: int = 0,
    ) -> None:
        """Cancelling `done` pauses the job."""
        request = SpeculativeRequest(job, self._resolving(done), chars, passes)
        is_draft = isinstance(job, Generation)
        others = [each for each in self._drafting if not each.done()]
        if is_draft and others:
            self._engine.call(self._engine.begin_beside, self._sequence, request)
        else:
            self._begin(request)
        self._drafting = [*others, done] * is_draft
        done.add_done_callback(lambda _: self._stop(request) if done.cancelled() else None)

    def _begin(self, request: EngineRequest) -> None:
        self._drafting = []
        self._engine.call(self._engine.begin, self._sequence, request, tuple(self._guess_sources))

    def _stop(self, request: EngineRequest) -> None:
        self._engine.call(self._engine.stop, self._sequence, request)

    def _resolving(self, done: asyncio.Future[Result]) -> Callable[[Result], None]:
        return self._on_loop(lambda result: None if done.done() else done.set_result(result))

    def _on_loop(self, callback: Callable[..., None]) -> Callable[..., None]:
        def relay(*values: object) -> None:
            with suppress(RuntimeError):  # the loop has closed, and nobody is listening
                self._loop.call_soon_threadsafe(callback, *values)

        return relay
