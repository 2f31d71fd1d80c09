"""A page that has proved its chat is tied to it, and its typing then becomes that chat's hints."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

from pydantic_core import from_json

from ..errors import EarlyfillError
from ..limits import RateLimit
from ..metrics import Metrics
from ..settings import Settings
from ..text import parsed_size
from ..wire.interface import WireRequest
from .channels import KEPT_HINTS, Channels
from .known_chats import Ending, KnownChat, KnownChats
from .page import Page
from .prediction import Exchange, Prediction, Read
from .proof import SEND_SECONDS, Proof, Send
from .spellings import EDITOR_SPELLINGS, AppSpellings
from .tracker import ChatTracker

_TIE_SECONDS = 1800  # then the page has to prove its chat again
_COMPARISONS_A_SECOND = 100_000  # of a screen with a chat, which is a small part of a core


class Arrival(NamedTuple):
    """This is a completion, and the pages that have just sent a text that it carries."""

    chat: KnownChat
    senders: dict[Page, Send]
    page: Page | None  # the one among them that is tied to the chat which it continues

    @property
    def is_typed(self) -> bool:
        """Tell whether it has just what a page sent, and no request for a title around that."""
        return any(each.is_all_of(self.chat.asked) for each in self.senders.values())

    @property
    def origin(self) -> str | None:
        origins = {each.origin for each in self.senders}
        return origins.pop() if len(origins) == 1 else None


class Ties:
    def __init__(
        self,
        channels: Channels,
        tracker: ChatTracker,
        read: Read,
        settings: Settings,
        metrics: Metrics,
    ) -> None:
        self._channels, self._tracker, self._read = channels, tracker, read
        self._settings, self.chats = settings, KnownChats(settings)
        self._pages: set[Page] = set()
        self._senders: set[Page] = set()  # so that no completion has to look at idle pages
        # The size of each tied page's request and the end of its tie, the oldest first.
        self._ties: OrderedDict[Page, tuple[int, asyncio.TimerHandle]] = OrderedDict()
        self._comparisons = RateLimit(_COMPARISONS_A_SECOND, 2)
        self._usual = {False: AppSpellings(), True: EDITOR_SPELLINGS}  # by whether it is an editor
        metrics.typing_sockets.labels("tied").set_function(self._count_tied)
        metrics.typing_sockets.labels("untied").set_function(
            lambda: len(self._pages) - self._count_tied()
        )
        metrics.known_chat_bytes.set_function(lambda: self.chats.bytes)

    def open(self, origin: str) -> Page:
        page = Page(self, self._channels, Proof(self.chats), self._settings.chosen_mode, origin)
        self._pages.add(page)
        return page

    def close(self, page: Page) -> None:
        self._pages.remove(page)
        self._senders.discard(page)
        self._release(page)

    def send(self, page: Page) -> None:
        self._senders.add(page)
        page.send()

    def warm_new_chat(self, page: Page) -> None:
        self._tracker.warm_new_chat(page.origin)

    def prove(self, page: Page) -> None:
        is_allowed = self._comparisons.allows(page.proof.cost)
        proved = page.proof.check(page.sends) if is_allowed else None
        if not proved:
            page.untie()
        elif proved[0] is not page.chat:
            page.untie()
            with suppress(EarlyfillError):  # the next request can't be sent early
                self._tie(page, *proved)

    def arrive(self, request: WireRequest) -> Arrival:
        chat = self.chats.begin(request)
        self._senders -= {
            page
            for page in self._senders
            if not page.sends or chat.at - page.sends[-1].at > SEND_SECONDS
        }
        sends = ((page, page.sends[-1]) for page in self._senders)
        senders = {page: send for page, send in sends if send.is_carried_by(chat)}
        tied = [
            page
            for page in senders
            if page.prediction
            and page.prediction.owner == request.key.owner
            and page.prediction.is_continued_by(request)
        ]
        return Arrival(chat, senders, tied[0] if len(tied) == 1 else None)

    def end(self, arrival: Arrival, request: WireRequest, ending: Ending) -> None:
        """A page may have shown the whole reply a moment before its stream ended."""
        self.chats.end(arrival.chat, request, ending, bool(arrival.senders), self._tracker.bytes)
        if arrival.chat.is_void:  # the message's last completion may follow a slow tool
            for send in arrival.senders.values():
                send.at = asyncio.get_running_loop().time()
        for page in self._pages.intersection(arrival.senders):
            page.check()

    def _tie(self, page: Page, chat: KnownChat, send: Send | None) -> None:
        if not (saved := chat.saved):
            return
        wire, envelope, data, _ = saved
        request = self._read(wire, from_json(data), envelope, parsed_size(data))
        exchange = Exchange(send.text if send else chat.asked, request, saved.reply)
        prediction = Prediction(
            exchange, send.before if send else None, self._usual[page.is_editor], self._read
        )
        self._end_tie(page)
        page.tie(chat, prediction)
        if send:
            page.sent.append(chat.identity)
            self._usual[page.is_editor] = prediction.spellings
        seconds = min(_TIE_SECONDS, self._settings.chat_memory_hours * 3600)
        expiry = asyncio.get_running_loop().call_later(seconds, self._release, page)
        self._ties[page] = request.size + len(saved.reply.text), expiry
        most = KEPT_HINTS * max(self._settings.max_hint_size, 2**24)
        while sum(size for size, _ in self._ties.values()) > most:
            self._release(next(iter(self._ties)))

    def _release(self, page: Page) -> None:
        """Free the requests that the page holds. Its next key can tie it again."""
        self._end_tie(page)
        page.forget_sends()

    def _end_tie(self, page: Page) -> None:
        page.untie()
        if page in self._ties:
            self._ties.pop(page)[1].cancel()

    def _count_tied(self) -> int:
        return sum(page.prediction is not None for page in self._pages)
