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
_HOLD_SECONDS = 3  # for so long after a send, the next message's keys don't replace its draft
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
    was_emptied: bool = False  # if not, the completion may be a stranger's with the same text
    after: Prediction | None = None  # waiting for that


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
        self._held_until = -math.inf
        self._expiry: asyncio.TimerHandle | None = None

    def edit(self, text: str) -> None:
        self._rhythm.key(self._loop.time(), len(text) - len(self.text))
        self.text = text
        kept = (
            each for each in self.sends if each.was_emptied or each.text.split() == text.split()
        )
        self.sends = deque(kept, self.sends.maxlen)  # text that is then edited wasn't sent
        if self._loop.time() < self._held_until:
            return
        if text:
            self._hint(is_final=False)
        else:
            self._drop_hint()

    def send(self) -> None:
        if not self.text.strip():
            return
        last = self.sends[-1] if self.sends else None
        now = self._loop.time()
        # One send can be a press, a click and a form's event.
        if not last or last.was_emptied:
            self.sends.append(Send(self, self.text, now, self.prediction))
        elif not last.claim and (last.text != self.text or now - last.at > LATE_SECONDS):
            self.sends[-1] = Send(self, self.text, now, self.prediction)
        if now >= self._held_until:
            self._hint(is_final=True)

    def emptied_by_send(self) -> None:
        self.text = ""
        if not self.sends or (send := self.sends[-1]).was_emptied:
            self._drop_hint()
            return
        send.was_emptied, after, send.after = True, send.after, None
        self._held_until = -math.inf if send.claim else self._loop.time() + _HOLD_SECONDS
        if after:
            self.tie(send, after)

    def moved_by_send(self) -> None:
        """A new chat gets its address at its first send. But the click may have been on a chat."""
        is_new_chat = self.prediction and self.prediction.is_new_chat
        if not (is_new_chat and self.sends and self.sends[-1] is self._tied_by):
            self.untie()

    def leave(self) -> None:
        self.sends.clear()
        self.untie()

    def tie(self, send: Send, prediction: Prediction) -> None:
        if not send.was_emptied:
            send.after = prediction
            return
        self.untie()
        self.prediction, self._tied_by = prediction, send
        self._expiry = self._loop.call_later(_TIE_SECONDS, self.leave)
        if self.text:  # typed during the reply
            self._hint(is_final=False)

    def untie(self) -> None:
        self.prediction, self._tied_by, self._held_until = None, None, -math.inf
        self._drop_hint()
        if self._expiry:
            self._expiry.cancel()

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
