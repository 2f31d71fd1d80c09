"""Instructions may quote what a person has written. This module finds where."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

_OPENING_CHARS, _ORDINARY_CHARS, _RARE_CHARS = 32, 24, 12
_TASK_FLAG = re.compile(r"-p|--(print|prompt|task|goal|message|query)")
_RESUMING = ("--continue", "--resume", "--session", "-r", "resume")
_BETWEEN_WORDS = r"(?:\\[nrt]|\\u\w{4}|&#?\w+;|\W)+"  # a quote may be wrapped, or escaped


def resumes(command: Sequence[str]) -> bool:
    """With a value, `-c` is a script or a setting."""
    pairs = pairwise([*command[1:], "-"])
    return any(a.partition("=")[0] in _RESUMING or (a == "-c" and b[:1] == "-") for a, b in pairs)


def tasks_in(command: Sequence[str]) -> Iterator[str]:
    """Yield the arguments that may be a task: quoted, as loose words, or as one rare word."""
    for before, argument in pairwise(command):
        if argument.startswith("-"):
            before, _, argument = argument.partition("=")
        is_option = before.startswith("-") and before != "--" and not _TASK_FLAG.fullmatch(before)
        is_rare = not argument.isascii() or (len(argument) >= _RARE_CHARS and not is_option)
        if (len(argument.split()) > 1 or is_rare) and not os.path.exists(argument):  # noqa: PTH110
            yield argument
    for is_flag, run in groupby(command[1:], lambda each: each.startswith("-")):
        words = [] if is_flag else list(run)
        # The first ones may be a subcommand, or a flag's value.
        yield from (" ".join(words[at:]) for at in range(min(len(words) - 1, 3)))


def quoting(messages: Iterable[str], tasks: Iterable[str]) -> list[re.Pattern[str]]:
    """Return patterns that find the openings of these texts.

    Any instructions may have a message such as "run the tests". So a few short words count as a
    quote only where they are set off, and end their line.
    """
    patterns = [_opening(each) for each in tasks]
    for text in map(str.strip, messages):
        opening = _opening(text)
        is_short = len(text) < _ORDINARY_CHARS and text.isascii()
        if opening and is_short and max(map(len, text.split())) < _RARE_CHARS:
            opening = rf"(?:(?<=: )|(?<=[>\n])|(?<=: \W)){opening}\W{{0,2}}(?:$|</)"
        patterns.append(opening)
    return [re.compile(each, re.IGNORECASE | re.MULTILINE) for each in patterns if each]


def _opening(text: str) -> str:
    start = re.search(r"\w", text)
    words = re.findall(r"\w+", text[start.start() :][:_OPENING_CHARS]) if start else []
    return re.sub(r"[^\0-\x7f]", _or_escaped, _BETWEEN_WORDS.join(words))


def _or_escaped(letter: re.Match[str]) -> str:
    return rf"(?:{letter[0]}|\\*{re.escape(json.dumps(letter[0])[1:-1])})"
