"""Holds a conversation's drafts, and matches requests against them."""

from collections.abc import Callable
from dataclasses import replace

from ..backends.interface import Session
from ..core import Request
from ..metrics import Metrics
from .cost import Cost
from .draft import Draft

_PAUSED_DRAFTS_KEPT = 4


class DraftPool:
    """A paused draft costs nothing, so a few are kept. One that can't pause ends at an edit."""

    def __init__(
        self, session: Session, can_pause: bool, metrics: Metrics, changed: Callable[[], None]
    ) -> None:
        self.session, self.cost = session, Cost(session, can_pause, metrics)
        self.drafts: list[Draft] = []  # the newest first
        self._can_pause, self._changed = can_pause, changed

    async def extend(self, request: Request, chars: int, passes: int) -> None:
        """Start or continue the draft for a request. Cancelling this pauses it, if it can."""
        key = await self._key(request, urgent=False)
        self._discard([each for each in self.drafts if not each.control.is_held])  # to try again
        draft = self._take(key) or Draft(self.session, request, key, self._show)
        self.drafts.insert(0, draft)
        self._discard(self.drafts[_PAUSED_DRAFTS_KEPT if self._can_pause else 1 :])
        draft.allowed_passes = passes
        if self._can_pause:
            await draft.control.allow(chars, passes)

    def stop_unless(self, is_wanted: Callable[[Request], bool]) -> None:
        """End the drafts that would run on for other text."""
        if not self._can_pause:
            self._discard([draft for draft in self.drafts if not is_wanted(draft.request)])

    async def adopt(self, request: Request) -> Draft | None:
        """Hand over the draft for a submitted request, if there is one, and discard the others."""
        key = await self._key(request, urgent=True) if self.drafts else None
        self._discard([each for each in self.drafts if each.key != key or not each.control.is_held])
        if draft := self._take(key):
            self.cost.count("adopted")
        return draft

    def clear(self) -> None:
        self._discard(self.drafts[:])

    async def _key(self, request: Request, *, urgent: bool) -> object:
        """The one rule for a match. Tokens are the better key: templates trim, and add the date."""
        prompt = await self.session.tokenize(request, urgent=urgent)
        return request if prompt is None else (prompt, replace(request, messages=()))

    def _take(self, key: object) -> Draft | None:
        keys = [draft.key for draft in self.drafts]
        return self.drafts.pop(keys.index(key)) if key in keys else None

    def _show(self) -> None:
        if not self._can_pause:  # a backend that can pause reports its drafts itself
            self._changed()

    def _discard(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            self.drafts.remove(draft)
            self.cost.add_discarded(draft)
            draft.abort()
            self._show()
