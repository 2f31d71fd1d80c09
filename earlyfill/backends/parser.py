"""This module makes a reply of what a model wrote: it adds the prefix and reads `<think>` tags."""

import re
from typing import Literal

from ..core import Piece, Reasoning, Text
from ..text import CLOSE, OPEN, shared_length

_CLOSING_LINE = re.compile(rf"^{CLOSE}$", re.MULTILINE)


def split_prefix(prefix: str) -> tuple[str, str]:
    """Split a reply prefix into its thinking and the start of the reply itself."""
    if not prefix.lstrip().startswith(OPEN):
        return "", prefix
    thought, _, reply = prefix.lstrip().removeprefix(OPEN).partition(CLOSE)
    return thought.lstrip(), reply.lstrip()


def split_unopened(text: str) -> tuple[str, str]:
    """Split a whole text into thinking and reply, where a template may have written `<think>`.

    The sign is a closing tag on a line of its own, with no tag before it and outside a code block.
    """
    thought, *reply = _CLOSING_LINE.split(text, maxsplit=1)
    if not reply or OPEN in thought or CLOSE in thought or thought.count("```") % 2:
        return "", text
    return thought.lstrip(), reply[0].lstrip()


class ReplyParser:
    """The parser finds thinking only at a reply's very start. Later tags are ordinary text."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix  # goes out with the first text
        # The model is given the prefix without its trailing space, and usually writes that itself.
        self._space = prefix[len(prefix.rstrip()) :]
        self._state: Literal["start", "thinking", "replying"] = "start"
        self._held = ""
        self._after_tag = False  # the space that follows a tag belongs to it

    def push(self, piece: Piece) -> list[Piece]:
        if isinstance(piece, Text):
            text = piece.text
            repeated = shared_length(text, self._space)
            self._space = self._space[repeated:] if repeated == len(text) else ""
            text, self._prefix = self._prefix + text[repeated:], ""
            return self._split(text)
        if isinstance(piece, Reasoning) and self._state == "start":  # the engine read the tags
            if not piece.text.strip():
                return []
            self._state, self._after_tag = "replying", True
            begun, self._prefix = split_prefix(self._prefix)
            return [Reasoning((begun.rstrip() + piece.text).lstrip())]
        return [piece]

    def flush(self) -> list[Piece]:
        """Return all that is still held back, now that the reply has ended."""
        pieces = self.push(Text(""))
        held, self._held = self._held, ""
        return pieces + _piece(Reasoning if self._state == "thinking" else Text, held)

    def _split(self, text: str) -> list[Piece]:
        text, self._held = self._held + text, ""
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        if self._state == "start":
            if text.lstrip().startswith(OPEN):
                self._state, self._after_tag = "thinking", True
                return self._split(text.lstrip().removeprefix(OPEN))
            if OPEN.startswith(text.lstrip()):
                self._held = text
                return []
            self._state = "replying"
        if self._state == "replying":
            return _piece(Text, text)
        thought, closed, reply = text.partition(CLOSE)
        if closed:
            self._state, self._after_tag = "replying", True
            return _piece(Reasoning, thought) + self._split(reply)
        at = thought.rfind("<")
        if at >= 0 and CLOSE.startswith(thought[at:]):
            thought, self._held = thought[:at], thought[at:]
        return _piece(Reasoning, thought)


def _piece(kind: type[Text | Reasoning], text: str) -> list[Piece]:
    return [kind(text)] if text else []
