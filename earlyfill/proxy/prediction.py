"""Predicts an application's next request: its last one, the reply, and the text in the box."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

from pydantic_core import from_json

from ..core import Mode, Request
from ..openai_format import Json, is_text_part, with_text
from ..text import shared_length
from .habits import Habits
from .meaning import BEFORE_THE_TEXT, LAST, first_difference

Read: TypeAlias = Callable[[Json], Request]

_MISSES_TO_STOP = 2  # in a row


def last_from(role: str, request: Request, before: int | None = None) -> int | None:
    places = reversed(range(len(request.messages[:before])))
    return next((at for at in places if request.messages[at].role == role), None)


class Exchange(NamedTuple):
    typed: str
    request: Request  # whose last user's message carries that text
    reply: Json


class Hint(NamedTuple):
    request: Request
    typed: str  # what it holds of the box
    mode: Mode


class Prediction:
    """For the message after an exchange. `before` is the one that was made for that exchange."""

    def __init__(self, last: Exchange, before: Self | None, usual: Habits, read: Read) -> None:
        typed, request, reply = last
        at = last_from("user", request)
        assert at is not None
        assert request.original
        body = from_json(request.original.body)
        self._asked, self._reply = request.messages[at].text, str(reply.get("content") or "")
        self.user = request.user
        self.is_new_chat = last_from("assistant", request, at) is None
        self.habits: Habits = before.habits if before else usual
        if before and not before.is_continued_by(request):
            before = None
        self._learn_sending(typed, before)
        self._stable_chars = len(self._prefix)
        self._misses: int = 0
        self._difference: str | None = None
        if before:
            self._learn_storing(request, at, before)
            self._stable_chars = shared_length(self._prefix, before._prefix)
            first = read(body | {"messages": body["messages"][: at + 1]})  # before any tool calls
            self._difference = first_difference(before._drafted(typed), first)
            self._misses = before._misses + 1 if self._difference else 0
        self._next = read(body | {"messages": self._messages(body["messages"], last, at)})

    def is_continued_by(self, request: Request) -> bool:
        at = last_from("assistant", request, last_from("user", request))
        return at is not None and request.messages[at].text.split() == self._reply.split()

    def hint(self, text: str) -> Hint | None:
        """After misses, only what stayed the same is warmed, until a prediction is right again."""
        typed = self.habits.sent.apply(text)
        if self._misses < _MISSES_TO_STOP:
            return Hint(self._drafted(text), typed, "draft")
        if self._difference in BEFORE_THE_TEXT:
            return None
        if self._difference == LAST and self._stable_chars < len(self._prefix):
            typed = ""
        stable = self._prefix[: self._stable_chars] + typed
        return Hint(self._next.with_last_text(stable), typed, "prefill")

    def _drafted(self, text: str) -> Request:
        return self._next.with_last_text(self._around(self.habits.sent.apply(text)))

    def _around(self, text: str) -> str:
        return self._prefix + text + self._suffix

    def _learn_sending(self, typed: str, before: Self | None) -> None:
        """Also finds what the application put around the text, such as passages or the time."""
        asked, sent = self._asked, self.habits.sent
        # From the weakest evidence to the strongest, since the later overrules the earlier.
        sent = sent.seeing(typed, lambda each: each in asked).seeing(typed, asked.__eq__)
        if before:
            sent = sent.seeing(typed, lambda each: before._around(each) == asked)
        self.habits = self.habits._replace(sent=sent)
        prefix, found, suffix = asked.rpartition(sent.apply(typed))
        self._prefix: str = prefix
        self._suffix: str = suffix if found else ""
        self._bare: str = found or asked

    def _learn_storing(self, request: Request, at: int, before: Self) -> None:
        habits, messages = self.habits, request.messages
        if (reply := last_from("assistant", request, at)) is not None:
            replies = habits.reply.seeing(before._reply, messages[reply].text.__eq__)
            habits = habits._replace(reply=replies)
        if (asked := last_from("user", request, at)) is not None:
            stored = messages[asked].text
            if before._asked != before._bare:
                habits = habits._replace(stores_additions=stored.split() == before._asked.split())
            habits = habits._replace(
                stored=habits.stored.seeing(before._kept(habits), stored.__eq__)
            )
        self.habits = habits

    def _kept(self, habits: Habits) -> str:
        return self._asked if habits.stores_additions else self._bare

    def _messages(self, messages: list[Json], last: Exchange, at: int) -> list[Json]:
        answer: Json = {"role": "assistant"}
        if (earlier := last_from("assistant", last.request, at)) is not None:
            # It is likely to get the same fields as the reply before it, such as the reasoning.
            answer = {name: last.reply.get(name, old) for name, old in messages[earlier].items()}
            answer.pop("tool_calls", None)
        following = with_text(messages[at], "")
        if isinstance(parts := following.get("content"), list):  # without its attachments
            following = following | {"content": list(filter(is_text_part, parts))}
        return [
            *messages[:at],
            with_text(messages[at], self.habits.stored.apply(self._kept(self.habits))),
            *messages[at + 1 :],
            answer | {"content": self.habits.reply.apply(self._reply)},
            following,
        ]
