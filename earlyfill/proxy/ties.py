"""A page is tied to a conversation by finding the text that it sent in a completion."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from ..core import Message, ToolCall
from ..errors import EarlyfillError
from ..metrics import Metrics
from ..settings import Settings
from ..wire.interface import WireRequest
from .channels import KEPT_HINTS, Channels
from .page import LATE_SECONDS, SEND_SECONDS, Evidence, Page, Send, words_of
from .prediction import Exchange, Prediction, Read, last_from
from .spellings import EDITOR_SPELLINGS, AppSpellings

_QUOTED_CHARS = 8  # a shorter text would be found in other people's requests
_SENDER_SECONDS = 120  # a send that came a moment late is looked for when the reply ends
_QUOTE_REACH = 4096  # a quote is looked for this far from either end of the message


class Arrival(NamedTuple):
    """This is a completion, and the sends that it carried best when it came."""

    request: WireRequest
    at: float
    evidence: Evidence
    sends: list[Send]

    @property
    def page(self) -> Page | None:
        is_sure = len(self.sends) == 1 and self.evidence >= Evidence.QUOTES_AND_CONTINUES
        return self.sends[0].page if is_sure else None


class Ties:
    def __init__(
        self, channels: Channels, read: Read, settings: Settings, metrics: Metrics
    ) -> None:
        self._channels, self._read, self._settings = channels, read, settings
        self._pages: set[Page] = set()
        self._senders: set[Page] = set()  # those that may have a recent send
        self._sizes: dict[Page, int] = {}  # of their last requests, the oldest first
        self._usual = {False: AppSpellings(), True: EDITOR_SPELLINGS}  # by whether it is an editor
        metrics.typing_sockets.labels("tied").set_function(self._count_tied)
        metrics.typing_sockets.labels("untied").set_function(
            lambda: len(self._pages) - self._count_tied()
        )

    def open(self) -> Page:
        self._pages.add(page := Page(self._channels, self._settings.mode, self._senders))
        return page

    def close(self, page: Page) -> None:
        self._pages.remove(page)
        self._senders.discard(page)
        self._sizes.pop(page, None)
        page.leave()

    def arrive(self, request: WireRequest) -> Arrival | None:
        """Return None if the reply is of no interest to any page."""
        if not self._pages or request.size > self._settings.max_hint_size:
            return None
        now = asyncio.get_running_loop().time()
        self._senders -= {
            page
            for page in self._senders
            if not page.sends or now - page.sends[-1].at > _SENDER_SECONDS
        }
        arrival = self._match(request, now)
        if len(arrival.sends) == 1:
            arrival.sends[0].claim = arrival.evidence
        return arrival

    def begin(self, arrival: Arrival) -> None:
        """Its conversation moves on, so what was predicted for it is out of date."""
        if arrival.evidence >= Evidence.QUOTES_AND_CONTINUES:
            for send in arrival.sends:
                send.page.untie()

    def answer(self, arrival: Arrival, reply: Message) -> None:
        """Tie the page, if just one has sent this text. Sends that came a moment late count too."""
        late = self._match(arrival.request, arrival.at)
        evidence = max(arrival.evidence, late.evidence)
        best = (each for each in (late, arrival) if each.evidence == evidence)
        sends = {send.page: send for each in best for send in each.sends}
        if len(sends) != 1:
            return
        ((page, send),) = sends.items()
        if send.claim > evidence or send not in page.sends:
            return
        if any(isinstance(part, ToolCall) for part in reply.parts):  # the results will follow
            send.claim, send.at = Evidence.NONE, asyncio.get_running_loop().time()
            self._senders.add(page)
            return
        send.claim = evidence
        with suppress(EarlyfillError):  # the next request can't be sent early
            exchange = Exchange(send.text, arrival.request, reply)
            prediction = Prediction(exchange, send.before, self._usual[page.is_editor], self._read)
            page.tie(send, prediction)
            self._usual[page.is_editor] = prediction.spellings
            self._make_room(page, arrival.request.size + len(reply.text))
        if evidence == Evidence.EQUALS:
            send.before = None  # no better completion can come

    def _make_room(self, page: Page, size: int) -> None:
        self._sizes[page] = max(size, self._sizes.pop(page, 0))  # a send may keep an earlier one
        while sum(self._sizes.values()) > KEPT_HINTS * max(self._settings.max_hint_size, 2**24):
            del self._sizes[oldest := next(iter(self._sizes))]
            oldest.leave()

    def _match(self, request: WireRequest, at: float) -> Arrival:
        sends = (send for page in self._senders for send in page.sends)
        recent = [each for each in sends if -LATE_SECONDS <= at - each.at <= SEND_SECONDS]
        last, reach = last_from("user", request), self._settings.message_chars + _QUOTE_REACH
        text = request.messages[last].text if recent and last is not None else ""
        asked = words_of(text if len(text) <= 2 * reach else f"{text[:reach]} {text[-reach:]}")
        found = {each: _evidence(each, request, asked) for each in recent}
        found = {send: evidence for send, evidence in found.items() if evidence > send.claim}
        best = max(found.values(), default=Evidence.NONE)
        by_page = {send.page: send for send, evidence in found.items() if evidence == best}
        return Arrival(request, at, best, list(by_page.values()))

    def _count_tied(self) -> int:
        return sum(page.prediction is not None for page in self._pages)


def _evidence(send: Send, request: WireRequest, asked: str) -> Evidence:
    sent, reach = send.words, len(send.words) + _QUOTE_REACH
    if len(sent) > len(asked) or (send.before and send.before.caller != request.key.caller):
        return Evidence.NONE
    if sent == asked:
        return Evidence.EQUALS
    if asked.find(sent, -reach) < 0 and (len(asked) <= reach or asked.find(sent, 0, reach) < 0):
        return Evidence.NONE
    if send.before and send.before.is_continued_by(request):
        return Evidence.QUOTES_AND_CONTINUES
    if len(sent) < _QUOTED_CHARS:
        return Evidence.NONE
    is_streamed = any(request.body.get(name) for name in request.wire.form_fields)
    return Evidence.QUOTES_AND_STREAMS if is_streamed else Evidence.QUOTES
