"""Predicts an application's next request: its last one, the reply, and the text in the box."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import NamedTuple, TypeAlias

from pydantic_core import from_json

from ..core import Mode, Request
from ..openai_format import Json, is_text_part, with_text
from .meaning import BEFORE_THE_TEXT, LAST, first_difference

Read: TypeAlias = Callable[[Json], Request]

_MISSES_TO_STOP = 2  # in a row


def last_from(role: str, request: Request, before: int | None = None) -> int | None:
    places = reversed(range(len(request.messages[:before])))
    return next((at for at in places if request.messages[at].role == role), None)


@dataclass(frozen=True)
class Habits:
    """What an application does to a message, as far as its requests have shown."""

    prefix: str = ""  # what it put around the last message, such as passages or the time
    suffix: str = ""
    trims_text: bool = False
    trims_reply: bool | None = None
    keeps_additions: bool = False  # whether the prefix and suffix stay in the history

    def spelt(self, text: str) -> str:
        return text.strip() if self.trims_text else text

    def around(self, text: str) -> str:
        return self.prefix + self.spelt(text) + self.suffix


class Hint(NamedTuple):
    request: Request
    typed: str  # what it holds of the box
    mode: Mode


class Prediction:
    """For the message after `request`. `before` is the prediction that was made for `request`."""

    def __init__(
        self, request: Request, typed: str, reply: Json, before: "Prediction | None", read: Read
    ) -> None:
        at = last_from("user", request)
        assert at is not None
        assert request.original
        self.reply: str = reply.get("content") or ""
        self._asked, self._typed = request.messages[at].text, typed
        self.habits = habits = _learn(request, at, typed, before)
        body = from_json(request.original.body)
        self._misses, self._difference = 0, None
        self._stable_prefix = habits.prefix
        if before and before.is_continued_by(request):
            first = read(body | {"messages": body["messages"][: at + 1]})  # before any tool calls
            if difference := first_difference(before._drafted(typed), first):
                self._misses, self._difference = before._misses + 1, difference
            self._stable_prefix = commonprefix([habits.prefix, before.habits.prefix])  # noqa: RUF071
        self._next = read(body | {"messages": self._messages(body["messages"], request, at, reply)})

    def is_continued_by(self, request: Request) -> bool:
        at = last_from("assistant", request, last_from("user", request))
        return at is not None and request.messages[at].text.strip() == self.reply.strip()

    def hint(self, text: str) -> Hint | None:
        """After misses, only what stayed the same is warmed, until a prediction is right again."""
        if self._misses < _MISSES_TO_STOP:
            return Hint(self._drafted(text), text, "draft")
        if self._difference in BEFORE_THE_TEXT:
            return None
        if self._difference == LAST and self._stable_prefix != self.habits.prefix:
            return Hint(self._next.with_last_text(self._stable_prefix), "", "prefill")
        stable = self.habits.prefix + self.habits.spelt(text)
        return Hint(self._next.with_last_text(stable), text, "prefill")

    def _drafted(self, text: str) -> Request:
        return self._next.with_last_text(self.habits.around(text))

    def _messages(self, messages: list[Json], request: Request, at: int, reply: Json) -> list[Json]:
        habits, asked = self.habits, messages[at]
        trims = habits.trims_text if habits.trims_reply is None else habits.trims_reply
        answer: Json = {"role": "assistant", "content": ""}
        if (earlier := last_from("assistant", request, at)) is not None:
            # It is likely to get the same fields as the reply before it, such as the reasoning.
            answer = {name: reply.get(name, old) for name, old in messages[earlier].items()}
            answer.pop("tool_calls", None)
            answer["content"] = ""
        following = with_text(asked, "")
        if isinstance(parts := following.get("content"), list):  # without its attachments
            following = following | {"content": list(filter(is_text_part, parts))}
        return [
            *messages[:at],
            asked if habits.keeps_additions else with_text(asked, habits.spelt(self._typed)),
            *messages[at + 1 :],
            with_text(answer, self.reply.strip() if trims else self.reply),
            following,
        ]


def _learn(request: Request, at: int, typed: str, before: Prediction | None) -> Habits:
    habits, asked = before.habits if before else Habits(), request.messages[at].text
    if typed != typed.strip() and asked != habits.around(typed):
        habits = replace(habits, trims_text=typed not in asked)
    prefix, found, suffix = asked.rpartition(habits.spelt(typed))
    habits = replace(habits, prefix=prefix, suffix=suffix if found else "")
    if not found:  # it was respelt, as Markdown for instance, and will be stored that way
        habits = replace(habits, keeps_additions=True)
    if before and before.is_continued_by(request):
        reply, previous = last_from("assistant", request, at), last_from("user", request, at)
        if reply is not None and before.reply != before.reply.strip():
            habits = replace(habits, trims_reply=request.messages[reply].text != before.reply)
        if previous is not None and before._asked.strip() != before._typed.strip():
            habits = replace(
                habits, keeps_additions=request.messages[previous].text == before._asked
            )
    return habits
