"""A page is what one typing socket reports: its box's text, what it has sent, and its screen."""

import asyncio
import math
from collections import deque
from contextlib import suppress
from enum import Enum, auto
from typing import Protocol

from ..core import MODES, Mode
from ..errors import EarlyfillError
from .channels import Channels
from .known_chats import KnownChat
from .prediction import Prediction
from .proof import SEND_SECONDS, Proof, Send, words_of
from .screen import Screen

_SENDING_SECONDS, _OWN_CHATS = 3, 256
_FOCUS_SECONDS = 30  # a chat may load this long after its box got the focus


class PageState(Enum):
    UNTIED = auto()  # its text goes nowhere
    TIED = auto()  # its chat's prefix is warmed, and if the chat is its own, each edit is a hint
    SENDING = auto()  # the next message's keys mustn't replace the draft for the one on its way


class PageHost(Protocol):
    def prove(self, page: "Page") -> None:
        """Tie or untie the page, by what it now shows."""

    def warm_new_chat(self, page: "Page") -> None: ...


class Page:
    def __init__(
        self, host: PageHost, channels: Channels, proof: Proof, mode: Mode, origin: str
    ) -> None:
        self.state, self.text, self.is_editor = PageState.UNTIED, "", False
        self.proof, self.origin = proof, origin
        self.sends: deque[Send] = deque(maxlen=3)
        self.chat: KnownChat | None = None
        self.sent: deque[int] = deque(maxlen=_OWN_CHATS)  # the identities of its own completions
        self.prediction: Prediction | None = None
        self._host, self._channels, self._mode = host, channels, mode
        self._loop = asyncio.get_running_loop()
        self._focused_at = -math.inf
        self._sending: asyncio.TimerHandle | None = None
        self._expiry: asyncio.TimerHandle | None = None

    @property
    def owns_chat(self) -> bool:
        """Anyone may be shown a chat. Only a page that has sent its message is sure to own it."""
        return bool(self.chat and self.chat.identity in self.sent)

    def focus(self) -> None:
        self._focused_at = self._loop.time()
        self._work()

    def edit(self, text: str) -> None:
        self.text, self._focused_at = text, -math.inf
        if self.sends and not self.sends[-1].was_emptied and self.sends[-1].words != words_of(text):
            self.sends.pop()  # text that is then edited wasn't sent
        if text:
            self._work()
        elif self.state is PageState.TIED:
            self._drop_hint()

    def send(self) -> None:
        if not self.text.strip():
            return
        if self.sends and not self.sends[-1].was_emptied:
            self.sends.pop()  # one send can be a press, a click and a form's event
        owner = self.chat.owner if self.chat and self.owns_chat else None
        self.sends.append(Send(self.text, self._loop.time(), self.prediction, owner))
        if not self._expiry:
            self._expiry = self._loop.call_later(SEND_SECONDS, self._expire_sends)
        self._focused_at = -math.inf
        if self.state is PageState.TIED:
            self._hint(is_sent=True)

    def emptied_by_send(self) -> None:
        self.text = ""
        if not self.sends or self.sends[-1].was_emptied:
            self._drop_hint()
            return
        self.sends[-1].was_emptied = True
        # Some pages empty the box only after the reply, which has moved the tie on by then.
        if self.state is PageState.TIED and self.sends[-1].before is self.prediction:
            self.state = PageState.SENDING
            self._sending = self._loop.call_later(_SENDING_SECONDS, self._end_sending)

    def show(self, screen: Screen | None) -> None:
        self.proof.show(screen)
        if screen:
            self.check()
        else:
            self.untie()

    def check(self) -> None:
        """The screen or the known chats have changed. A new tie starts work if someone is there."""
        before = self.chat
        self._prove()
        is_writing = self.text or self._loop.time() - self._focused_at < _FOCUS_SECONDS
        is_sent = self.sends and not self.sends[-1].was_emptied  # but still in the box
        if self.chat and self.chat is not before and is_writing and not is_sent:
            self._hint(is_sent=False)

    def tie(self, chat: KnownChat, prediction: Prediction) -> None:
        self.untie()
        self.state, self.chat, self.prediction = PageState.TIED, chat, prediction

    def untie(self) -> None:
        self._drop_hint()
        self.state, self.chat, self.prediction = PageState.UNTIED, None, None
        if self._sending:
            self._sending.cancel()

    def forget_sends(self) -> None:
        self.sends.clear()
        self.proof.forget_sends()
        if self._expiry:
            self._expiry.cancel()
        self._expiry = None

    def _expire_sends(self) -> None:
        """A click on a button that clears the box looks like a send, but its text is unsent."""
        for send in list(self.sends):
            if not send.was_carried and self._loop.time() >= send.at + SEND_SECONDS - 0.01:
                self.sends.remove(send)
        due = min((each.at for each in self.sends if not each.was_carried), default=None)
        self._expiry = self._loop.call_at(due + SEND_SECONDS, self._expire_sends) if due else None

    def _end_sending(self) -> None:
        self.state = PageState.TIED
        self.check()

    def _prove(self) -> None:
        if self.state is not PageState.SENDING:
            self._host.prove(self)

    def _work(self) -> None:
        self._prove()
        if self.state is PageState.UNTIED:
            self._host.warm_new_chat(self)
        elif self.state is PageState.TIED:
            self._hint(is_sent=False)

    def _hint(self, is_sent: bool) -> None:
        """With no text yet, a hint warms the history."""
        assert self.prediction
        if not (hint := self.prediction.hint(self.text if self.owns_chat else "")):
            self._host.warm_new_chat(self)  # the start of its system prompt may still stay the same
            return
        mode = min(hint.mode, self._mode, key=MODES.index)
        with suppress(EarlyfillError):  # the socket must give no sign that it is tied
            self._channels.hint(self, hint.request, hint.typed, mode, is_sent or not hint.typed)

    def _drop_hint(self) -> None:
        if self.prediction:
            self._channels.drop(self._channels.find(self, self.prediction.owner))
