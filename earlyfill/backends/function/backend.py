"""This backend runs the host's function for drafts and replies, within the server's limits."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...core import Finish, Request, Usage
from ...errors import EarlyfillError, SetupError
from ...metrics import Metrics
from ...settings import Settings
from ..interface import (
    MOST_PARALLEL_DRAFTS,
    UNSTATED_CONTEXT,
    Backend,
    BackendInfo,
    Control,
    Function,
    Owner,
    Report,
    Session,
    SessionState,
)
from .call import Call


class FunctionBackend(Backend):
    """It has no cache, so it is never probed or warmed: each call is a draft or a reply."""

    def __init__(
        self, function: Function, settings: Settings, metrics: Metrics, is_verbatim: bool = False
    ) -> None:
        """With `is_verbatim`, whatever the function yields or raises passes untouched."""
        kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction)
        if not callable(function) or any(is_kind(function) for is_kind in kinds):
            raise SetupError("backend must be an async generator function: async def, with yield.")
        if settings.backend != "local":
            raise SetupError("Give the backend as a function or in the settings, not both.")
        self._function, self._settings, self.metrics = function, settings, metrics
        self._is_verbatim = is_verbatim
        self._running: set[Call] = set()
        self._stopped: dict[Call, str] = {}  # those running on to their next yield, with the user
        metrics.queue_depth.labels("reply").set_function(partial(self._depth, submitted=True))
        metrics.queue_depth.labels("draft").set_function(partial(self._depth, submitted=False))

    @property
    def info(self) -> BackendInfo:
        settings, name = self._settings, getattr(self._function, "__name__", "function")
        model = settings.model or name
        return BackendInfo(model, settings.context_tokens or UNSTATED_CONTEXT, has_cache=False)

    def open(self, owner: Owner, report: Report) -> Session:
        # Limited slots are better spent on other users' drafts than on more guesses.
        parallel_drafts = 1 if self._settings.backend_slots else MOST_PARALLEL_DRAFTS
        return _FunctionSession(partial(self._start, owner.user), parallel_drafts)

    async def close(self) -> None:
        if results := [call.result for call in self._running]:
            await asyncio.wait(results, timeout=self._settings.drain_seconds)
        for call in self._running:
            call.end(None)

    def _start(self, user: str, request: Request, control: Control) -> Call:
        if request.estimated_tokens > self.info.context_tokens:
            raise EarlyfillError("too_long", "This message is too long. Shorten it.")
        self._admit(user, is_draft=not control.submitted.done())
        if not control.pay():
            raise EarlyfillError("rate_limited", "The budget for drafts is spent.")
        control.begin()
        timeout = self._settings.reply_timeout
        call = Call(self._function, request, control, timeout, self._is_verbatim)

        def note_stop(_: object) -> None:
            if not call.result.done():
                self._stopped[call] = user

        def note_end(_: object) -> None:
            self._running.discard(call)
            self._stopped.pop(call, None)

        self._running.add(call)
        control.cancelled.add_done_callback(note_stop)
        call.result.add_done_callback(note_end)
        return call

    def _admit(self, user: str, *, is_draft: bool) -> None:
        """A stopped call has left the usual limits on replies, so they are applied to it here."""
        settings = self._settings
        if list(self._stopped.values()).count(user) >= settings.user_connections:
            raise EarlyfillError("rate_limited", "Wait for your stopped replies to end.")
        if len(self._stopped) >= settings.max_replies:
            raise EarlyfillError("overloaded", "Too many replies are ending. Try again soon.")
        if is_draft and (slots := settings.backend_slots):
            running = (each.control for each in self._running if not each.result.done())
            if sum(each.submitted.done() or not each.cancelled.done() for each in running) >= slots:
                self.metrics.dropped_speculation.labels("load").inc()
                raise EarlyfillError("overloaded", "No slot is free for a draft.")

    def _depth(self, *, submitted: bool) -> int:
        return sum(call.control.submitted.done() == submitted for call in self._running)


@dataclass
class _FunctionSession(Session):
    start: Callable[[Request, Control], Call]
    parallel_drafts: int

    @property
    def state(self) -> SessionState:
        return SessionState(parallel_drafts=self.parallel_drafts)

    async def generate(self, request: Request, control: Control) -> Finish | None:
        is_draft, call = control.is_held, self.start(request, control)
        await control.wait_for(call.result)
        finish = call.result.result() if call.result.done() else Finish("cancelled")
        if not finish:
            advice = "The assistant failed. Send the message again."
            raise call.error or EarlyfillError("backend_error", advice)
        if call.is_verbatim:
            return None
        theirs = finish.usage
        usage = Usage(
            prompt_tokens=theirs.prompt_tokens,
            reused_tokens=theirs.reused_tokens,
            output_tokens=theirs.output_tokens,
            adoption="whole" if is_draft else "none",
            speculative_tokens=0,
            wasted_tokens=0,
        )
        return Finish(finish.reason, usage)
