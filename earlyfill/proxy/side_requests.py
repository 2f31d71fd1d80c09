"""An application also asks for titles, tags and follow-ups. No field tells those from a chat."""

from collections import deque
from typing import NamedTuple, Self

from ..wire.interface import WireRequest
from .prediction import last_from

_QUOTED_CHARS = 8, 80  # a shorter text would be found in other people's messages
_KEPT_CHATS = 4
_SEARCHED_CHARS = 2**15
_OPENING_CHARS, _LONG_START_CHARS, _SMALL_CHARS = 256, 1000, 1500


class _Shape(NamedTuple):
    """A start is the system prompt and the tools."""

    caller: bytes
    opening: int  # a hash of how the start begins, since it may end in a clock
    start_chars: int
    is_streamed: bool
    asked: str  # the beginning of the user's message

    @classmethod
    def of(cls, request: WireRequest) -> Self:
        system, at = "".join(system_texts(request)), last_from("user", request)
        opening = hash((system[:_OPENING_CHARS], dict(request.key.fields).get("tools")))
        asked = "" if at is None else request.messages[at].text[: 2 * _QUOTED_CHARS[1]]
        return cls(
            request.key.caller,
            opening,
            len(system) + _LONG_START_CHARS * bool(request.tools),
            request.is_streamed,
            asked.strip()[: _QUOTED_CHARS[1]],
        )


class SideRequests:
    def __init__(self) -> None:
        self._chats: deque[_Shape] = deque(maxlen=_KEPT_CHATS)

    def is_side(self, request: WireRequest) -> bool:
        """Judge a request by the chats before it. One that is no side request joins them."""
        shape = _Shape.of(request)
        if not (is_side := bool(self._chats) and self._looks_side(request, shape)):
            self._chats.append(shape)
        return is_side

    def forget_text(self) -> None:
        self._chats = deque((each._replace(asked="") for each in self._chats), _KEPT_CHATS)

    def _looks_side(self, request: WireRequest, shape: _Shape) -> bool:
        last = self._chats[-1]
        is_anothers = shape.caller and all(each.caller != shape.caller for each in self._chats)
        if (is_anothers and last.caller) or (shape.start_chars and shape.opening == last.opening):
            return False
        is_waited_for = shape.is_streamed or not last.is_streamed
        if last_from("assistant", request) is not None:
            return not is_waited_for and self._quotes(request)
        lacks_start = last.start_chars >= max(_LONG_START_CHARS, 2 * shape.start_chars)
        # A streamed one may well be somebody's first message, who mustn't lose much by a mistake.
        is_small = sum(len(each.text) for each in request.messages) <= _SMALL_CHARS
        if not is_waited_for or (lacks_start and (is_small or not shape.is_streamed)):
            return True
        return self._quotes(request, but_not=shape.asked)

    def _quotes(self, request: WireRequest, but_not: str = "") -> bool:
        """A first message that equals another is no quote: two people have asked the same."""
        asked = [c.asked for c in self._chats if len(c.asked) >= _QUOTED_CHARS[0]]
        texts = [each.text[:_SEARCHED_CHARS] for each in request.messages[-4:]]
        quotes = (each for each in asked if not but_not.startswith(each))
        return any(quote in text for quote in quotes for text in texts)


def system_texts(request: WireRequest) -> list[str]:
    """Return the text of the messages that instruct the model, at the request's start."""
    texts = []
    for message in request.messages[:-1]:
        if message.role not in ("system", "developer"):
            break
        texts.append(message.text)
    return texts
