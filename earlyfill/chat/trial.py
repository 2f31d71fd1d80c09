"""A trial is a conversation for one measurement. It begins with a given history and cache."""

from contextlib import aclosing
from dataclasses import replace

from ..core import Message, Sampling, Usage
from .client_state import ClientState
from .conversation import Conversation
from .prompt import build_request, fitted
from .services import Services
from .stores.interface import StoredTurn

_FILLER = "."


async def set_up(
    conversation: Conversation,
    client: ClientState,
    services: Services,
    texts: list[str],
    is_cold: bool,
) -> None:
    """Cache the history, and roll back any message that an earlier trial has left after it.

    If it `is_cold`, the engine is left with none of the prompt instead, as far as it can be.
    """
    history, info = conversation.history, services.backend.info
    turns = [
        StoredTurn(id=f"trial-{at}", text=text, reply=reply, reason="stop", stats=Usage())
        for at, (text, reply) in enumerate(zip(texts[::2], texts[1::2], strict=True))
    ]
    history.record = replace(history.record, turns=turns)
    request = build_request(client, history, len(turns), "", _FILLER, None)
    request = await fitted(request, conversation.box.session, info.context_tokens, urgent=True)
    if is_cold:
        request = replace(request, messages=(Message("system", _FILLER), Message("user", _FILLER)))
    is_displacing = info.relays and not info.bills  # so it changes what the engine has cached
    if is_displacing or (turns and info.has_cache and not is_cold):
        least = replace(request, sampling=Sampling(max_tokens=1))
        async with aclosing(conversation.box.commit(least)) as events:
            async for _ in events:
                pass
    if is_cold:
        await services.backend.unload(client.model)
