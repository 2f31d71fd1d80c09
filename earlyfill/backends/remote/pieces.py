"""Cuts an application's uncached history into short warm-ups: an engine can't interrupt one."""

from dataclasses import replace

from ...core import Messages, Request
from ...text import shared_length


def cached_chars(chat: Messages, cached: Messages, with_reply: bool = False) -> int:
    """How much of a chat's text is cached, if `cached` is, and perhaps the reply to it."""
    whole = shared_length(chat, cached)
    if with_reply and cached and whole == len(cached):
        whole += 1
    chars = sum(len(message.text) for message in chat[:whole])
    if whole < min(len(chat), len(cached)):
        chars += shared_length(chat[whole].text, cached[whole].text)
    return chars


def history_piece(request: Request, known: int, chars: int) -> Request | None:
    """The request cut off `chars` after the `known` text. None if that is past its history.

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
