"""Tells a reasoning model's thinking from its reply."""

from typing import Literal, TypeAlias

OPEN, CLOSE = "<think>", "</think>"

Part: TypeAlias = tuple[Literal["reasoning", "delta"], str]


class ReasoningSplitter:
    """Thinking counts only at the very start. Elsewhere the tags are ordinary text."""

    def __init__(self) -> None:
        self._state: Literal["start", "thinking", "replying"] = "start"
        self._held = ""
        self._after_tag = False  # the space that follows a tag belongs to it

    def push(self, text: str) -> list[Part]:
        text, self._held = self._held + text, ""
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        if self._state == "start":
            if text.lstrip().startswith(OPEN):
                self._state, self._after_tag = "thinking", True
                return self.push(text.lstrip().removeprefix(OPEN))
            if OPEN.startswith(text.lstrip()):
                self._held = text
                return []
            self._state = "replying"
        if self._state == "replying":
            return _part("delta", text)
        thought, closed, reply = text.partition(CLOSE)
        if closed:
            self._state, self._after_tag = "replying", True
            return _part("reasoning", thought) + self.push(reply)
        at = thought.rfind("<")
        if at >= 0 and CLOSE.startswith(thought[at:]):
            thought, self._held = thought[:at], thought[at:]
        return _part("reasoning", thought)

    def flush(self) -> list[Part]:
        held, self._held = self._held, ""
        return _part("reasoning" if self._state == "thinking" else "delta", held)


def _part(kind: Literal["reasoning", "delta"], text: str) -> list[Part]:
    return [(kind, text)] if text else []
