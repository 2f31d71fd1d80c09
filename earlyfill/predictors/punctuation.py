"""Judges a message by its last mark, at no cost. The rates were seen in real typing."""

from ..core import Request
from .interface import Ending, Typing

_QUESTION_MARKS = ("?", "？", "؟")
_FULL_STOPS = (".", "!", "。", "！")


def ends_sentence(text: str) -> bool:
    return text.endswith(_QUESTION_MARKS + _FULL_STOPS)


async def predict_from_punctuation(_request: Request, typing: Typing) -> list[Ending]:
    text, last = typing.text, typing.text.rstrip()[-1:]
    if last in _QUESTION_MARKS:
        return [Ending("", 0.1 if text.endswith(" ") else 0.6)]
    if last in _FULL_STOPS or text.endswith("\n"):
        return [Ending("", 0.01)]
    return [Ending("", 0.00005 if text.endswith(" ") else 0.0005)]
