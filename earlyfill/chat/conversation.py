"""A conversation in memory has its client's unsent text, and its reply in progress."""

import asyncio
import logging

from ..backends.interface import Owner
from ..core import Progress, Request, User
from ..errors import EarlyfillError
from ..limits import shutting_down
from ..speculation.box import Listener
from .client_state import ClientState
from .editor import Editor
from .history import History
from .prompt import fitted
from .reply import Reply, SentMessage, pieces
from .retrieval import Retrieval
from .services import Services
from .stores.interface import Record

log = logging.getLogger(__name__)


class Conversation(Listener):
    session: str  # by which its latest client opened it

    def __init__(self, id: str, record: Record, user: User | None, services: Services) -> None:
        owner = Owner(id, record.owner or id, (user and user.tenant) or "")
        self.history = History(
            id, user, record, services.store, services.settings.retention_seconds
        )
        self.box = services.speculator.open(owner, self)
        self.editor: Editor | None = None  # while a client is attached
        self.reply: Reply | None = None
        self._services = services
        self._writing: asyncio.Task[None] | None = None

    def attach(self, client: ClientState, session: str) -> None:
        self.supersede()
        self.session = session
        self.editor = Editor(client, self.history, self.box, self._services.hooks)
        self.editor.paused = self.reply is not None

    def supersede(self) -> None:
        if self.editor:
            self.editor.client.send(EarlyfillError("superseded", "This chat was opened elsewhere."))
            self.detach()

    def detach(self) -> None:
        if self.editor:
            self.editor.discard()
        self.editor = None
        if self.reply:
            self.reply.unfollow()

    def submit(self, message: SentMessage) -> None:
        assert self.editor
        if self.reply:
            raise EarlyfillError("busy", "A reply is still running. Wait for it, or cancel it.")
        self.history.forget_if_expired()
        position, owner = self.history.position(message.replaces), self.history.record.owner
        if position is None:
            raise EarlyfillError("bad_message", "replaces must be the id of a turn in this chat.")
        self._services.replies.admit(owner)
        retrieval = self.editor.submit(message.text, message.reply_prefix)
        self.reply = Reply(message, position, self.editor.client)
        self.reply.follow(self.editor.client.send)
        self._writing = asyncio.create_task(self._write(self.reply, retrieval))
        self._writing.add_done_callback(lambda _: self._services.replies.release(owner))
        if retrieval:
            self._writing.add_done_callback(lambda _: retrieval.stop())

    def replay(self, client: ClientState, message: SentMessage) -> bool:
        """Stream again the reply to a message that we already have. False if it is a new one."""
        running = self.reply if self.reply and self.reply.message.id == message.id else None
        stored = self.history.find(message.id)
        known = running.message if running else stored
        if known and known.text != message.text:
            raise EarlyfillError("bad_message", "That id was used for other text. Pick a new one.")
        if running:
            running.follow(client.send)
        elif stored:
            for piece in pieces(stored.id, stored.reasoning, stored.reply):
                client.send(piece)
            client.send(stored)
        return known is not None

    def cancel(self, client: ClientState, id: str, discard: EarlyfillError | None) -> None:
        if self.reply and self.reply.message.id == id:  # if not, it crossed with its `done`
            self.reply.follow(client.send)
            self.reply.cancel(discard)

    async def finish_reply(self, *, cancel: bool) -> None:
        """Wait until a running reply is stored."""
        if self.reply and self._writing:
            if cancel:  # a reply that is cut short must not take the place of finished turns
                self.reply.cancel(shutting_down() if self.reply.message.replaces else None)
            await asyncio.wait([self._writing])

    def close(self, erase: bool) -> None:
        """Free the cache. A reply that is still running is abandoned, and never stored."""
        self.detach()
        if self._writing:
            self._writing.cancel()
        self.box.close(erase)

    async def _write(self, reply: Reply, retrieval: Retrieval | None) -> None:
        id, is_stored = reply.message.id, False
        try:
            turn = await reply.write(self.history, self.box, self._services, retrieval)
            await self.history.add(turn, reply.position, is_followed=self.editor is not None)
        except EarlyfillError as error:
            reply.send(EarlyfillError(error.code, error.message, id))
        except Exception:
            log.exception("A reply failed")
            advice = "The server couldn't write a reply. Send the message again."
            reply.send(EarlyfillError("backend_error", advice, id))
        else:
            is_stored = True
            reply.send(turn)
            self._services.announce(self.history.identity, reply.client, turn)
        self.reply = self._writing = None
        if not (is_stored and self.editor):  # a refused message's draft must not run on
            self.box.clear()
        if self.editor:
            self.editor.resume()  # with what was typed meanwhile

    async def fit(self, request: Request) -> Request:
        limit = self._services.backend.info.context_tokens
        return await fitted(request, self.box.session, limit, urgent=False)

    def show(self, progress: Progress) -> None:
        if self.editor:
            self.editor.client.send(progress)

    def drafts_changed(self) -> None:
        if self.editor:
            self.editor.send_drafts()
