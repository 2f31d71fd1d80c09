"""Ties a page's text box to a conversation, by finding the text that it sent in a completion."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from ..core import Request
from ..errors import EarlyfillError
from ..metrics import Metrics
from ..openai_format import Json
from ..settings import Settings
from .attached_box import LATE_SECONDS, SEND_SECONDS, AttachedBox, Likeness, Send
from .channels import Channels
from .habits import EDITOR_HABITS, Habits
from .prediction import Exchange, Prediction, Read, last_from

_QUOTED_CHARS = 8  # a shorter text would be found in other people's requests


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
        self._usual = {False: Habits(), True: EDITOR_HABITS}  # by whether the box is an editor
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
        send.claim, box = likeness, send.box
        with suppress(EarlyfillError):  # the next request can't be sent early
            exchange = Exchange(send.text, arrival.request, reply)
            prediction = Prediction(exchange, send.before, self._usual[box.is_editor], self._read)
            box.tie(send, prediction)
            self._usual[box.is_editor] = prediction.habits
        if likeness == Likeness.EQUALS:
            send.before = None  # no better completion can come

    def _match(self, request: Request, is_streamed: bool, at: float) -> Arrival:
        sends = [send for box in self._boxes for send in box.sends]
        recent = [each for each in sends if -LATE_SECONDS <= at - each.at <= SEND_SECONDS]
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
    if send.before and send.before.user != request.user:
        return Likeness.NONE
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
