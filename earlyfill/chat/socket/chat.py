"""A chat translates between the messages of the WebSocket protocol and a conversation."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict

from ... import protocol as wire
from ...comparison import is_held_out
from ...core import MODES, Progress, Text, User
from ...errors import ClosingError, EarlyfillError
from ..client_state import ClientState, HeldDrafts, Notice, ReplyPiece
from ..conversation import Conversation
from ..registry import ConversationRegistry, owners_session
from ..reply import SentMessage
from ..stores.interface import StoredTurn
from ..trial import set_up
from .sent_drafts import SentDrafts


class Chat:
    """A chat serves one client, from its `hello` on."""

    _conversation: Conversation

    def __init__(
        self,
        registry: ConversationRegistry,
        send: Callable[[wire.ServerMessage], None],
        hello: wire.Hello,
        user: User | None,
        system: str | None,
    ) -> None:
        self._registry, self._send = registry, send
        self._settings = settings = registry.services.settings
        self._mode = mode = min(
            hello.mode or settings.chosen_mode, settings.chosen_mode, key=MODES.index
        )
        self._check_hello(hello, user)
        sampling = settings.sampling((hello.options or wire.Options()).as_sampling())
        wants_drafts = bool(hello.drafts) and settings.send_drafts and mode == "draft"
        self.client = ClientState(
            self._notify, mode, sampling, user, system, settings.reply_prefix, wants_drafts
        )
        self.client.model = hello.model or ""
        self._sent_drafts = SentDrafts(send, registry.services.metrics)
        self._debounce_ms = 0  # what the client has been asked for, until its next submit
        self._listing: asyncio.Task[None] | None = None

    async def join(self, hello: wire.Hello | None = None) -> None:
        """Open the conversation that the hello asks for, or without one, a new one."""
        asked = hello or wire.Hello(protocol=wire.VERSION)
        conversation = await self._registry.join(self.client, asked.session, bool(asked.if_free))
        self._conversation, trial = conversation, asked.trial
        self._debounce_ms = 0
        is_out = not trial and is_held_out(conversation.history.id.encode(), self._settings.holdout)
        self.client.mode = "off" if is_out else self._mode
        is_usual = not trial and self._mode == self._settings.chosen_mode
        self.client.is_held_out = is_out if is_usual else None
        if trial:
            await self._set_up(trial)
        info, sent = self._registry.services.backend.info, conversation.reply
        limits = wire.Limits(
            message_chars=self._settings.message_chars, context_tokens=info.context_tokens
        )
        owner = self.client.owner
        ready = wire.Ready(
            session=conversation.session,
            mode=self.client.mode,
            model=self.client.model or info.model,
            limits=limits,
            history=[
                wire.Turn(**turn.shown(), reasoning=turn.reasoning or None)
                for turn in conversation.history.record.turns
            ],
            running=wire.Running(**sent.message._asdict()) if sent else None,
            user=hashlib.sha256(owner.encode()).hexdigest()[:32] if owner else None,
            can_list=self._registry.can_list(self.client),
            drafts=(self.client.wants_drafts and not is_out) or None,
            trials=self._settings.allow_trials or None,
        )
        self._send(ready)

    def leave(self) -> None:
        if self._listing:
            self._listing.cancel()
        self._registry.leave(self.client, self._conversation)

    def edit(self, edit: wire.Input) -> None:
        editor = self._conversation.editor
        assert editor
        text = editor.text[: edit.keep or 0] + edit.text
        self._check_length(text, edit.reply_prefix)
        if self.client.mode == "off":
            return
        state = self._conversation.box.session.state
        debounce = self._registry.services.debounce.count_key(id(self), state, self._debounce_ms)
        if debounce > self._debounce_ms:
            self._debounce_ms = debounce
            self._notify(Progress())
        prefix = edit.reply_prefix if self._settings.allow_client_prefix else None
        editor.edit(text, edit.replaces, prefix)

    def submit(self, submit: wire.Submit) -> None:
        message = SentMessage(submit.id, submit.text, submit.replaces, submit.reply_prefix)
        self._note_submit(submit)
        if not self._conversation.replay(self.client, message):
            self._check_submit(message)
            self._conversation.submit(message)
            self._debounce_ms = 0

    def refuse(self, submit: wire.Submit, error: EarlyfillError) -> None:
        self._note_submit(submit)
        self._end(wire.Error.of(error, submit.id))

    def cancel(self, cancel: wire.Cancel) -> None:
        error = EarlyfillError("cancelled", "The reply was stopped, and nothing was stored.")
        self._conversation.cancel(self.client, cancel.id, error if cancel.discard else None)

    def list_conversations(self, id: str) -> None:
        """This runs in a task of its own, so that no submit waits for the store behind it."""
        if not self._registry.can_list(self.client):
            raise EarlyfillError("forbidden", "This server keeps no list of your conversations.")
        if self._listing and not self._listing.done():
            raise EarlyfillError("busy", "Wait for the answer to the last list.")
        self._listing = asyncio.create_task(self._send_list(id))

    async def delete(self) -> None:
        try:
            await self._registry.delete(self._conversation)
        except EarlyfillError as error:  # it has left memory, so it must be resumed from the store
            raise ClosingError(error.code, error.message) from None
        await self.join()

    def _check_hello(self, hello: wire.Hello, user: User | None) -> None:
        """Without sign-in, whoever gets this far could name any model through the APIs."""
        allows_trials, own = self._settings.allow_trials, self._registry.services.backend.info.model
        if hello.trial and (hello.session or not allows_trials):
            raise ClosingError("forbidden", "A trial needs --allow-trials, and takes no session.")
        if hello.model not in (None, own) and (own or (user and not allows_trials)):
            raise ClosingError("forbidden", "This server doesn't let a client choose that model.")

    async def _set_up(self, trial: wire.Trial) -> None:
        services = self._registry.services
        with ExitStack() as failure, ExitStack() as counted:
            failure.callback(self.leave)
            services.replies.admit(self.client.owner)
            counted.callback(services.replies.release, self.client.owner)
            await set_up(self._conversation, self.client, services, trial.history, trial.cold)
            failure.pop_all()

    async def _send_list(self, id: str) -> None:
        try:
            found = await self._registry.list_conversations(self.client)
        except EarlyfillError as error:
            self._send(wire.Error.of(error, id))
            return
        here = self._conversation
        listed = [
            wire.Listed(
                session=here.session if each.id == here.history.id else owners_session(each.id),
                title=each.title,
                updated=each.saved,
            )
            for each in found
        ]
        self._send(wire.Conversations(id=id, conversations=listed))

    def _note_submit(self, submit: wire.Submit) -> None:
        if self.client.wants_drafts:
            self._sent_drafts.note_submit(submit)

    def _check_submit(self, message: SentMessage) -> None:
        if not message.text.strip():
            raise EarlyfillError("bad_message", "The message is empty. Type something first.")
        self._check_length(message.text, message.reply_prefix)
        if message.reply_prefix and not self._settings.allow_client_prefix:
            raise EarlyfillError("forbidden", "This server doesn't take a reply_prefix.")

    def _check_length(self, text: str, prefix: str | None) -> None:
        limit = self._settings.message_chars
        if max(len(text), len(prefix or "")) > limit:
            raise EarlyfillError("too_long", f"Shorten the message to {limit} characters.")

    def _notify(self, notice: Notice) -> None:
        match notice:
            case ReplyPiece(id, piece):
                kind = wire.Delta if isinstance(piece, Text) else wire.Reasoning
                self._send(kind(id=id, text=piece.text))
            case Progress():
                self._send(wire.Status(**vars(notice), debounce_ms=self._debounce_ms))
            case HeldDrafts(drafts):
                self._sent_drafts.update(drafts)
            case StoredTurn():
                stats = wire.Stats(**asdict(notice.stats))
                self._end(
                    wire.Done(id=notice.id, text=notice.reply, reason=notice.reason, stats=stats)
                )
            case EarlyfillError():
                self._end(wire.Error.of(notice))

    def _end(self, message: wire.Done | wire.Error) -> None:
        self._sent_drafts.note_end(message)
        self._send(message)
