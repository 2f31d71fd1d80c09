"""A page is what one typing socket reports: the text in its box, and what it has sent."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from ..core import MODES, Mode
from ..errors import EarlyfillError
from .channels import Channels
from .prediction import Prediction

SEND_SECONDS = 20  # from a send to its completion, which may wait for retrieval
LATE_SECONDS = 1  # a send may be overtaken by its own completion
_SENDING_SECONDS = 3
_TIE_SECONDS = 1800  # from a reply to the next message


class Evidence(IntEnum):
    """This tells how a completion carries a send. A request for a title quotes the text too."""

    NONE = 0
    QUOTES = 1
    QUOTES_AND_STREAMS = 2
    QUOTES_AND_CONTINUES = 3
    EQUALS = 4


class PageState(Enum):
    UNTIED = auto()  # its text goes nowhere
    TIED = auto()  # each edit is a hint
    SENDING = auto()  # the next message's keys mustn't replace the draft for the one on its way


@dataclass(eq=False)
class Send:
    """A send is what the box held at an Enter or a click. Only a completion shows that it left."""

    page: "Page"
    text: str
    at: float
    before: Prediction | None
    claim: Evidence = Evidence.NONE  # that of the best completion so far
    was_emptied: bool = False  # if not, the completion may be a stranger's with the same text
    after: Prediction | None = None  # waiting for that

    def __post_init__(self) -> None:
        self.words = words_of(self.text)


class Page:
    def __init__(self, channels: Channels, mode: Mode, senders: set["Page"]) -> None:
        """It joins the `senders` at each send, so that no completion has to look at idle pages."""
        self.state, self.text, self.is_editor = PageState.UNTIED, "", False
        self.sends: deque[Send] = deque(maxlen=3)
        self.prediction: Prediction | None = None
        self._channels, self._mode, self._senders = channels, mode, senders
        self._loop = asyncio.get_running_loop()
        self._tied_by: Send | None = None
        self._timers: list[asyncio.TimerHandle] = []

    def edit(self, text: str) -> None:
        self.text = text
        if self.sends and not self.sends[-1].was_emptied and self.sends[-1].words != words_of(text):
            self.sends.pop()  # text that is then edited wasn't sent
        self._hint(is_sent=False)

    def send(self) -> None:
        if not self.text.strip():
            return
        last, now = self.sends[-1] if self.sends else None, self._loop.time()
        self._senders.add(self)
        # One send can be a press, a click and a form's event.
        if not last or last.was_emptied:
            self.sends.append(Send(self, self.text, now, self.prediction))
        elif not last.claim and (last.text != self.text or now - last.at > LATE_SECONDS):
            self.sends[-1] = Send(self, self.text, now, self.prediction)
        self._hint(is_sent=True)

    def emptied_by_send(self) -> None:
        self.text = ""
        if not self.sends or (send := self.sends[-1]).was_emptied:
            self._drop_hint()
            return
        send.was_emptied, after, send.after = True, send.after, None
        if after:
            self.tie(send, after)
        elif self.state is PageState.TIED and not send.claim:
            self.state = PageState.SENDING
            self._timers.append(self._loop.call_later(_SENDING_SECONDS, self._end_sending))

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
        self.state, self.prediction, self._tied_by = PageState.TIED, prediction, send
        self._timers = [self._loop.call_later(_TIE_SECONDS, self.leave)]
        self._hint(is_sent=False)  # for what was typed during the reply

    def untie(self) -> None:
        self._drop_hint()
        self.state, self.prediction, self._tied_by = PageState.UNTIED, None, None
        while self._timers:
            self._timers.pop().cancel()

    def _end_sending(self) -> None:
        self.state, self._timers = PageState.TIED, self._timers[:1]

    def _hint(self, is_sent: bool) -> None:
        if self.state is not PageState.TIED or not self.prediction:
            return
        if not self.text:
            self._drop_hint()
        elif hint := self.prediction.hint(self.text):
            mode = min(hint.mode, self._mode, key=MODES.index)
            with suppress(EarlyfillError):  # the socket must give no sign that it is tied
                self._channels.hint(self, hint.request, hint.typed, mode, is_sent or not hint.typed)

    def _drop_hint(self) -> None:
        if self.prediction:
            self._channels.drop(self._channels.find(self, self.prediction.caller))


def words_of(text: str) -> str:
    return " ".join(text.split())
