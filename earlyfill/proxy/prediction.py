"""An application's next request is predicted from its last one, the reply, and the box's text."""

from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple, Self, TypeAlias

from ..core import Message, Mode, Request
from ..text import shared_length
from ..wire.interface import Envelope, Json, Wire, WireRequest
from .channels import BEFORE_THE_TEXT, LAST, first_difference
from .spellings import AppSpellings

Read: TypeAlias = Callable[[Wire, Json, Envelope, int], WireRequest]

_MISSES_TO_STOP = 2  # in a row


def last_from(role: str, request: Request, before: int | None = None) -> int | None:
    places = reversed(range(len(request.messages[:before])))
    return next((at for at in places if request.messages[at].role == role), None)


class Exchange(NamedTuple):
    typed: str
    request: WireRequest  # whose last user's message carries that text
    reply: Message


class Hint(NamedTuple):
    request: WireRequest
    typed: str  # what it holds of the box
    mode: Mode


class Prediction:
    """A prediction is for the message after an exchange. `before` was made for that exchange."""

    def __init__(
        self, last: Exchange, before: Self | None, usual: AppSpellings, read: Read
    ) -> None:
        typed, request, reply = last
        at = last_from("user", request)
        assert at is not None
        wire, body, size = request.wire, request.body, request.size + len(reply.text)
        self._asked, self._reply = request.messages[at].text, reply.text
        self.owner, envelope = request.key.owner, request.envelope
        self.spellings: AppSpellings = before.spellings if before else usual
        if before and not before.is_continued_by(request):
            before = None
        self._learn_sending(typed, before)
        self._stable_chars = len(self._prefix)
        self._misses: int = 0
        self._difference: str | None = None
        if before:
            self._learn_storing(request, at, before)
            self._stable_chars = shared_length(self._prefix, before._prefix)
            turns = wire.turns(body)[: at + 1]  # before any tool calls
            first = read(wire, wire.with_turns(body, turns), envelope, size)
            self._difference = first_difference(before._drafted(typed), first)
            self._misses = before._misses + 1 if self._difference else 0
        self.next_request = read(wire, wire.with_turns(body, self._turns(last, at)), envelope, size)

    def is_continued_by(self, request: Request) -> bool:
        at = last_from("assistant", request, last_from("user", request))
        return at is not None and request.messages[at].text.split() == self._reply.split()

    def hint(self, text: str) -> Hint | None:
        """After misses, only what stayed the same is warmed, until a prediction is right again."""
        typed = self.spellings.sent.apply(text)
        if self._misses < _MISSES_TO_STOP:
            return Hint(self._drafted(text), typed, "draft")
        if self._difference in BEFORE_THE_TEXT:
            return None
        if self._difference == LAST and self._stable_chars < len(self._prefix):
            typed = ""
        stable = self._prefix[: self._stable_chars] + typed
        return Hint(self.next_request.with_last_text(stable), typed, "prefill")

    def _drafted(self, text: str) -> WireRequest:
        return self.next_request.with_last_text(self._around(self.spellings.sent.apply(text)))

    def _around(self, text: str) -> str:
        return self._prefix + text + self._suffix

    def _learn_sending(self, typed: str, before: Self | None) -> None:
        """This also finds what the application put around the text, such as passages."""
        asked, sent = self._asked, self.spellings.sent
        # From the weakest evidence to the strongest, since the later overrules the earlier.
        sent = sent.seeing(typed, lambda each: each in asked).seeing(typed, asked.__eq__)
        if before:
            sent = sent.seeing(typed, lambda each: before._around(each) == asked)
        self.spellings = self.spellings._replace(sent=sent)
        text = sent.apply(typed)  # a message may have only an image
        prefix, found, suffix = asked.rpartition(text) if text else ("", "", "")
        self._prefix: str = prefix
        self._suffix: str = suffix if found else ""
        self._bare: str = found or asked

    def _learn_storing(self, request: Request, at: int, before: Self) -> None:
        spellings, messages = self.spellings, request.messages
        if (reply := last_from("assistant", request, at)) is not None:
            replies = spellings.reply.seeing(before._reply, messages[reply].text.__eq__)
            spellings = spellings._replace(reply=replies)
        if (asked := last_from("user", request, at)) is not None:
            stored = messages[asked].text
            if before._asked != before._bare:
                spellings = spellings._replace(
                    stores_additions=stored.split() == before._asked.split()
                )
            spellings = spellings._replace(
                stored=spellings.stored.seeing(before._kept(spellings), stored.__eq__)
            )
        self.spellings = spellings

    def _kept(self, spellings: AppSpellings) -> str:
        return self._asked if spellings.stores_additions else self._bare

    def _turns(self, last: Exchange, at: int) -> list[Json]:
        wire, turns = last.request.wire, last.request.wire.turns(last.request.body)
        roles = (each.role for each in reversed(last.request.messages[:at]))
        earlier = turns[at - len(list(takewhile("assistant".__eq__, roles))) : at]
        reply = last.reply.with_text(self.spellings.reply.apply(self._reply))
        stored = wire.with_text(turns[at], self.spellings.stored.apply(self._kept(self.spellings)))
        following = wire.next_turns(reply, earlier, turns[at])
        return [*turns[:at], stored, *turns[at + 1 :], *following]
