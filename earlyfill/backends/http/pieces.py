"""An engine can't interrupt a warm-up, so an uncached history is cut into short ones."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

from ...core import Messages, Request
from ...text import shared_length


def fingerprints(chat: Messages) -> Sequence[int]:
    """Return a hash for each message, by which a chat is known without keeping its text."""
    return array("q", [hash((each.role, each.text)) for each in chat])


def cached_chars(chat: Messages, warmed: Messages, answered: Sequence[int]) -> int:
    """Return how much of a chat's text is cached, after a warm-up and a reply for those chats."""
    whole = shared_length(chat, warmed)
    chars = sum(len(message.text) for message in chat[:whole])
    if whole < min(len(chat), len(warmed)):
        chars += shared_length(chat[whole].text, warmed[whole].text)
    if whole >= len(chat) - 1 or not answered:
        return chars
    whole = shared_length(fingerprints(chat), answered)
    return max(chars, sum(len(each.text) for each in chat[: whole + (whole == len(answered))]))


def history_piece(request: Request, known: int, chars: int) -> Request | None:
    """Return the request cut off `chars` after the `known` text, if that is in its history.

    The system prompt is never cut: it is usually cached, and a shorter prompt would evict it.
    """
    chat = request.messages
    start = next((at for at, each in enumerate(chat) if each.role == "user"), len(chat))
    left = max(0, known - sum(len(each.text) for each in chat[:start])) + chars
    for at, message in enumerate(chat[start:-1], start):
        if left < len(message.text):
            cut = [*chat[:at], message.with_text(message.text[:left] or ".")]
            if message.role == "user":
                return replace(request, messages=tuple(cut))
            if chat[at + 1].role == "user":  # an engine would continue a last assistant's message
                return replace(request, messages=(*cut, chat[at + 1].with_text(".")))
        left = max(0, left - len(message.text))
    return None
