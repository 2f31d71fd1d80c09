"""A tally tells what was done early for one completion: in its header, the metrics and the log."""

import asyncio
import logging
import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ..backends.interface import BackendInfo, EngineWork
from ..core import Mode, Usage
from ..metrics import Metrics
from ..wire.interface import WireRequest
from .channels import NO_HINT, NOT_DRAFTED, Match
from .explainer import is_counted
from .tracker import Completion

log = logging.getLogger(__name__)

Kind: TypeAlias = Literal["message", "side", "tool"]  # only a message was typed by somebody


@dataclass
class Tally:
    request: WireRequest
    match: Match
    kind: Kind
    is_held_out: bool
    has_page: bool  # a page with the tag has just sent its text
    arrived_at: float
    backend: BackendInfo
    is_mixed: bool  # it was typed in one group and sent in the other, so it tells of neither
    outcome: str = ""  # as `X-Earlyfill` has it, once the answer has begun
    answered_at: float = math.inf
    has_failed: bool = False  # with an error of our own

    @property
    def first_text_at(self) -> float:
        """An engine may send its headers long before any text, and a draft's text comes early."""
        return max(self.answered_at, self.match.chat.box.first_token_at)

    def begin_answer(self) -> None:
        self.answered_at = asyncio.get_running_loop().time()
        if self.is_held_out:
            self.outcome = "holdout"
        elif self.match.chat.box.was_drafted:
            self.outcome = "draft"
        elif self.kind == "tool":
            self.outcome = "tool"
        else:
            self.outcome = (
                "prefill" if self.match.is_prefilled and self.backend.has_reused else "miss"
            )

    def close(self, metrics: Metrics, mode: Mode, completion: Completion, usage: Usage) -> None:
        status, work = completion.status, completion.box.work
        waited = self.first_text_at - self.arrived_at
        is_message, has_text = self.kind == "message", status == 200 and waited < math.inf
        has_failed = self.has_failed or status >= 400
        if self.outcome in ("prefill", "miss"):
            self.outcome = "prefill" if has_text and self._has_gained(usage, work) else "miss"
        is_miss = is_message and self.outcome in ("prefill", "miss") and not has_failed
        if miss := self._miss(mode) if is_miss else None:
            metrics.misses.labels(miss).inc()
        if self.outcome:
            is_its_kind = not is_message and self.outcome != "draft"
            metrics.completions.labels(self.kind if is_its_kind else self.outcome).inc()
        if is_message and has_failed:
            metrics.comparison.add_failure(status if status >= 400 else 502)
        elif is_message and has_text:
            metrics.first_text.labels("off" if self.is_held_out else mode).observe(waited)
            # Without earlyfill, the text would have come when the request that hid others' did.
            alone = work.hiding_seconds if self.is_held_out and work.hiding_seconds else waited
            was_early = self.outcome in ("draft", "prefill")
            if not self.is_mixed:
                metrics.comparison.add(alone, is_held_out=self.is_held_out, was_early=was_early)
        if slow := completion.slow_turn:
            metrics.count_slow_turn(slow)
        figures = {
            "api": self.request.wire.path,
            "kind": self.kind,
            "status": status or None,
            "outcome": self.outcome or None,
            "miss": miss,
            "first_text_ms": round(waited * 1000, 1) if has_text else None,
            "prompt_tokens": usage.prompt_tokens,
            "reused_tokens": usage.reused_tokens,
            "output_tokens": usage.output_tokens,
            "cause": slow and slow.cause,
        }
        known = {name: value for name, value in figures.items() if value is not None}
        log.info("Finished a completion", extra=known)
        if slow:
            log.info("%s", f"{slow} {slow.cure or ''}".rstrip())

    def _has_gained(self, usage: Usage, work: EngineWork) -> bool:
        """The header was only a forecast. An engine that counts what it has reused settles it."""
        if work.early_tokens:
            return True
        if self.backend.bills or (is_counted(work) and usage.reused_tokens is not None):
            return self.match.is_prefilled and bool(usage.reused_tokens)
        return self.match.is_prefilled

    def _miss(self, mode: Mode) -> str:
        """Tell why no draft was adopted. The cause that would have to be cured first is named."""
        wire, body, difference = self.request.wire, self.request.body, self.match.difference
        if mode == "off" or (mode == "prefill" and difference == NOT_DRAFTED):
            return "mode"
        if not wire.is_safe_early(body):
            return "not_safe"
        if difference == NOT_DRAFTED and not wire.may_draft(body):
            return "stored"
        if difference == NO_HINT and self.has_page:
            is_first = not any(each.role == "assistant" for each in self.request.messages)
            return "new_chat" if is_first else "unproved"
        return difference
