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
# A page may hide or rewrite code, formulas, thinking, list numbers, and any line with markup.
_BLOCKS = re.compile(
    r"```.*?(?:```|\Z)|~~~.*?(?:~~~|\Z)|\$\$.*?(?:\$\$|\Z)|\\\[.*?(?:\\\]|\Z)"
    r"|<think>.*?(?:</think>|\Z)|\A\s*\{.*",
    re.DOTALL,
)
_MARKUP = re.compile(r"[<$\\@[\]]|&#?\w{1,32};|://|www\.|:\w{1,32}:")
_LIST_NUMBER = re.compile(r"[\s>*+-]*\d+[.)](?!\S)")
_LONGEST_TURN, _READ_CHARS, _KEPT_PHRASES = 2**18, 2**13, 200


@dataclass(frozen=True, eq=False)
class Turn:
    """A turn has checksums of the last phrases that any page would show of one message."""

    digest: int
    phrases: "array[int]"
    letters: int
    is_user: bool


_turns: WeakValueDictionary[int, Turn] = WeakValueDictionary()  # as each request repeats the last


def turn_of(text: str, is_user: bool) -> Turn:
    if turn := _turns.get(digest := hash((text, is_user))):
        return turn
    plain = _BLOCKS.sub("\n", text) if len(text) <= _LONGEST_TURN else ""
    whole_lines = plain.rfind("\n", 0, max(0, len(plain) - _READ_CHARS)) + 1
    lines = (each for each in plain[whole_lines:].split("\n") if not _MARKUP.search(each))
    bare = (line[found.end() :] if (found := _LIST_NUMBER.match(line)) else line for line in lines)
    phrases = ["".join(each.split()) for each in _PHRASE.findall("\n".join(bare))[-_KEPT_PHRASES:]]
    checksums = array("I", [zlib.crc32(each.encode()) for each in phrases])
    _turns[digest] = turn = Turn(digest, checksums, sum(map(len, phrases)), is_user)
    return turn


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
