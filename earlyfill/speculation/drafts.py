"""A draft is an ordinary reply that is held back. It is used only for the request it answers."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ..backends.interface import Backend, Control, DraftState, Session
from ..backends.parser import ReplyParser
from ..core import (
    DRAFT_START_CHARS,
    STALE_SECONDS,
    Event,
    Progress,
    Reasoning,
    Request,
    Text,
    Usage,
)
from ..text import shared_length
from .budget import Account

_DRAFTS_KEPT = 6
_UNDO_CHARS = 8  # a larger edit is seldom undone


class Draft:
    """A draft holds a reply's events until somebody reads them. Any other reply is one too."""

    def __init__(self, drafts: "Drafts", request: Request, key: object, guessed_chars: int) -> None:
        self.request, self.key = request, key
        self.control = Control(
            lambda piece: self._hold(self._parser.push(piece)), drafts.account.pay
        )
        self.guessed_chars = guessed_chars  # at the end of its text, and not yet typed
        self.start = {Reasoning: "", Text: ""}
        self.undo_timer: asyncio.TimerHandle | None = None  # runs while the box has other text
        self._drafts, self._parser = drafts, ReplyParser(request.reply_prefix)
        self._held: list[Event] = []
        self._news = asyncio.Event()
        self._error: Exception | None = None
        self._generating = asyncio.create_task(self._generate())
        self._generating.add_done_callback(lambda _: self._news.set())

    @property
    def is_running(self) -> bool:
        return not (self._generating.done() or self.control.cancelled.done())

    async def events(self) -> AsyncIterator[Event]:
        """Yield what is held, and then the rest as it comes. Raise the backend's error, if any."""
        while self._held or not self._generating.done():
            if not self._held:
                self._news.clear()
                await self._news.wait()
            held, self._held = self._held, []
            self.control.mark_read()
            for event in _joined(held):
                yield event
        if self._error:
            raise self._error

    def keep(self) -> None:
        if self.undo_timer:
            self.undo_timer.cancel()
            self.undo_timer = None

    def abort(self) -> None:
        self.keep()
        self.control.cancel()
        self._generating.cancel()
        self._held.clear()
        self._error = None  # its traceback leads back here, and would keep the request in memory

    async def _generate(self) -> None:
        try:
            if finish := await self._drafts.session.generate(self.request, self.control):
                self._hold([*self._parser.flush(), finish])
        except Exception as error:  # it may quote unsent text, so only a submit hears of it
            self._error = error if self.control.submitted.done() else None
            self.control.cancel()
        if self.control.state is DraftState.DISCARDED:  # it has failed, or been given up
            self._drafts.notify(has_changed=True)

    def _hold(self, events: Sequence[Event]) -> None:
        self._held += events
        self._news.set()
        if self.control.is_held:
            before = dict(self.start)
            for each in events:
                if isinstance(each, Text | Reasoning):
                    start = self.start[type(each)] + each.text
                    self.start[type(each)] = start[:DRAFT_START_CHARS]
            self._drafts.notify(has_changed=self.start != before)


