"""Ties a page's text box to a conversation, by finding the text that it sent in a completion."""

import asyncio
import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ..core import MODES, Request
from ..errors import EarlyfillError
from ..metrics import Metrics
from ..openai_format import Json
from ..predictors.interface import Rhythm
from ..settings import Settings
from .channels import ChannelKey, Channels
from .prediction import Prediction, Read, last_from

SEND_SECONDS = 20  # from a send to its completion, which may wait for retrieval
TIE_SECONDS = 1800  # from a reply to the next message
_LATE_SECONDS = 1  # a send may be overtaken by its own completion
_QUOTED_CHARS = 8  # a shorter text would be found in other people's requests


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
        self.text = ""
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
        self._untie_after(TIE_SECONDS)
        if self.text and self.text != send.text:  # typed during the reply
            self._hint(is_final=False)

    def untie(self) -> None:
        self.prediction, self._tied_by, self._is_sending = None, None, False
        self._drop_hint()
        if self._expiry:
            self._expiry.cancel()

    def _is_past(self, send: Send) -> bool:
        return self._loop.time() - send.at > _LATE_SECONDS or send is self._tied_by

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


class Arrival(NamedTuple):
    """A completion, and the sends that it carried best when it came."""

    request: Request
    is_streamed: bool
    at: float
    likeness: Likeness
    sends: list[Send]

    @property
    def box(self) -> AttachedBox | None:
        is_sure = len(self.sends) == 1 and self.likeness >= Likeness.QUOTES_AND_CONTINUES
        return self.sends[0].box if is_sure else None


class Ties:
    def __init__(
        self, channels: Channels, read: Read, settings: Settings, metrics: Metrics
    ) -> None:
        self._channels, self._read, self._settings = channels, read, settings
        self._boxes: set[AttachedBox] = set()
        metrics.typing_sockets.labels("tied").set_function(self._count_tied)
        metrics.typing_sockets.labels("untied").set_function(
            lambda: len(self._boxes) - self._count_tied()
        )

    def open(self) -> AttachedBox:
        self._boxes.add(box := AttachedBox(self._channels, self._settings))
        return box

    def close(self, box: AttachedBox) -> None:
        self._boxes.remove(box)
        box.leave()

    def arrive(self, request: Request, is_streamed: bool) -> Arrival | None:
        """None if the reply is of no interest to any box."""
        assert request.original
        if not self._boxes or len(request.original.body) > self._settings.max_hint_size:
            return None
        arrival = self._match(request, is_streamed, asyncio.get_running_loop().time())
        if len(arrival.sends) == 1:
            arrival.sends[0].claim = arrival.likeness
        return arrival

    def begin(self, arrival: Arrival) -> None:
        """Its conversation moves on, so what was predicted for it is out of date."""
        if arrival.likeness >= Likeness.QUOTES_AND_CONTINUES:
            for send in arrival.sends:
                send.box.untie()

    def answer(self, arrival: Arrival, reply: Json) -> None:
        """Tie the box, if just one has sent this text. Sends that came a moment late count too."""
        late = self._match(arrival.request, arrival.is_streamed, arrival.at)
        likeness = max(arrival.likeness, late.likeness)
        sends = {
            s.box: s for each in (late, arrival) if each.likeness == likeness for s in each.sends
        }
        if len(sends) != 1:
            return
        (send,) = sends.values()
        if send.claim > likeness or send not in send.box.sends:
            return
        if reply.get("tool_calls"):  # the application will ask again, with the results
            send.claim, send.at = Likeness.NONE, asyncio.get_running_loop().time()
            return
        send.claim = likeness
        with suppress(EarlyfillError):  # the next request would be refused, as too long
            send.box.tie(
                send, Prediction(arrival.request, send.text, reply, send.before, self._read)
            )
        if likeness == Likeness.EQUALS:
            send.before = None  # no better completion can come

    def _match(self, request: Request, is_streamed: bool, at: float) -> Arrival:
        sends = [send for box in self._boxes for send in box.sends]
        recent = [each for each in sends if -_LATE_SECONDS <= at - each.at <= SEND_SECONDS]
        last = last_from("user", request)
        asked = _words(request.messages[last].text) if recent and last is not None else ""
        found = {each: _likeness(each, request, asked, is_streamed) for each in recent}
        found = {send: likeness for send, likeness in found.items() if likeness > send.claim}
        best = max(found.values(), default=Likeness.NONE)
        by_box = {send.box: send for send, likeness in found.items() if likeness == best}
        return Arrival(request, is_streamed, at, best, list(by_box.values()))

    def _count_tied(self) -> int:
        return sum(box.prediction is not None for box in self._boxes)


def _likeness(send: Send, request: Request, asked: str, is_streamed: bool) -> Likeness:
    sent = _words(send.text)
    if sent == asked:
        return Likeness.EQUALS
    if sent not in asked:
        return Likeness.NONE
    if send.before and send.before.is_continued_by(request):
        return Likeness.QUOTES_AND_CONTINUES
    if len(sent) < _QUOTED_CHARS:
        return Likeness.NONE
    return Likeness.QUOTES_AND_STREAMS if is_streamed else Likeness.QUOTES


def _words(text: str) -> str:
    return " ".join(text.split())
