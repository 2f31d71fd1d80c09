"""Leaves old turns out of a prompt that has outgrown the context."""

from ..backends.interface import Sampling, Slot
from ..core.request import Chat


def turns_in(chat: Chat) -> int:
    return sum(message.role == "assistant" for message in chat)


def halved(chat: Chat) -> Chat:
    """Without the older half of its turns. Each cut voids the cache, so cuts are large and rare."""
    start = int(chat[0].role == "system")
    return chat[:start] + chat[start + 2 * ((turns_in(chat) + 1) // 2) :]


async def fitted(slot: Slot, chat: Chat, sampling: Sampling, *, submitted: bool) -> Chat:
    while turns_in(chat) and not await slot.fits(chat, sampling, submitted=submitted):
        chat = halved(chat)
    return chat