class Drafts:
    """This holds one box's drafts, finds the one for a request, and counts what the rest cost."""

    def __init__(
        self,
        backend: Backend,
        session: Session,
        account: Account,
        show: Callable[[], None],
        changed: Callable[[], None],
    ) -> None:
        self.session, self.account, self.metrics = session, account, backend.metrics
        self._undo_seconds, self._show, self._changed = backend.info.undo_seconds, show, changed
        self._drafts: list[Draft] = []  # the newest first
        self._expiries: dict[Draft, asyncio.TimerHandle] = {}
        self._discarded_tokens = 0  # since the last reply, and uncounted by the backend
        self._cleared_tokens = 0  # those of them that were for a text that has been cleared

    def held(self) -> list[Draft]:
        return [each for each in self._drafts if each.control.is_held]

    async def extend(self, typed: Request, rest: str, chars: int, passes: int) -> None:
        """Start or continue the draft for a request and an ending. Cancelling this may pause it."""
        request = typed.with_last_text(typed.last_text + rest) if rest else typed
        key = await self._key(request, urgent=False)
        self._discard([each for each in self._drafts if not each.control.is_held])  # to try again
        if draft := next((each for each in self._drafts if each.key == key), None):
            self._drafts.remove(draft)
            draft.keep()
            draft.request = request  # the same tokens may now be spelt differently
        else:
            draft, loop = Draft(self, request, key, len(rest)), asyncio.get_running_loop()
            self._expiries[draft] = loop.call_later(STALE_SECONDS, self._discard, [draft])
        self._drafts.insert(0, draft)
        self._discard(self._drafts[_DRAFTS_KEPT:])
        self._changed()
        await self.session.advance(draft.control, chars, passes)

    def follow(self, wanted: Request) -> None:
        """End the drafts that would run on for other text, unless the edit may yet be undone."""
        for draft in self._running_on():
            text, drafted = wanted.last_text, draft.request.last_text
            shared = shared_length(text, drafted)
            missing, excess = len(drafted) - shared, len(text) - shared
            if draft.request.with_last_text(text) != wanted:
                self._discard([draft])
            elif not excess and missing <= draft.guessed_chars:
                draft.guessed_chars = missing
                draft.keep()
            elif draft.guessed_chars or missing + excess > _UNDO_CHARS or not self._undo_seconds:
                self._discard([draft])
            elif not draft.undo_timer:
                loop = asyncio.get_running_loop()
                draft.undo_timer = loop.call_later(self._undo_seconds, self._discard, [draft])

    def keep_only(self, sent: str) -> None:
        """The message has ended, so no edit will be undone."""
        for draft in self._running_on():
            draft.keep()
            if not draft.request.last_text.endswith(sent):
                self._discard([draft])

    async def adopt(self, request: Request, submitted_at: float) -> Draft:
        """Make the draft for a submitted request its reply, or start one. The others end."""
        key = await self._key(request, urgent=True) if self._drafts else None
        reply = next((each for each in self.held() if each.key == key), None)
        self._discard([each for each in self._drafts if each is not reply])
        if reply:
            self._remove(reply, "adopted", used_requests=1)
        self.account.settle(was_drafted=bool(reply and reply.control.paid_requests))
        reply = reply or Draft(self, request, key, 0)
        reply.control.adopt(request, submitted_at)
        return reply

    def clear(self) -> None:
        self._discard(self._drafts[:])
        self._cleared_tokens = self._discarded_tokens

    @property
    def open_cost(self) -> tuple[int, int]:
        """Return the requests and the tokens that no reply has accounted for yet."""
        requests = sum(each.control.paid_requests for each in self._drafts)
        written = sum(each.control.tokens for each in self._drafts) + self._discarded_tokens
        return requests, self.session.state.speculative_tokens + written

    def close(self) -> None:
        """Count whatever no reply has accounted for as wasted."""
        unused = self.session.state.speculative_tokens + self._discarded_tokens
        self.metrics.count_speculation(unused, wasted=unused)

    def notify(self, has_changed: bool) -> None:
        """A draft has got further. If it `has_changed`, so may what is sent ahead."""
        if self._discarded_tokens or any(each.control.tokens for each in self._drafts):
            self._show()
        if has_changed:
            self._changed()

    def add_to(self, progress: Progress) -> Progress:
        """Complete the backend's progress with the tokens that it doesn't count itself."""
        rolled_back = progress.rolled_back_tokens + self._discarded_tokens - self._cleared_tokens
        progress = replace(progress, rolled_back_tokens=rolled_back)
        current = (each for each in self._drafts if not each.undo_timer)
        draft = min(current, key=lambda each: each.guessed_chars, default=None)
        if not (draft and draft.control.tokens and draft.control.is_held):
            return progress
        chars = len(draft.request.last_text)
        return replace(progress, drafted_tokens=draft.control.tokens, prefilled_chars=chars)

    def account_for(self, reply: Draft, usage: Usage) -> Usage:
        """Complete the backend's figures for a reply likewise, and add them to the metrics."""
        drafted, discarded = reply.control.early_tokens, self._discarded_tokens
        self._discarded_tokens, early, wasted = 0, usage.speculative_tokens, usage.wasted_tokens
        self._cleared_tokens = 0
        is_told = early is not None and wasted is not None
        self.metrics.saved_seconds.inc(reply.control.head_start)
        self.metrics.count_speculation(
            is_told * (early or 0) + drafted + discarded, is_told * (wasted or 0) + discarded
        )
        return replace(
            usage,
            drafted_tokens=(usage.drafted_tokens or 0) + drafted,
            speculative_tokens=None if early is None else early + drafted + discarded,
            wasted_tokens=None if wasted is None else wasted + discarded,
        )

    def _running_on(self) -> list[Draft]:
        """Return the drafts that an edit must end. Those that may outlast any edit are free."""
        return self._drafts[:] if self._undo_seconds < STALE_SECONDS else []

    async def _key(self, request: Request, *, urgent: bool) -> object:
        """A draft is adopted if its key is equal. Tokens are the better key, as templates trim."""
        prompt = await self.session.tokenize(request, urgent=urgent)
        return request if prompt is None else (prompt, replace(request, messages=()))

    def _remove(self, draft: Draft, outcome: str, used_requests: int = 0) -> None:
        draft.keep()
        self._drafts.remove(draft)
        self._expiries.pop(draft).cancel()
        self.metrics.drafts.labels(outcome).inc()
        if (extra := draft.control.paid_requests - used_requests) > 0:
            self.metrics.extra_requests.labels("draft").inc(extra)

    def _discard(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            self._remove(draft, "discarded" if draft.control.is_held else "failed")
            self._discarded_tokens += draft.control.tokens
            draft.abort()
            self.notify(has_changed=True)


def _joined(events: list[Any]) -> Iterator[Event]:
    """A held paragraph goes out as one event, and not as fifty."""
    for kind, run in groupby(events, type):
        if kind is Text or kind is Reasoning:
            yield kind("".join(each.text for each in run))
        else:
            yield from run
