"""One conversation: its turns, its text box, and the reply in progress."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from ..backends.interface import Owner, Sampling
from ..errors import EarlyfillError
from ..prompt.chat import Chat, build_chat
from ..protocol import (
    Delta,
    Done,
    Error,
    Input,
    Limits,
    Ready,
    Running,
    ServerMessage,
    Status,
    Submit,
)
from ..store.interface import Record, StaleRecordError, StoredTurn
from .policy import DEBOUNCE_MS, SATURATED, Rhythm
from .preferences import Preferences
from .reply import Reply
from .services import Services
from .speculation import Box, Speculation
from .user import User

log = logging.getLogger(__name__)


def public_id(session: str) -> str:
    """Names a conversation in stores, logs and hooks, without giving access to it."""
    return hashlib.sha256(session.encode()).hexdigest()[:32]


@dataclass(eq=False)
class Peer:
    """A connected client. Its unsent text lives here, and so goes when it does."""

    send: Callable[[ServerMessage], None]
    preferences: Preferences
    user: User | None = None
    rhythm: Rhythm = field(default_factory=Rhythm)
    box: str = ""
    replaces: str | None = None
    typing: bool = False  # whether the box has changed since the last submit
    debounce_ms: int = 0  # what it has been asked for, until its next submit


class Conversation:
    def __init__(self, session: str, record: Record, user: User | None, services: Services) -> None:
        self.session = session
        self.peer: Peer | None = None
        self.id = public_id(session)
        self.record = record
        self._user = user
        self._services = services
        owner = Owner(self.id, record.owner or self.id, (user and user.tenant) or "")
        self._slot = services.backend.open(owner, self._report)
        self._speculation: Speculation | None = None
        self._reply: Reply | None = None
        self._writing: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return self._reply is not None

    def attach(self, peer: Peer) -> None:
        self.supersede()
        self.peer, self._user = peer, peer.user
        settings, running = self._services.settings, self._reply and self._reply.submit
        peer.send(
            Ready(
                session=self.session,
                mode=peer.preferences.mode,
                model=self._services.backend.model,
                limits=Limits(
                    message_chars=settings.message_chars,
                    context_tokens=self._services.backend.context_tokens,
                ),
                history=list(self.record.turns),
                running=Running.model_validate(running.model_dump()) if running else None,
            )
        )

    def supersede(self) -> None:
        if self.peer:
            self.peer.send(Error(code="superseded", message="This chat was opened elsewhere."))
            self.detach()

    def detach(self) -> None:
        self.peer = None
        self._stop_speculating()
        self._slot.forget_unsent()
        if self._reply:
            self._reply.unfollow()

    def edit(self, peer: Peer, edit: Input) -> None:
        box = peer.box[: edit.keep or 0] + edit.text
        self._check_length(box)
        if peer.preferences.mode != "off":
            if box != peer.box:
                peer.rhythm.key(asyncio.get_running_loop().time())
            if peer.box and not box and self._speculation:  # withdrawn, with all that came of it
                self._speculation.forget()
            peer.box, peer.replaces, peer.typing = box, edit.replaces, True
            if (
                not (self._services.keys.allows() or peer.debounce_ms)
                and self._slot.load > SATURATED
            ):
                peer.debounce_ms = DEBOUNCE_MS
                peer.send(Status(debounce_ms=DEBOUNCE_MS))
            self._speculate()

    def submit(self, peer: Peer, submit: Submit) -> None:
        if self._replay(peer, submit):
            return
        if not submit.text.strip():
            raise EarlyfillError("bad_message", "The message is empty. Type something first.")
        self._check_length(submit.text)
        if submit.reply_prefix:
            raise EarlyfillError("forbidden", "This server doesn't take a reply_prefix.")
        if self._reply:
            raise EarlyfillError("busy", "A reply is still running. Wait for it, or cancel it.")
        position = self._position(submit.replaces)
        if position is None:
            raise EarlyfillError("bad_message", "replaces must be the id of a turn in this chat.")
        self._services.admit_reply(self.record.owner)

        self._stop_speculating()
        peer.typing, peer.debounce_ms = False, 0
        sampling = peer.preferences.sampling(position)
        peer.preferences.renew()
        self._reply = Reply(submit, peer.preferences.mode)
        self._reply.follow(peer.send)
        self._writing = asyncio.create_task(self._write(self._reply, position, sampling))
        self._writing.add_done_callback(lambda _: self._services.release_reply(self.record.owner))

    def cancel(self, peer: Peer, id: str) -> None:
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

    def _replay(self, peer: Peer, submit: Submit) -> bool:
        """Stream again the reply to a submit that we already have. False if it is a new one."""
        running = self._reply if self._reply and self._reply.submit.id == submit.id else None
        stored = next((turn for turn in self.record.turns if turn.id == submit.id), None)
        known = running.submit if running else stored
        if known and known.text != submit.text:
            raise EarlyfillError("bad_message", "That id was used for other text. Pick a new one.")
        if running:
            running.follow(peer.send)
        elif stored:
            if stored.reply:
                peer.send(Delta(id=stored.id, text=stored.reply))
            peer.send(_done(stored))
        return known is not None

    async def _write(self, reply: Reply, position: int, sampling: Sampling) -> None:
        chat = self._chat(position, reply.submit.text)
        try:
            outcome = await self._slot.reply(chat, sampling, reply.write, reply.cancel)
            turn = reply.as_turn(outcome)
            await self._store(turn, position)
        except EarlyfillError as error:
            reply.send(Error.of(error, reply.submit.id))
        except Exception:
            log.exception("A reply failed")
            message = "The server couldn't write a reply. Send the message again."
            reply.send(Error(code="backend_error", message=message, id=reply.submit.id))
        else:
            reply.send(_done(turn))
            self._services.metrics.count_turn(reply.mode, turn.reason, turn.stats)
            about = {"conversation": self.id, "mode": reply.mode, "reason": turn.reason}
            log.info("Finished a turn", extra=about | turn.stats.model_dump(exclude_none=True))
        self._reply = self._writing = None
        self._speculate()  # on what was typed meanwhile

    async def _store(self, turn: StoredTurn, position: int) -> None:
        store, turns = self._services.store, [*self.record.turns[:position], turn]
        record = self.record._replace(revision=self.record.revision + 1, turns=turns)
        try:
            try:
                await store.save(self.id, record)
            except StaleRecordError:
                # The client moved here in mid-reply, and the replica it left finished that turn.
                stored = await store.load(self.id)
                if not (self.peer and stored and stored.turns[:-1] == turns[:-1]):
                    raise
                if stored.turns[-1].id != turn.id:
                    raise
                record = record._replace(revision=stored.revision + 1)
                await store.save(self.id, record)
        except StaleRecordError:
            raise EarlyfillError("superseded", "This chat went on elsewhere. Reconnect.") from None
        except Exception:
            log.exception("The store failed to save a turn")
            raise EarlyfillError(
                "backend_error", "The reply wasn't saved. Send it again."
            ) from None
        self.record = record

    def _speculate(self) -> None:
        peer = self.peer
        if not peer or not peer.typing or self._reply:
            return
        position = self._position(peer.replaces)
        if position is None:
            return
        if not self._speculation:
            settings = self._services.settings
            budget = settings.draft_budget if peer.preferences.mode == "draft" else 0
            self._speculation = Speculation(
                self._slot, peer.rhythm, budget, settings.guess_endings, self._services.metrics
            )
        chat = self._chat(position, peer.box)
        self._speculation.edit(Box(chat, peer.preferences.sampling(position)))

    def _stop_speculating(self) -> None:
        if self._speculation:
            self._speculation.stop()
            self._speculation = None

    def _report(self, status: Status) -> None:
        if self.peer and self._speculation:
            chars = status.prefilled_chars
            ours = {
                "prefilled_chars": chars and min(chars, len(self.peer.box))
            }  # less a guessed end
            self.peer.send(status.model_copy(update=ours | {"debounce_ms": self.peer.debounce_ms}))

    def _position(self, replaces: str | None) -> int | None:
        """Where in the history a message would go; None if it replaces no turn that we have."""
        if replaces is None:
            return len(self.record.turns)
        return next((at for at, turn in enumerate(self.record.turns) if turn.id == replaces), None)

    def _chat(self, position: int, text: str) -> Chat:
        own = self._user.system if self._user else None
        return build_chat(
            self._services.system if own is None else own, self.record.turns[:position], text
        )

    def _check_length(self, text: str) -> None:
        limit = self._services.settings.message_chars
        if len(text) > limit:
            raise EarlyfillError("too_long", f"Shorten the message to {limit} characters.")


def _done(turn: StoredTurn) -> Done:
    return Done(id=turn.id, text=turn.reply, reason=turn.reason, stats=turn.stats)
