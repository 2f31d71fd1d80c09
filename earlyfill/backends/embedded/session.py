"""One conversation's side of the embedded engine, on the event loop: chats in, text out."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ...core.request import Chat
from ...engine.jobs import Job, Prefill, Probe
from ...engine.meter import Meter
from ...engine.requests import EngineRequest, Kind, Result, SpeculativeRequest, Submission
from ...engine.runners.interface import Logits
from ...engine.sequence import Progress, Snapshot
from ...errors import EarlyfillError
from ...protocol import Status
from ...text import shared_length
from ..interface import Ending, Extent, Outcome, Sampling
from .drafts import Draft, prompt_key

if TYPE_CHECKING:
    from .backend import EmbeddedBackend

_Value = TypeVar("_Value")

# With more at once on average, the engine is free of replies for under 2% of the time.
_OVERLOAD_REPLIES = 4
_DRAFTS_KEPT = 4
_PROBES_KEPT, _PROBE_SECONDS = 6, 10  # each is a row of logits, which --kv-memory doesn't count


class EmbeddedSession:
    def __init__(
        self,
        backend: "EmbeddedBackend",
        conversation: str,
        report: Callable[[Status], None],
        tenant: Meter,
        user: Meter,
    ) -> None:
        self._backend = backend
        self._engine = backend.engine
        self._loop = asyncio.get_running_loop()
        self._sequence = self._engine.open(self._on_loop(self._report_progress), tenant, user)
        self._conversation = conversation
        self._encoded: tuple[object, list[int]] = None, []  # the last chat, and its prompt
        self._restoring: asyncio.Task[Snapshot | None] | None = None
        self._forgetting: asyncio.TimerHandle | None = None
        self._report = report
        self._box: tuple[str, list[int]] = "", []  # the unsent text, and the prompt up to its end
        self._drafts: list[Draft] = []  # the newest first
        self._probed: dict[tuple[int, ...], Logits] = {}

    @property
    def drafting_passes(self) -> int:
        return self._sequence.drafting_passes

    @property
    def load(self) -> float:
        now = self._engine.clock()
        return self._engine.busy.read(now) - self._sequence.user.read(now)

    @property
    def overloaded(self) -> bool:
        return self._engine.replies.read(self._engine.clock()) > _OVERLOAD_REPLIES

    async def fits(self, chat: Chat, sampling: Sampling, *, submitted: bool) -> bool:
        room = sampling.room_for_prompt(self._backend.context_tokens)
        template = self._backend.template
        # No token is shorter than a byte, so most chats fit without being tokenised.
        text = sum(len(each.content.encode()) for each in chat) + len(sampling.prefix.encode())
        if (
            text + len(template.system_prefix) + 2 * len(chat) * (len(template.turn_suffix) + 1)
            <= room
        ):
            return True
        try:
            return len(await self._encode(chat, sampling.prefix, submitted)) <= room
        except EarlyfillError:
            return False

    async def prefill(self, chat: Chat, extent: Extent) -> None:
        await self._restore("typing")
        prompt = await self._encode(chat, "", submitted=False)
        typed = len(self._follow_box(chat, prompt))
        # The prompt's last token is left to the submit, which needs its logits.
        length = {"words": typed - 1, "text": typed, "turn": len(prompt) - 1}[extent]
        self._begin(SpeculativeRequest(Prefill(prompt[:length])))

    async def forecast(self, chat: Chat, *, guess: bool) -> list[Ending]:
        await self._restore("typing")
        prompt = await self._encode(chat, "", submitted=False)
        typed = self._follow_box(chat, prompt)
        return await self._backend.forecaster.endings(typed, self._probe, guess)

    async def draft(self, chat: Chat, sampling: Sampling, *, chars: int, passes: int) -> None:
        await self._restore("typing")
        draft = await self._draft_for(chat, sampling, submitted=False)
        self._drafts = [draft, *(each for each in self._drafts if each is not draft)][:_DRAFTS_KEPT]
        self._follow_box(chat, draft.prompt)
        await self._run_errand(draft.generation, chars, passes)

    async def reply(
        self, chat: Chat, sampling: Sampling, write: Callable[[str], None], cancel: asyncio.Event
    ) -> Outcome:
        submitted = self._engine.clock()
        draft = await self._draft_for(chat, sampling, submitted=True)
        draft.adopt(write)
        await asyncio.sleep(0)  # let that text go out before the engine takes every core
        await self._restore("reply")
        results: asyncio.Queue[Result] = asyncio.Queue()
        submission = Submission(draft.generation, self._on_loop(results.put_nowait), submitted)
        self._begin(submission)
        self._engine.preempt(self._sequence)
        self._drop_speculation()

        cancelled = asyncio.ensure_future(cancel.wait())
        cancelled.add_done_callback(lambda _: self._stop(submission))
        try:
            result = await results.get()
        finally:
            cancelled.cancel()  # which also stops a reply that nobody awaits any more
        if isinstance(result, EarlyfillError):
            raise result
        assert result
        if archive := self._backend.archive:
            save = partial(archive.save, self._conversation)
            self._engine.call(self._engine.snapshot, self._sequence, save)
        return result

    def forget_unsent(self) -> None:
        self._drop_speculation()
        self._engine.call(self._engine.forget_unsent, self._sequence)

    def close(self, erase: bool) -> None:
        self._drop_speculation()
        self._engine.call(self._engine.close, self._sequence)
        if erase and self._backend.archive:  # on the engine's thread, so after any last save
            self._engine.call(self._backend.archive.erase, self._conversation)

    async def _restore(self, kind: Kind) -> None:
        """Bring an evicted cache back from its file. The reading outlasts a newer key."""
        if self._backend.archive and self._sequence.cache is None:
            if not self._restoring:
                self._restoring = asyncio.create_task(
                    self._backend.archive.load(self._conversation)
                )
            reading = self._restoring
            await asyncio.shield(reading)
            self._restoring = None
            if snapshot := reading.result():
                self._engine.call(self._engine.restore, self._sequence, snapshot, kind)

    def _drop_speculation(self) -> None:
        self._drafts, self._box, self._encoded = [], ("", []), (None, [])
        self._probed.clear()

    async def _encode(self, chat: Chat, prefix: str, submitted: bool) -> list[int]:
        key = prompt_key(chat, prefix)
        if key != self._encoded[0]:
            self._encoded = key, await self._backend.encode(chat, prefix, submitted)
        return self._encoded[1]

    def _follow_box(self, chat: Chat, prompt: list[int]) -> list[int]:
        typed = prompt[: self._backend.template.open_length(prompt)]
        self._box = chat[-1].content, typed
        return typed

    def _report_progress(self, progress: Progress) -> None:
        text, typed = self._box
        uncached = self._backend.template.decode(typed[shared_length(typed, progress.cached) :])
        chars = max(0, len(text) - len(uncached))
        self._report(progress.status.model_copy(update={"prefilled_chars": chars}))

    async def _draft_for(self, chat: Chat, sampling: Sampling, submitted: bool) -> Draft:
        """The one place where a draft is matched, and only on its whole prompt and sampling."""
        key = prompt_key(chat, sampling.prefix)
        for each in self._drafts:
            if (each.key, each.sampling) == (key, sampling):
                return each
        prompt = await self._encode(chat, sampling.prefix, submitted)
        for each in self._drafts:
            if (each.prompt, each.sampling) == (prompt, sampling):  # the template trims, say
                return each
        draft = Draft(key, prompt, sampling)
        draft.generation = self._backend.generation(prompt, sampling, self._on_loop(draft.receive))
        return draft

    async def _probe(self, tokens: list[int]) -> Logits:
        logits = self._probed.pop(tuple(tokens), None)
        if logits is None:
            probe = Probe(tokens)
            await self._run_errand(probe)
            logits = probe.logits
            assert logits is not None
        self._probed[tuple(tokens)] = logits
        if len(self._probed) > _PROBES_KEPT:
            del self._probed[next(iter(self._probed))]
        if self._forgetting:
            self._forgetting.cancel()
        self._forgetting = self._loop.call_later(_PROBE_SECONDS, self._probed.clear)
        return logits

    async def _run_errand(self, job: Job, chars: int = 0, passes: int = 0) -> None:
        results: asyncio.Queue[Result] = asyncio.Queue()
        errand = SpeculativeRequest(job, self._on_loop(results.put_nowait), chars, passes)
        self._begin(errand)
        try:
            result = await results.get()
        except asyncio.CancelledError:
            self._stop(errand)
            raise
        if isinstance(result, EarlyfillError):
            raise result

    def _begin(self, request: EngineRequest) -> None:
        drafts = tuple(draft.generation for draft in self._drafts)
        self._engine.call(self._engine.begin, self._sequence, request, drafts)

    def _stop(self, request: EngineRequest) -> None:
        self._engine.call(self._engine.stop, self._sequence, request)

    def _on_loop(self, callback: Callable[[_Value], None]) -> Callable[[_Value], None]:
        def relay(value: _Value) -> None:
            with suppress(RuntimeError):  # the loop has closed, and nobody is listening
                self._loop.call_soon_threadsafe(callback, value)

        return relay
