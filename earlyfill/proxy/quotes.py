"""Instructions may quote what a person has written. This module finds where."""

import json
import re
from collections.abc import Iterable

_OPENING_CHARS, _ORDINARY_CHARS, _RARE_CHARS = 32, 24, 12
_BETWEEN_WORDS = r"(?:\\[nrt]|\\u\w{4}|&#?\w+;|\W)+"  # a quote may be wrapped, or escaped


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
