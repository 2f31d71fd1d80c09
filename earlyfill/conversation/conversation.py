"""One conversation: what a client's messages do to its text box and its reply in progress."""

import asyncio
import logging

from ..backends.interface import Owner
from ..errors import EarlyfillError
from ..protocol import Done, Error, Input, Limits, Ready, Running, Status, Submit
from ..speculation.policy import DEBOUNCE_MS, OVERLOAD_DEBOUNCE_MS, SATURATED
from .answering import answer
from .client_state import ClientState
from .history import History, public_id
from .reply import Reply, pieces
from .retrieval import Retrieval
from .services import Services
from .stores.interface import Record, StoredTurn
from .textbox import Unsent
from .user import User

log = logging.getLogger(__name__)


class Conversation:
    def __init__(self, session: str, record: Record, user: User | None, services: Services) -> None:
        self.session = session
        self.peer: ClientState | None = None
        id = public_id(session)
        self.history = History(id, user, record, services.store)
        self._services = services
        owner = Owner(id, record.owner or id, (user and user.tenant) or "")
        self._slot = services.backend.open(owner, self._report)
        self._unsent: Unsent | None = None
        self._reply: Reply | None = None
        self._writing: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return self._reply is not None

    def attach(self, peer: ClientState) -> None:
        self.supersede()
        self.peer = peer
        backend, running = self._services.backend, self._reply and self._reply.submit
        peer.send(
            Ready(
                session=self.session,
                mode=peer.preferences.mode,
                model=backend.model,
                limits=Limits(
                    message_chars=self._services.settings.message_chars,
                    context_tokens=backend.context_tokens,
                ),
                history=list(self.history.record.turns),
                running=Running.model_validate(running.model_dump()) if running else None,
            )
        )

    def supersede(self) -> None:
        if self.peer:
            self.peer.send(Error(code="superseded", message="This chat was opened elsewhere."))
            self.detach()

    def detach(self) -> None:
        self.peer = None
        if retrieval := self._end_unsent():
            retrieval.stop()
        self._slot.forget_unsent()
        if self._reply:
            self._reply.unfollow()

    def edit(self, peer: ClientState, edit: Input) -> None:
        box = peer.box[: edit.keep or 0] + edit.text
        self._check_length(box, edit.reply_prefix)
        if peer.preferences.mode == "off":
            return
        if box != peer.box:
            peer.rhythm.key(asyncio.get_running_loop().time())
        if peer.box and not box and self._unsent:
            self._unsent.withdraw()
        peer.box, peer.replaces, peer.typing = box, edit.replaces, True
        if edit.reply_prefix is not None and self._services.settings.allow_client_prefix:
            peer.reply_prefix = edit.reply_prefix
        if (debounce_ms := self._debounce_ms()) > peer.debounce_ms:
            peer.debounce_ms = debounce_ms
            peer.send(Status(debounce_ms=debounce_ms))
        self._speculate()

    def submit(self, peer: ClientState, submit: Submit) -> None:
        if self._replay(peer, submit):
            return
        if not submit.text.strip():
            raise EarlyfillError("bad_message", "The message is empty. Type something first.")
        self._check_length(submit.text, submit.reply_prefix)
        if submit.reply_prefix and not self._services.settings.allow_client_prefix:
            raise EarlyfillError("forbidden", "This server doesn't take a reply_prefix.")
        if self._reply:
            raise EarlyfillError("busy", "A reply is still running. Wait for it, or cancel it.")
        position, owner = self.history.position(submit.replaces), self.history.record.owner
        if position is None:
            raise EarlyfillError("bad_message", "replaces must be the id of a turn in this chat.")
        self._services.admit_reply(owner)

        retrieval = self._end_unsent()
        peer.typing, peer.debounce_ms, peer.reply_prefix = False, 0, submit.reply_prefix
        self._reply = Reply(submit, position, peer.system, peer.preferences)
        peer.preferences.renew()
        self._reply.follow(peer.send)
        self._writing = asyncio.create_task(self._write(self._reply, retrieval))
        self._writing.add_done_callback(lambda _: self._services.release_reply(owner))
        if retrieval:
            self._writing.add_done_callback(lambda _: retrieval.stop())

    def cancel(self, peer: ClientState, id: str) -> None:
        if self._reply and self._reply.submit.id == id:  # if not, it crossed with its `done`
            self._reply.follow(peer.send)
            self._reply.cancel.set()

    async def finish_reply(self, *, cancel: bool) -> None:
        """Wait until a running reply is stored."""
        if self._reply and self._writing:
            if cancel:
                self._reply.cancel.set()
            await asyncio.wait([self._writing])

    def close(self, erase: bool) -> None:
        """Free the cache. A reply that is still running is abandoned, and never stored."""
        self.detach()
        if self._writing:
            self._writing.cancel()
        self._slot.close(erase)

    def _replay(self, peer: ClientState, submit: Submit) -> bool:
        """Stream again the reply to a submit that we already have. False if it is a new one."""
        running = self._reply if self._reply and self._reply.submit.id == submit.id else None
        stored = self.history.find(submit.id)
        known = running.submit if running else stored
        if known and known.text != submit.text:
            raise EarlyfillError("bad_message", "That id was used for other text. Pick a new one.")
        if running:
            running.follow(peer.send)
        elif stored:
            for message in (*pieces(stored.id, stored.reasoning, stored.reply), _done(stored)):
                peer.send(message)
        return known is not None

    async def _write(self, reply: Reply, retrieval: Retrieval | None) -> None:
        id = reply.submit.id
        try:
            turn = await answer(reply, retrieval, self.history, self._slot, self._services.hooks)
            await self.history.add(turn, reply.position, is_followed=self.peer is not None)
        except EarlyfillError as error:
            self._slot.forget_unsent()  # a refused message's draft must not run on
            reply.send(Error.of(error, id))
        except Exception:
            log.exception("A reply failed")
            message = "The server couldn't write a reply. Send the message again."
            reply.send(Error(code="backend_error", message=message, id=id))
        else:
            reply.send(_done(turn))
            self._services.announce(self.history.identity, reply.mode, turn)
        self._reply = self._writing = None
        self._speculate()  # on what was typed meanwhile

    def _debounce_ms(self) -> int:
        """Called for each key, which it counts."""
        is_one_of_many = not self._services.keys.allows()
        if self._slot.overloaded:
            return OVERLOAD_DEBOUNCE_MS
        return DEBOUNCE_MS if is_one_of_many and self._slot.load > SATURATED else 0

    def _speculate(self) -> None:
        if self._reply or not (self.peer and self.peer.typing):
            return
        if self._slot.overloaded:
            self._services.metrics.dropped_speculation.labels("load").inc()
            return
        self._unsent = self._unsent or Unsent(self.peer, self.history, self._slot, self._services)
        self._unsent.follow()

    def _end_unsent(self) -> Retrieval | None:
        unsent, self._unsent = self._unsent, None
        return unsent.end() if unsent else None

    def _report(self, status: Status) -> None:
        if self._unsent:
            self._unsent.report(status)

    def _check_length(self, text: str, prefix: str | None) -> None:
        limit = self._services.settings.message_chars
        if max(len(text), len(prefix or "")) > limit:
            raise EarlyfillError("too_long", f"Shorten the message to {limit} characters.")


def _done(turn: StoredTurn) -> Done:
    return Done(id=turn.id, text=turn.reply, reason=turn.reason, stats=turn.stats)
