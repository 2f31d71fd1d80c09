"""The registry has the conversations that are in memory."""

import asyncio
import logging
import re
import secrets
import time

from ..errors import EarlyfillError
from .client_state import ClientState
from .conversation import Conversation
from .history import public_id
from .services import Services
from .stores.interface import Listed, NotErasedError, Record, title_of

log = logging.getLogger(__name__)

LINGER_SECONDS = 60  # how long a cache waits for its client to reconnect
_EXPIRY_SECONDS = 600  # between two sweeps of the store
_MOST_LISTED = 200
_BY_ID = "@"  # in no random session
_NOT_ERASED = (
    "The chat is deleted, but another program is reading the store. "
    "Its text leaves the disk once that has ended."
)


def owners_session(id: str) -> str:
    """This session opens a conversation for its signed-in owner. No store has the original one."""
    return _BY_ID + id


class ConversationRegistry:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._open: dict[str, Conversation] = {}  # by id
        self._lingering: dict[Conversation, asyncio.Task[None]] = {}
        self._sweeping: asyncio.Task[None] | None = None
        services.metrics.conversations.set_function(lambda: len(self._open))

    def start(self) -> None:
        self._sweeping = self._sweeping or asyncio.create_task(self._sweep())

    async def join(
        self, client: ClientState, session: str | None, if_free: bool = False
    ) -> Conversation:
        """Resume a conversation, or start one if the session is unknown or someone else's."""
        self.start()  # a mounted app has no start-up of its own
        conversation = await self._find(client, self._id(client, session)) if session else None
        if not (session and conversation) or conversation.history.record.owner != client.owner:
            session = secrets.token_urlsafe(24)
            conversation = self._add(public_id(session), Record(client.owner, 0, []), client)
        if if_free and conversation.editor:
            raise EarlyfillError("superseded", "This chat is open elsewhere.")
        if lingering := self._lingering.pop(conversation, None):
            lingering.cancel()
        conversation.attach(client, session)
        return conversation

    def can_list(self, client: ClientState) -> bool:
        return bool(client.owner) and self.services.settings.list_conversations

    async def list_conversations(self, client: ClientState) -> list[Listed]:
        """The store has a conversation only once its first reply has ended."""
        beginning = [
            Listed(id, title_of(each.reply.message.text), time.time())
            for id, each in reversed(self._open.items())
            if each.reply
            and not (record := each.history.record).turns
            and record.owner == client.owner
        ]
        try:
            stored = await self.services.store.list_conversations(client.owner, _MOST_LISTED)
        except Exception:
            log.exception("The store failed to list conversations")
            raise EarlyfillError("backend_error", "Can't list the chats. Try again soon.") from None
        ids = {each.id for each in stored}
        return [*(each for each in beginning if each.id not in ids), *stored][:_MOST_LISTED]

    def leave(self, client: ClientState, conversation: Conversation) -> None:
        if not conversation.editor or conversation.editor.client is not client:
            return
        conversation.detach()
        self._lingering[conversation] = asyncio.create_task(self._linger(conversation))
        if len(self._lingering) > self.services.settings.max_connections:
            self._remove(next((each for each in self._lingering if not each.reply), None))

    async def delete(self, conversation: Conversation) -> None:
        """It leaves memory before any await, so that no other connection can join it meanwhile."""
        self._remove(conversation, erase=True)
        try:
            await asyncio.shield(self.services.store.delete(conversation.history.id))
        except NotErasedError:
            raise EarlyfillError("backend_error", _NOT_ERASED) from None
        except Exception:
            log.exception("The store failed to delete a conversation")
            raise EarlyfillError("backend_error", "The chat wasn't erased. Try again.") from None

    async def drain(self, seconds: float) -> None:
        """Refuse new submits, and give running replies this long before they are cut short."""
        others = asyncio.create_task(self.services.replies.drain(seconds))
        await asyncio.sleep(0)
        conversations = list(self._open.values())
        try:
            async with asyncio.timeout(seconds):
                await asyncio.gather(*(each.finish_reply(cancel=False) for each in conversations))
        except TimeoutError:
            await asyncio.gather(*(each.finish_reply(cancel=True) for each in conversations))
        await others

    async def close(self) -> None:
        await self.drain(0)
        if self._sweeping:
            self._sweeping.cancel()
        for conversation in list(self._open.values()):
            self._remove(conversation)

    def _id(self, client: ClientState, session: str) -> str:
        is_by_id = self.can_list(client) and re.fullmatch(f"{_BY_ID}[0-9a-f]+", session)
        return session.removeprefix(_BY_ID) if is_by_id else public_id(session)

    async def _find(self, client: ClientState, id: str) -> Conversation | None:
        """The store is always asked, since another replica may have gone on with the chat."""
        before = self._open[id].history.record if id in self._open else None
        try:
            stored = await self.services.store.load(id)
        except Exception:
            log.exception("The store failed to load a conversation")
            raise EarlyfillError("backend_error", "Can't read the chat. Try again soon.") from None
        stored = None if stored and stored.is_expired else stored
        if (known := self._open.get(id)) is None:
            is_theirs = stored and stored.owner == client.owner
            return self._add(id, stored, client) if stored and is_theirs else None
        if known.history.record is before and not known.reply:
            if stored:
                known.history.record = stored
            elif before.revision:  # deleted elsewhere, or expired
                known.supersede()
                self._remove(known, erase=True)
                return None
        return known

    def _add(self, id: str, record: Record, client: ClientState) -> Conversation:
        self._open[id] = Conversation(id, record, client.user, self.services)
        return self._open[id]

    def _remove(self, conversation: Conversation | None, erase: bool = False) -> None:
        if conversation and self._open.pop(conversation.history.id, None):
            if lingering := self._lingering.pop(conversation, None):
                lingering.cancel()
            conversation.close(erase)

    async def _linger(self, conversation: Conversation) -> None:
        await asyncio.sleep(LINGER_SECONDS)
        await conversation.finish_reply(cancel=False)
        self._remove(conversation)

    async def _sweep(self) -> None:
        while self.services.settings.retention_days:
            self.services.backend.expire()
            for conversation in self._open.values():
                if not conversation.reply:
                    conversation.history.forget_if_expired()
            try:
                await self.services.store.expire()
            except Exception:
                log.exception("The store failed to delete old conversations")
            await asyncio.sleep(min(_EXPIRY_SECONDS, self.services.settings.retention_seconds))
