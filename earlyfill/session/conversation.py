"""One conversation: what a client's messages do to its text box and its reply in progress."""

import asyncio
import logging

from ..backends.interface import Outcome, Owner, Sampling
from ..errors import EarlyfillError
from ..prompt.chat import Chat, with_context
from ..protocol import Done, Error, Input, Limits, Ready, Running, Status, Submit
from ..store.interface import Record, StoredTurn
from .fitting import fitted, halved, turns_in
from .history import History, public_id
from .hooks import Event
from .peer import Peer
from .policy import DEBOUNCE_MS, SATURATED
from .reply import Reply, pieces
from .retrieval import Retrieval
from .services import Services
from .speculation import Box, Speculation
from .user import User

log = logging.getLogger(__name__)


class Conversation:
    def __init__(self, session: str, record: Record, user: User | None, services: Services) -> None:
        self.session = session
        self.peer: Peer | None = None
        self.history = History(public_id(session), record, services.store)
        self._services = services
        id, tenant = self.history.id, user.tenant if user else None
        self._identity = {"conversation": id, "user": user.id if user else None, "tenant": tenant}
        self._slot = services.backend.open(
            Owner(id, record.owner or id, tenant or ""), self._report
        )
        self._speculation: Speculation | None = None
        self._retrieval: Retrieval | None = None
        self._reply: Reply | None = None
        self._writing: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return self._reply is not None

    def attach(self, peer: Peer) -> None:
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
        self._stop_speculating()
        self._stop_retrieving()
        self._slot.forget_unsent()
        if self._reply:
            self._reply.unfollow()

    def edit(self, peer: Peer, edit: Input) -> None:
        box = peer.box[: edit.keep or 0] + edit.text
        self._check_length(box, edit.reply_prefix)
        if peer.preferences.mode == "off":
            return
        if box != peer.box:
            peer.rhythm.key(asyncio.get_running_loop().time())
        if peer.box and not box and self._speculation:  # withdrawn, with all that came of it
            self._speculation.forget()
            self._stop_retrieving()
        peer.box, peer.replaces, peer.typing = box, edit.replaces, True
        if edit.reply_prefix is not None and self._services.settings.allow_client_prefix:
            peer.reply_prefix = edit.reply_prefix
        if not (self._services.keys.allows() or peer.debounce_ms) and self._slot.load > SATURATED:
            peer.debounce_ms = DEBOUNCE_MS
            peer.send(Status(debounce_ms=DEBOUNCE_MS))
        self._speculate()

    def submit(self, peer: Peer, submit: Submit) -> None:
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

        self._stop_speculating()
        retrieval, self._retrieval = self._retrieval or self._new_retrieval(), None
        peer.typing, peer.debounce_ms, peer.reply_prefix = False, 0, submit.reply_prefix
        sampling = peer.preferences.sampling(position, peer.reply_prefix)
        peer.preferences.renew()
        reply = Reply(submit, peer.preferences.mode, peer.preferences.prefix(peer.reply_prefix))
        reply.follow(peer.send)
        writing = self._write(reply, peer.system, position, sampling, retrieval)
        self._reply, self._writing = reply, asyncio.create_task(writing)
        self._writing.add_done_callback(lambda _: self._services.release_reply(owner))
        if retrieval:
            self._writing.add_done_callback(lambda _: retrieval.stop())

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

    async def _write(
        self,
        reply: Reply,
        system: str | None,
        position: int,
        sampling: Sampling,
        retrieval: Retrieval | None,
    ) -> None:
        id, text, hooks = reply.submit.id, reply.submit.text, self._services.hooks
        try:
            if hooks.check_submit:
                await hooks.check(self._event(position, text))
            context = await retrieval.exact(self._event(position, text)) if retrieval else ""
            chat = self.history.chat(system, position, with_context(context, text))
            chat, outcome = await self._answer(reply, chat, sampling, len(context) > len(text))
            turn = reply.finish(outcome, context, dropped_turns=position - turns_in(chat))
            await self.history.add(turn, position, is_followed=self.peer is not None)
        except EarlyfillError as error:
            self._slot.forget_unsent()  # a refused message's draft must not run on
            reply.send(Error.of(error, id))
        except Exception:
            log.exception("A reply failed")
            message = "The server couldn't write a reply. Send the message again."
            reply.send(Error(code="backend_error", message=message, id=id))
        else:
            reply.send(_done(turn))
            self._services.announce(self._identity, reply.mode, turn)
        self._reply = self._writing = None
        self._speculate()  # on what was typed meanwhile

    async def _answer(
        self, reply: Reply, chat: Chat, sampling: Sampling, is_mostly_context: bool
    ) -> tuple[Chat, Outcome]:
        chat = await fitted(self._slot, chat, sampling, submitted=True)
        while True:
            try:
                return chat, await self._slot.reply(chat, sampling, reply.write, reply.cancel)
            except EarlyfillError as error:
                if error.code == "too_long" and turns_in(chat):
                    chat = halved(chat)  # a remote engine's count was only estimated
                elif error.code == "too_long" and is_mostly_context:
                    advice = "The documents for this message are too long for the model."
                    raise EarlyfillError("context_error", advice) from None
                else:
                    raise

    def _speculate(self) -> None:
        peer = self.peer
        if not peer or not peer.typing or self._reply:
            return
        position = self.history.position(peer.replaces)
        if position is None:
            return
        if not self._speculation:
            settings, metrics = self._services.settings, self._services.metrics
            budget = settings.draft_budget if peer.preferences.mode == "draft" else 0
            self._speculation = Speculation(
                self._slot, peer.rhythm, budget, settings.guess_endings, metrics
            )
        text, self._retrieval = peer.box, self._retrieval or self._new_retrieval()
        if self._retrieval:
            self._retrieval.follow(self._event(position, text))
            if self._retrieval.latest is None:
                text = ""  # it will come after the context, so only the history is worth caching
        chat = self.history.chat(peer.system, position, self._with_latest_context(text))
        self._speculation.edit(
            Box(chat, peer.preferences.sampling(position, peer.reply_prefix), text)
        )

    def _new_retrieval(self) -> Retrieval | None:
        hooks = self._services.hooks
        return Retrieval(hooks, self._speculate) if hooks.context else None

    def _with_latest_context(self, text: str) -> str:
        return with_context((self._retrieval and self._retrieval.latest) or "", text)

    def _event(self, position: int, text: str) -> Event:
        return {**self._identity, "history": self.history.before(position), "text": text}

    def _stop_speculating(self) -> None:
        if self._speculation:
            self._speculation.stop()
            self._speculation = None

    def _stop_retrieving(self) -> None:
        if self._retrieval:
            self._retrieval.stop()
            self._retrieval = None

    def _report(self, status: Status) -> None:
        if self.peer and self._speculation:
            # The backend counts the context and a guessed ending too.
            chars = (status.prefilled_chars or 0) - len(self._with_latest_context(""))
            chars = min(max(0, chars), len(self.peer.box))
            ours = {"prefilled_chars": chars, "debounce_ms": self.peer.debounce_ms}
            self.peer.send(status.model_copy(update=ours))

    def _check_length(self, text: str, prefix: str | None) -> None:
        limit = self._services.settings.message_chars
        if max(len(text), len(prefix or "")) > limit:
            raise EarlyfillError("too_long", f"Shorten the message to {limit} characters.")


def _done(turn: StoredTurn) -> Done:
    return Done(id=turn.id, text=turn.reply, reason=turn.reason, stats=turn.stats)
