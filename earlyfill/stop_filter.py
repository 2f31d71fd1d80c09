"""This module ends a streamed reply before a stop string."""

from collections.abc import Sequence
from typing import Literal

from .text import CLOSE, OPEN


class StopFilter:
    """This holds back any ending that may grow into a stop string. Thinking passes as it is."""

    def __init__(self, stop: Sequence[str], begun: str = "") -> None:
        """`begun` is what the reply starts with already, which may open the thinking."""
        self.stopped = False
        self._stop, self._held = stop, ""
        self._state: Literal["start", "thinking", "thought", "replying"] = "start"
        self._tail = ""  # of the thinking, in case its closing tag comes in pieces
        self._pass_thinking(begun)
        if begun.strip() and self._state == "start":
            self._state = "replying"

    def push(self, text: str) -> str:
        if self.stopped or not self._stop:
            return "" if self.stopped else text
        thinking, self._held = self._pass_thinking(self._held + text)
        return thinking + (self._cut() if self._state == "replying" else "")

    def note_reasoning(self) -> None:
        """Note that the thinking arrives separately, so only the space after it is left to pass."""
        if self._state != "replying":
            self._state = "thought"

    def flush(self) -> str:
        text = self._cut()
        held, self._held = self._held, ""
        return text + held

    def _pass_thinking(self, text: str) -> tuple[str, str]:
        """Split text into the part that belongs to the thinking and its tags, and the rest."""
        at = 0
        if self._state == "start":
            if text.lstrip().startswith(OPEN):
                self._state = "thinking"
            elif not OPEN.startswith(text.lstrip()):
                self._state = "replying"
        if self._state == "thinking":
            _, closed, rest = (self._tail + text).partition(CLOSE)
            self._tail, at = (self._tail + text)[-len(CLOSE) :], len(text) - len(rest)
            self._state = "thought" if closed else "thinking"
        if self._state == "thought":
            at = len(text) - len(text[at:].lstrip())
            self._state = "replying" if text[at:] else "thought"
        return text[:at], text[at:]

    def _cut(self) -> str:
        text = self._held
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        tail = range(max(0, len(text) - max(map(len, self._stop), default=0)), len(text))
        begun = (at for at in tail if any(stop.startswith(text[at:]) for stop in self._stop))
        safe = next(begun, len(text))
        self._held = text[safe:]
        return text[:safe]
