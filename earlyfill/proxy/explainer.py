"""The explainer keeps the outlines of recent requests, and gives each slow completion its cause."""

import math
from collections import deque
from dataclasses import dataclass

from ..backends.interface import Backend, EngineWork
from ..core import Usage
from ..slow_turns import SLOW_SECONDS, SlowTurn, cure_for
from ..wire.interface import WireRequest
from .causes import Earlier, Evidence, cause_of
from .outline import Outline
from .shapes import kept_history

_KEPT_REQUESTS, _KEPT_HASHES = 64, 200_000
_COMPARED = 8  # of the latest that could be the same chat's
_SAME_MOMENT = 0.1  # seconds; an engine starts the next request before the last has reached us


@dataclass(eq=False)
class Span:
    """These are one completion's times, by the loop's clock."""

    arrived_at: float
    first_text_at: float = math.inf
    ended_at: float = math.inf
    outline: Outline | None = None  # once it has had a reply


class Explainer:
    def __init__(self, backend: Backend, kind: str) -> None:
        self._backend, self._kind = backend, kind
        self._spans: deque[Span] = deque(maxlen=_KEPT_REQUESTS)

    def begin(self, now: float) -> Span:
        self._spans.append(span := Span(now))
        return span

    def end(
        self, span: Span, request: WireRequest, usage: Usage, work: EngineWork, calls_tool: bool
    ) -> SlowTurn | None:
        """Call this once its times are known, and only if it has had text."""
        outline, wait, turn = Outline.of(request), span.first_text_at - span.arrived_at, None
        if wait > SLOW_SECONDS:
            computed, info = None, self._backend.info
            if usage.prompt_tokens and usage.reused_tokens is not None and is_counted(work):
                computed = usage.prompt_tokens - max(0, usage.reused_tokens - work.first_tokens)
            has_time = usage.prefill_ms is not None and not work.hiding_seconds
            evidence = Evidence(
                outline,
                self._earlier(span, outline),
                work,
                span.arrived_at,
                wait,
                self._behind(
                    span,
                    has_little_to_compute=computed is not None
                    and 10 * computed < (usage.prompt_tokens or 0),
                ),
                (usage.prefill_ms or 0) / 1000 + work.first_seconds if has_time else None,
                usage.prompt_tokens,
                computed,
                0 if request.is_streamed and not calls_tool else usage.output_tokens or 0,
                info.has_slots,
                not kept_history(request),
            )
            cause, where = cause_of(evidence)
            turn = SlowTurn(
                round(wait * 1000),
                usage.prompt_tokens,
                computed,
                cause,
                where,
                cure_for(cause, self._kind),
            )
        span.outline = outline
        while sum(_size(each.outline) for each in self._spans if each.outline) > _KEPT_HASHES:
            self._spans.popleft()
        return turn

    def _earlier(self, span: Span, outline: Outline) -> Earlier | None:
        others = [
            each
            for each in self._spans
            if each is not span and each.arrived_at < span.first_text_at
        ]
        found = [
            Earlier(theirs, each.ended_at, outline.goes_on_from(theirs), each is others[-1])
            for each in reversed(others)
            if (theirs := each.outline) and theirs.owner[0] == outline.owner[0]
        ]
        same = [each for each in found if each.is_same_chat]
        # Two chats may open alike, so the one that has most of these turns is this one.
        known = {*outline.turns}
        if same:
            return max(
                same[:_COMPARED], key=lambda each: len(known.intersection(each.outline.turns))
            )
        return max(
            found, key=lambda each: outline.parting_from(each.outline).shared_chars, default=None
        )

    def _behind(self, span: Span, has_little_to_compute: bool) -> float:
        """With one slot, a request waits for another's end, and with more, for its prompt."""
        info = self._backend.info
        if not (info.has_one_slot or (info.has_slots and has_little_to_compute)):
            return 0
        ahead = (each for each in self._spans if each.arrived_at < span.arrived_at)
        ends = (at for each in ahead for at in (each.first_text_at, each.ended_at))
        freed_at = max((at for at in ends if at <= span.first_text_at + _SAME_MOMENT), default=0)
        return freed_at - span.arrived_at


def is_counted(work: EngineWork) -> bool:
    """After a request that hides unsent text, the answer counts all of its prompt as cached."""
    return work.is_counted and not work.hiding_seconds


def _size(outline: Outline) -> int:
    return len(outline.lines) + len(outline.tools) + 4 * len(outline.turns)
