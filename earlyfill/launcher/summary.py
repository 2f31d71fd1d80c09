"""This module adds up a session, for the line that `earlyfill run` ends with."""

import math

from ..proxy.tracker import Completion
from ..slow_turns import SlowTurn, seconds_text

_LEAST_SECONDS = 0.2  # less is within the noise of a request


class Totals:
    def __init__(self) -> None:
        self._tokens, self._saved = 0, 0.0
        self._slow: list[SlowTurn] = []

    def add(self, completion: Completion) -> None:
        """Nobody waits for a title, so that is no part of the session."""
        if completion.is_side and not completion.is_compaction:
            return
        self._tokens += completion.box.work.early_tokens
        self._saved += completion.box.work.saved_seconds * (completion.status == 200)
        self._slow += filter(None, [completion.slow_turn])

    def line(self, first_wait: float, was_restored: bool, otherwise: str) -> str:
        """`otherwise` tells what was done, if no message has used any early work."""
        done, saved = otherwise, seconds_text(abs(self._saved))
        if self._tokens:
            verb = "restored or warmed" if was_restored else "warmed"
            done = f"{verb} about {self._tokens:,} tokens"
        if self._saved >= _LEAST_SECONDS:
            done += (
                f", which saved about {saved}"
                if self._tokens
                else f". Loading the model early saved about {saved}"
            )
        elif self._saved <= -_LEAST_SECONDS:
            done += f". Waiting for that cost about {saved}"
        first = "got no text" if first_wait == math.inf else f"waited {first_wait:.2f} s"
        return f"earlyfill {done}. The first message {first}.{self._slow_turns()}"

    def _slow_turns(self) -> str:
        if not (slowest := max(self._slow, default=None, key=lambda each: each.wait_ms)):
            return ""
        total = seconds_text(sum(each.wait_ms for each in self._slow) / 1000)
        count = f"{len(self._slow)} turns were slow, for {total} in all. The slowest"
        lead = count if len(self._slow) > 1 else "One turn was slow"
        return f" {lead}: {slowest} {slowest.cure or ''}".rstrip()
