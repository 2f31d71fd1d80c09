"""A tally tells what was done early for one completion: in its header, the metrics and the log."""

import asyncio
import logging
import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ..core import Mode, Usage
from ..metrics import Metrics
from ..wire.interface import WireRequest
from .channels import NO_HINT, NOT_DRAFTED, Match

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
    outcome: str = ""  # as `X-Earlyfill` has it, once the answer has begun
    answered_at: float = math.inf

    def begin_answer(self) -> None:
        self.answered_at = asyncio.get_running_loop().time()
        if self.is_held_out:
            self.outcome = "holdout"
        elif self.match.chat.box.was_drafted:
            self.outcome = "draft"
        elif self.kind == "tool":
            self.outcome = "tool"
        else:
            self.outcome = "prefill" if self.match.is_prefilled else "miss"

    def close(self, metrics: Metrics, mode: Mode, status: int, usage: Usage) -> None:
        # An engine may send its headers long before any text, and a draft's text comes early.
        waited = max(self.answered_at, self.match.chat.box.first_token_at) - self.arrived_at
        is_message, has_text = self.kind == "message", status == 200 and waited < math.inf
        miss = self._miss(mode) if is_message and self.outcome in ("prefill", "miss") else None
        if self.outcome:
            is_its_kind = not is_message and self.outcome != "draft"
            metrics.completions.labels(self.kind if is_its_kind else self.outcome).inc()
        if miss:
            metrics.misses.labels(miss).inc()
        if is_message and has_text:
            metrics.first_text.labels("off" if self.is_held_out else mode).observe(waited)
            was_early = self.outcome in ("draft", "prefill")
            metrics.comparison.add(waited, is_held_out=self.is_held_out, was_early=was_early)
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
        }
        known = {name: value for name, value in figures.items() if value is not None}
        log.info("Finished a completion", extra=known)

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
