"""Holds a conversation's drafts, and matches requests against them."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from ..backends.interface import BackendInfo, Session
from ..core import Request
from ..metrics import Metrics
from ..text import shared_length
from .cost import Cost
from .draft import Draft
from .quota import Quota

_DRAFTS_KEPT = 6
_UNDO_CHARS = 8  # a larger edit is seldom undone


class DraftPool:
    """A paused draft costs nothing, so a few are kept. One that can't pause soon has to end."""

    def __init__(
        self,
        session: Session,
        info: BackendInfo,
        quota: Quota,
        metrics: Metrics,
        changed: Callable[[], None],
    ) -> None:
        self.session, self.cost = session, Cost(session, info.can_pause, metrics)
        self.can_pause, self.quota = info.can_pause, quota
        self.drafts: list[Draft] = []  # the newest first
        self._undo_seconds, self._changed = info.undo_seconds, changed
        self._rest_of_request = 0  # a hash, since a request may hold its unsent text twice

    async def extend(self, typed: Request, rest: str, chars: int, passes: int) -> None:
        """Start or continue the draft for a request and an ending. Cancelling this pauses it."""
        text = typed.messages[-1].text
        request = typed.with_last_text(text + rest) if rest else typed
        key = await self._key(request, urgent=False)
        self._discard([each for each in self.drafts if not each.control.is_held])  # to try again
        draft = self._take(key)
        if not draft:
            if not (self.can_pause or self.quota.take()):
                return
            draft = Draft(self.session, request, key, self._changed, guessed_chars=len(rest))
        elif self.can_pause:
            draft.request = request  # the same tokens may now be spelt differently
        self.drafts.insert(0, draft)
        self._discard(self.drafts[_DRAFTS_KEPT:])
        if self.can_pause:
            self._changed()
            await draft.control.allow(chars, passes)

    def follow(self, wanted: Request) -> None:
        """End the drafts that would run on for other text, unless the edit may yet be undone."""
        if self.can_pause:
            return
        text, before = wanted.messages[-1].text, self._rest_of_request
        self._rest_of_request = hash(wanted.with_last_text(""))
        for draft in self.drafts[:]:
            drafted = draft.request.messages[-1].text
            shared = shared_length(text, drafted)
            missing, excess = len(drafted) - shared, len(text) - shared
            if self._rest_of_request != before:
                self._discard([draft])
            elif not excess and missing <= draft.guessed_chars:
                draft.guessed_chars = missing
                draft.keep()
            elif draft.guessed_chars or missing + excess > _UNDO_CHARS or not self._undo_seconds:
                self._discard([draft])
            elif not draft.expiry:
                loop = asyncio.get_running_loop()
                draft.expiry = loop.call_later(self._undo_seconds, self._discard, [draft])

    def stop_unless_for(self, sent: str) -> None:
        """The message has ended, so no edit will be undone."""
        for draft in [] if self.can_pause else self.drafts[:]:
            draft.keep()
            if not draft.request.messages[-1].text.endswith(sent):
                self._discard([draft])

    async def adopt(self, request: Request) -> Draft | None:
        """Hand over the draft for a submitted request, if there is one, and discard the others."""
        key = await self._key(request, urgent=True) if self.drafts else None
        self._discard([each for each in self.drafts if each.key != key or not each.control.is_held])
        if draft := self._take(key):
            self.cost.count("adopted")
            self._refund()
        return draft

    def clear(self) -> None:
        self._discard(self.drafts[:])

    async def _key(self, request: Request, *, urgent: bool) -> object:
        """The one rule for a match. Tokens are the better key: templates trim, and add the date."""
        prompt = await self.session.tokenize(request, urgent=urgent)
        return request if prompt is None else (prompt, replace(request, messages=()))

    def _take(self, key: object) -> Draft | None:
        keys = [draft.key for draft in self.drafts]
        draft = self.drafts.pop(keys.index(key)) if key in keys else None
        if draft:
            draft.keep()
        return draft

    def _refund(self) -> None:
        if not self.can_pause:
            self.quota.refund()

    def _discard(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            self.drafts.remove(draft)
            self.cost.add_discarded(draft)
            if not draft.control.began_early:
                self._refund()
            draft.abort()
            self._changed()
