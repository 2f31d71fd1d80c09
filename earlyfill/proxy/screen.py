"""A page reports fingerprints of the phrases that it shows. This module finds turns among them.

frontend/src/attach/screen.ts cuts and hashes a page's text in the same way.
"""

import re
import zlib
from array import array
from dataclasses import dataclass
from weakref import WeakValueDictionary

MOST_FINGERPRINTS = 4000

_PHRASE = re.compile(r"[^\W_]+(?:[ \xa0]+[^\W_]+)*")
# A page may hide or rewrite code, formulas, thinking, list numbers, links and HTML.
_BLOCKS = re.compile(
    r"```.*?(?:```|\Z)|~~~.*?(?:~~~|\Z)|\$\$.*?(?:\$\$|\Z)|\\\[.*?(?:\\\]|\Z)"
    r"|<think>.*?(?:</think>|\Z)|\A\s*\{.*",
    re.DOTALL,
)
_ENCLOSED = re.compile(
    r"\[[^][\n]*\](?:\([^()\n]*\))?|<[^<>\n]*>|\$[^$\n]*\$|\\\([^\n]{0,300}?\\\)"
)
_REWRITTEN = re.compile(
    r"(?:://|www\.|[\w.+-]{1,64}@)[!-~]*|&#?\w{1,32};|:\w{1,32}:|\\\w", re.ASCII
)
_LIST_NUMBER = re.compile(r"^[ \t>*+-]*\d+[.)](?!\S)", re.MULTILINE)
_UNKNOWN = "\ua66e"  # a letter that no text has, which marks a phrase that may be shown otherwise
_LONGEST_TURN, _READ_CHARS, _KEPT_PHRASES = 2**18, 2**13, 200


@dataclass(frozen=True, eq=False)
class Turn:
    """A turn has checksums of the last phrases that any page would show of one message."""

    digest: int
    phrases: "array[int]"
    letters: int
    is_user: bool

    def may_start(self, other: "Turn") -> bool:
        """Tell whether a page may show just this while it writes the other out."""
        whole = max(0, len(self.phrases) - 1)
        is_shorter = self.letters < other.letters and self.phrases[:whole] == other.phrases[:whole]
        return is_shorter or self.phrases == other.phrases


_turns: WeakValueDictionary[int, Turn] = WeakValueDictionary()  # as each request repeats the last


def turn_of(text: str, is_user: bool) -> Turn:
    if turn := _turns.get(digest := hash((text, is_user))):
        return turn
    phrases = _phrases_in(text)[-_KEPT_PHRASES:] if len(text) <= _LONGEST_TURN else []
    checksums = array("I", [zlib.crc32(each.encode()) for each in phrases])
    _turns[digest] = turn = Turn(digest, checksums, sum(map(len, phrases)), is_user)
    return turn


def _phrases_in(markdown: str) -> list[str]:
    def gap(enclosed: re.Match[str]) -> str:
        """A page that leaves it out joins the words on its two sides."""
        following = enclosed.string[enclosed.end() : enclosed.end() + 2].lstrip(" ")
        return _UNKNOWN if following[:1].isalnum() else "\n"

    text = _BLOCKS.sub("\n", markdown)
    text = _UNKNOWN + text[-_READ_CHARS:] if len(text) > _READ_CHARS else text
    text = _REWRITTEN.sub(_UNKNOWN, _ENCLOSED.sub(gap, _LIST_NUMBER.sub("", text)))
    return ["".join(each.split()) for each in _PHRASE.findall(text) if _UNKNOWN not in each]


@dataclass(frozen=True)
class Screen:
    """No salt can make two checksums collide, so a page gains nothing by choosing its own."""

    salt: int
    fingerprints: str  # in the page's order, each as eight hexadecimal digits and a space

    def fingerprint(self, checksum: int) -> str:
        return f"{(checksum ^ self.salt) * 0x9E3779B1 & 0xFFFFFFFF:08x}"

    def find(self, turn: Turn, before: int) -> tuple[int, int] | None:
        """Return where the turn last starts and ends before this place, if all of it is there."""
        start = end = before
        for checksum in reversed(turn.phrases):
            if (at := self.fingerprints.rfind(self.fingerprint(checksum), 0, start)) < 0:
                return None
            start, end = at, (at if start == before else end)
        return start, end
