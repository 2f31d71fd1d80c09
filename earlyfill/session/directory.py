"""The conversations that are in memory, by their session."""

import asyncio
import secrets

from .conversation import Conversation, Peer, Services

LINGER_SECONDS = 60  # how long a cache waits for its client to reconnect


class Directory:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._open: dict[str, Conversation] = {}
        self._expiries: dict[str, asyncio.Task[None]] = {}

    async def join(self, peer: Peer, session: str | None) -> Conversation:
        """Resume a conversation, or start one if the session is unknown."""
        turns = []
        if session is not None and session not in self._open:
            turns = await self.services.store.load(session)
        if session is None or not (turns or session in self._open):
            session = secrets.token_urlsafe(24)
        if session not in self._open:
            self._open[session] = Conversation(session, turns, self.services)
        if expiry := self._expiries.pop(session, None):
            expiry.cancel()
        self._open[session].attach(peer)
        return self._open[session]

    def leave(self, peer: Peer, conversation: Conversation) -> None:
        if conversation.peer is peer:
            conversation.detach()
            self._expiries[conversation.session] = asyncio.create_task(self._expire(conversation))

    async def delete(self, conversation: Conversation) -> None:
        del self._open[conversation.session]
        conversation.close()
        await self.services.store.delete(conversation.session)

    async def close(self) -> None:
        for expiry in self._expiries.values():
            expiry.cancel()
        for conversation in list(self._open.values()):
            await conversation.finish_reply(cancel=True)
            conversation.close()

    async def _expire(self, conversation: Conversation) -> None:
        await asyncio.sleep(LINGER_SECONDS)
        await conversation.finish_reply(cancel=False)
        del self._expiries[conversation.session], self._open[conversation.session]
        conversation.close()
