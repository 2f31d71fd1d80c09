"""This module makes the request for a message, and leaves old turns out of one that is too long."""

import hashlib
from dataclasses import replace

from ..backends.interface import Session
from ..core import Message, Request
from .client_state import ClientState
from .history import History


def build_request(
    client: ClientState, history: History, at: int, context: str, text: str, prefix: str | None
) -> Request:
    """Make the request for the turn at `at` from text alone, and never from what is cached."""
    messages = [] if client.system is None else [Message("system", client.system)]
    for turn in history.in_prompt(at):
        messages += [_asked(turn.context, turn.text), Message("assistant", turn.reply)]
    sampling = client.sampling
    if sampling.seed is not None:
        # Each turn draws its own noise, or a seeded conversation would keep making the same picks.
        digest = hashlib.sha256(f"{sampling.seed:x} {at}".encode()).digest()
        sampling = replace(sampling, seed=int.from_bytes(digest[:8]))
    return Request(
        (*messages, _asked(context, text)),
        sampling,
        reply_prefix=prefix or client.reply_prefix or "",
        user=client.user,
        conversation=history.id,
        model=client.model,
    )


def turns_in(request: Request) -> int:
    return sum(message.role == "assistant" for message in request.messages)


def halved(request: Request) -> Request:
    """Drop the older half of its turns. Each cut voids the cache, so cuts are large and rare."""
    messages, start = request.messages, int(request.messages[0].role == "system")
    kept = messages[start + 2 * ((turns_in(request) + 1) // 2) :]
    return replace(request, messages=messages[:start] + kept)


async def fitted(request: Request, session: Session, context_tokens: int, urgent: bool) -> Request:
    """Leave room for the reply. The result depends on the text alone."""
    room = context_tokens - min(request.sampling.max_tokens or 0, context_tokens // 2)
    while turns_in(request):
        prompt = await session.tokenize(request, urgent=urgent)
        if (len(prompt) if prompt else request.estimated_tokens) <= room:
            break
        request = halved(request)
    return request


def _asked(context: str, text: str) -> Message:
    return Message("user", f"{context}\n\n{text}" if context else text)
