"""Counts what one conversation's speculation has cost, in the same way on every backend."""

from dataclasses import replace

from ..backends.interface import Session
from ..core import Progress, Usage
from ..metrics import Metrics
from .draft import Draft


class Cost:
    """A backend counts the tokens that it prefills, and those of drafts that it can pause.

    Other drafts are counted here, with each streamed piece as one token.
    """

    def __init__(self, session: Session, can_pause: bool, metrics: Metrics) -> None:
        self._session, self._counts_pieces, self._metrics = session, not can_pause, metrics
        self._discarded_pieces = 0  # since the last reply

    def count(self, outcome: str) -> None:
        self._metrics.drafts.labels(outcome).inc()

    def add_discarded(self, draft: Draft) -> None:
        self.count("discarded" if draft.control.is_held else "failed")
        if self._counts_pieces:
            self._discarded_pieces += draft.control.pieces
            if draft.control.began_early:
                self._metrics.extra_requests.labels("draft").inc()

    def with_drafts(self, progress: Progress, draft: Draft | None) -> Progress:
        """The backend's progress, with the drafts that it doesn't count."""
        if not self._counts_pieces:
            return progress
        progress = replace(progress, rolled_back_tokens=self._discarded_pieces)
        if draft and draft.control.pieces and draft.control.is_held:
            chars = len(draft.request.messages[-1].text)
            return replace(progress, drafted_tokens=draft.control.pieces, prefilled_chars=chars)
        return progress

    def add_reply(self, usage: Usage, reply: Draft) -> Usage:
        """Completes the backend's figures for a reply, and adds them to the metrics."""
        self._metrics.saved_seconds.inc(reply.control.head_start)
        drafted = discarded = 0
        if self._counts_pieces:
            drafted = reply.control.early_pieces
            discarded, self._discarded_pieces = self._discarded_pieces, 0
            usage = replace(
                usage,
                drafted_tokens=drafted,
                speculative_tokens=_plus(usage.speculative_tokens, drafted + discarded),
                wasted_tokens=_plus(usage.wasted_tokens, discarded),
            )
        if usage.speculative_tokens is not None and usage.wasted_tokens is not None:
            self._metrics.count_speculation(usage.speculative_tokens, usage.wasted_tokens)
        else:  # the engine hasn't told what it prefilled, but the drafts are known
            self._metrics.count_speculation(drafted + discarded, discarded)
        return usage

    def close(self) -> None:
        """Whatever no reply has accounted for was wasted."""
        unused = self._session.state.speculative_tokens + self._discarded_pieces
        self._metrics.count_speculation(unused, wasted=unused)


def _plus(count: int | None, more: int) -> int | None:
    return None if count is None else count + more
