"""The text box behind one typing socket: what it holds, what it sent, and the hints for it."""

import asyncio
import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum

from ..core import MODES
from ..errors import EarlyfillError
from ..predictors.interface import Rhythm
from ..settings import Settings
from .channels import ChannelKey, Channels
from .prediction import Prediction

SEND_SECONDS = 20  # from a send to its completion, which may wait for retrieval
LATE_SECONDS = 1  # a send may be overtaken by its own completion
_TIE_SECONDS = 1800  # from a reply to the next message


class Likeness(IntEnum):
    """How a completion carries a send. A request for a title quotes the text too."""

    NONE = 0
    QUOTES = 1
    QUOTES_AND_STREAMS = 2
    QUOTES_AND_CONTINUES = 3
    EQUALS = 4


@dataclass(eq=False)
class Send:
    """What was in the box at an Enter or a click. Only a completion shows that it was sent."""

    box: "AttachedBox"
    text: str
    at: float
    before: Prediction | None
    claim: Likeness = Likeness.NONE  # that of the best completion so far


class AttachedBox:
    """One typing socket. Until it is tied, it only takes note of its text."""

    def __init__(self, channels: Channels, settings: Settings) -> None:
        self.text, self.is_editor = "", False
        self.sends: deque[Send] = deque(maxlen=3)
        self.prediction: Prediction | None = None
        self._channels, self._mode = channels, settings.mode
        self._loop, self._rhythm = asyncio.get_running_loop(), Rhythm()
        self._tied_by: Send | None = None
        self._key: ChannelKey | None = None
        self._is_sending = False  # its draft waits for the completion, whatever is typed meanwhile
        self._expiry: asyncio.TimerHandle | None = None

    def edit(self, text: str) -> None:
        self._rhythm.key(self._loop.time())
        self.text = text
        if self._is_sending:
            return
        if text:
            self._hint(is_final=False)
        else:
            self._forget_unclaimed()
            self._drop_hint()

    def send(self) -> None:
        if not self.text.strip():
            return
        last = self.sends[-1] if self.sends else None
        if last and last.text == self.text and not (last.claim and self._is_past(last)):
            last.at = self._loop.time()  # one send can be a key, a click and a form's event
        else:
            self.sends.append(Send(self, self.text, self._loop.time(), self.prediction))
        if not self._is_sending:
            self._hint(is_final=True)

    def emptied_by_send(self) -> None:
        self.text = ""
        if self.prediction and self.sends and not self.sends[-1].claim:
            self._is_sending = True
            self._untie_after(SEND_SECONDS)

    def moved_by_send(self) -> None:
        """A new chat gets its address at its first send. But the click may have been on a chat."""
        if not (self.sends and self.sends[-1] is self._tied_by):
            self.untie()

    def leave(self) -> None:
        self.sends.clear()
        self.untie()

    def tie(self, send: Send, prediction: Prediction) -> None:
        self.untie()
        self.prediction, self._tied_by = prediction, send
        self._untie_after(_TIE_SECONDS)
        if self.text and self.text != send.text:  # typed during the reply
            self._hint(is_final=False)

    def untie(self) -> None:
        self.prediction, self._tied_by, self._is_sending = None, None, False
        self._drop_hint()
        if self._expiry:
            self._expiry.cancel()

    def _is_past(self, send: Send) -> bool:
        return self._loop.time() - send.at > LATE_SECONDS or send is self._tied_by

    def _forget_unclaimed(self) -> None:
        """The user has deleted the text, so it wasn't sent."""
        self.sends = deque((each for each in self.sends if each.claim), self.sends.maxlen)

    def _untie_after(self, seconds: float) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._expiry = self._loop.call_later(seconds, self.leave)

    def _hint(self, is_final: bool) -> None:
        if not (hint := self.prediction and self.prediction.hint(self.text)):
            return
        typing = self._rhythm.typing(hint.typed)
        if is_final or not hint.typed:  # there is no later key to wait for
            typing = typing._replace(last_key=-math.inf)
        self._key = ChannelKey(self, hint.request.user)
        with suppress(EarlyfillError):  # the socket must give no sign that it is tied
            mode = min(hint.mode, self._mode, key=MODES.index)
            self._channels.predict(self, hint.request, typing, mode)

    def _drop_hint(self) -> None:
        if self._key:
            self._channels.drop(self._key)
