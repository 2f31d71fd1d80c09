"""This module follows the drafts that a client holds, and what became of those that it showed."""

from collections.abc import Callable, Sequence

from ... import protocol as wire
from ...metrics import Metrics
from ...text import shared_length
from ..client_state import DraftStart


class SentDrafts:
    """This mirrors the client's slots, and sends only those that change."""

    def __init__(self, send: Callable[[wire.Draft], None], metrics: Metrics) -> None:
        self._send, self._metrics = send, metrics
        self._slots: list[DraftStart | None] = [None] * wire.DRAFT_SLOTS
        self._text = ""  # of the last frame. The next is given as a change to it.
        self._shown: dict[str, str] = {}  # by turn, until that ends

    def update(self, drafts: Sequence[DraftStart]) -> None:
        """These are the drafts that a submit could adopt now, the likeliest first."""
        wanted = {each.question: each for each in drafts[: wire.DRAFT_SLOTS]}
        kept = [old and wanted.pop(old.question, None) for old in self._slots]
        new = iter(wanted.values())
        for slot, draft in enumerate([each or next(new, None) for each in kept]):
            if draft != self._slots[slot]:
                self._slots[slot] = draft
                self._send(self._frame(slot, draft))

    def note_submit(self, message: wire.Submit) -> None:
        """A draft that was on its way is shown when it arrives, so the client can't name it."""
        asked = message.text, message.replaces, message.reply_prefix or ""
        on_its_way = (each.reply for each in self._slots if each and each.question == asked)
        if shown := message.shown or next(on_its_way, None):
            self._shown.setdefault(message.id, shown)
        self.update([])

    def note_end(self, end: wire.Done | wire.Error) -> None:
        shown = self._shown.pop(end.id or "", None)
        if shown and isinstance(end, wire.Done):
            outcome = "kept" if end.text.startswith(shown) else "replaced"
            self._metrics.shown_drafts.labels(outcome).inc()
        elif shown:
            self._metrics.shown_drafts.labels("failed").inc()

    def _frame(self, slot: int, draft: DraftStart | None) -> wire.Draft:
        if not draft:
            self._text = self._text if any(self._slots) else ""
            return wire.Draft(slot=slot, keep=len(self._text))
        keep, self._text = shared_length(self._text, draft.text), draft.text
        return wire.Draft(slot=slot, keep=keep, **draft._replace(text=draft.text[keep:])._asdict())
