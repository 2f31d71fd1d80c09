"""No field tells a chat's request from one for a title, or names its conversation. Shapes do."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from ..wire.interface import WireRequest

_TITLE = re.compile(r"\b(titles?|summar\w+|name (this|the))\b", re.IGNORECASE)
_QUOTED_CHARS = 8, 80  # a shorter text would be found in other people's messages
_SEARCHED_CHARS = 2**15
_OPENING_CHARS, _SMALL_CHARS = 300, 1500
LONG_START_CHARS = 1000
# Codex and Qwen Code send their own context as the user's, and Qwen Code also answers it.
_CONTEXT = re.compile(
    r"(?=.)(# AGENTS\.md instructions.*</INSTRUCTIONS>\s*)?"
    r"(<environment_context>.*</environment_context>)?"
    r"|This is the [\w ]+\. We are setting up the context for our chat\..*",
    re.DOTALL,
)
_ANSWER_TO_CONTEXT = "Got it. Thanks for the context!"
_LABEL = re.compile(r"\b(title|tags|follow-up)\b")  # a request for these may speak of a summary
_COMPACTION = re.compile(
    r"context (checkpoint|summari[sz]ation)|<state_snapshot>"
    r"|summar\w+ (of |for )?(the|this|our) (\w+ )?conversation"
    r"|summari[sz]\w+ (the |internal )?(chat history|conversations)",
    re.IGNORECASE,
)


class Shape(NamedTuple):
    """A start is the system prompt and the tools."""

    caller: bytes
    opening: int  # a hash of how the start begins, since it may end in a clock
    system_chars: int
    has_tools: bool
    is_streamed: bool
    asked: str  # the beginning of the user's message

    @classmethod
    def of(cls, request: WireRequest) -> Self:
        system, tools = "".join(system_texts(request)), dict(request.key.fields).get("tools")
        asked = next((each.text for each in reversed(request.messages) if each.role == "user"), "")
        opening = hash((system[:_OPENING_CHARS], tools)) if system or request.tools else 0
        quote = asked[: 2 * _QUOTED_CHARS[1]].strip()[: _QUOTED_CHARS[1]]
        return cls(
            request.key.caller,
            opening,
            len(system),
            bool(request.tools),
            request.is_streamed,
            quote,
        )


def is_side(request: WireRequest, chats: Sequence[Shape]) -> bool:
    """Tell whether no later request will go on from this one, judging by the recent chats."""
    shape = Shape.of(request)
    if not request.wire.turns(request.body):  # it only loads the model
        return True
    if shape.has_tools or any(shape.opening and shape.opening == c.opening for c in chats):
        return False
    if not chats:
        return not has_history(request) and bool(_TITLE.search(_opening(request)))
    last = chats[-1]
    if shape.caller and last.caller and all(each.caller != shape.caller for each in chats):
        return False
    is_unwatched = last.is_streamed and not shape.is_streamed
    if has_history(request):
        return is_unwatched and _quotes(request, chats)
    # A subagent has instructions of its own, and a first message must not lose much by a mistake.
    is_bare = last.has_tools or shape.system_chars < LONG_START_CHARS
    has_less = last.has_tools or last.system_chars >= max(LONG_START_CHARS, 2 * shape.system_chars)
    is_small = sum(len(each.text) for each in request.messages) <= _SMALL_CHARS
    if has_less and (is_small or names_title(request) or (is_bare and not shape.is_streamed)):
        return True
    return is_bare and (is_unwatched or _quotes(request, chats, but_not=shape.asked))


def names_title(request: WireRequest) -> bool:
    """A chat's own instructions or message may mention one too, but seldom without tools."""
    if _TITLE.search(_opening(request)):
        return True
    system = "".join(system_texts(request))
    texts = request.last_text[:_OPENING_CHARS], system * (len(system) < 3 * LONG_START_CHARS)
    return not request.tools and any("title" in each.lower() for each in texts)


def is_compaction(request: WireRequest, last: Shape, is_its_program: bool) -> bool:
    """Tell whether it asks for the summary that will take the place of that chat's history.

    An agent may leave the latest turns out of it, so only a stranger's must be seen to quote them.
    """
    asked = request.last_text if request.messages[-1].role == "user" else ""
    texts = [asked[:_SMALL_CHARS], asked[-_SMALL_CHARS:]]
    if Shape.of(request).opening == last.opening:  # a person may ask for a summary too
        is_asking = "<summary>" in asked and any(map(_COMPACTION.search, texts))
    else:
        is_for_label = _LABEL.search(_opening(request) or asked[:_OPENING_CHARS])
        is_asking = not is_for_label and any(map(_COMPACTION.search, [*texts, _opening(request)]))
    return is_asking and (is_its_program or _quotes(request, [last]))


def has_history(request: WireRequest) -> bool:
    later = request.messages[len(leading_texts(request)) :]
    return any(each.role in ("assistant", "tool") for each in later)


def conversation_of(request: WireRequest) -> bytes:
    """A conversation is known by its caller and its first message."""
    later = request.messages[len(leading_texts(request)) :]
    first = next((each.text for each in later if each.role == "user"), "")
    return request.key.caller + first.strip()[:LONG_START_CHARS].encode()


def kept_history(request: WireRequest) -> object:
    """Return what names the earlier turns, if the service keeps those itself."""
    return request.body.get("previous_response_id") or request.body.get("conversation")


def leading_texts(request: WireRequest) -> list[str]:
    """Return the text of each turn before the person's first message."""
    texts: list[str] = []
    for each in request.messages[:-1]:
        is_answer = each.role == "assistant" and each.text == _ANSWER_TO_CONTEXT
        is_context = each.role == "user" and _CONTEXT.fullmatch(each.text)
        if not (each.role in ("system", "developer") or is_context or is_answer):
            break
        texts.append(each.text)
    return texts


def system_texts(request: WireRequest) -> list[str]:
    """Return the text of the messages that instruct the model, at the request's start."""
    roles = [each.role in ("system", "developer") for each in request.messages[:-1]]
    return [each.text for each in request.messages[: [*roles, False].index(False)]]


def _opening(request: WireRequest) -> str:
    return next(iter(system_texts(request)), "")[:_OPENING_CHARS]


def _quotes(request: WireRequest, chats: Sequence[Shape], but_not: str = "") -> bool:
    """A first message that equals another is no quote: two people have asked the same."""
    asked = (each.asked for each in chats if len(each.asked) >= _QUOTED_CHARS[0])
    texts = [each.text[:_SEARCHED_CHARS] for each in request.messages[-4:]]
    return any(quote in text for quote in asked if not but_not.startswith(quote) for text in texts)
