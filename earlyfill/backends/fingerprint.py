"""A fingerprint stands for a prompt without its text, and tells where two prompts part."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

from pydantic_core import to_json

from ..core import Request
from ..text import shared_length
from ..wire.interface import WireRequest

_LEAST_BLOCK, _BLOCK_SHARE = 256, 16  # blocks grow along a message, so that a long one has few
_LONGEST_ITEM = 20_000  # a longer one is an image, which has far fewer tokens than its bytes say


class Fingerprint(NamedTuple):
    """It has a hash for each block of the system prompt, the tools and the turns, in that order."""

    hashes: Sequence[int] = array("q")
    ends: Sequence[int] = array("q")  # of each block, in characters
    tools: int = 0  # a hash, or 0 if there are none
    start_chars: int = 0  # of the system prompt and the tools, which other chats may have too

    @classmethod
    def of(cls, request: Request) -> Self:
        texts = [each.text for each in request.messages]
        tools: object = [vars(each) for each in request.tools]
        if isinstance(request, WireRequest):
            tools, turns = request.body.get("tools"), request.wire.turns(request.body)
            for at, turn in enumerate(turns[: len(texts)]):
                if not texts[at] and request.messages[at].role != "user":  # a call, or its result
                    texts[at] = to_json(turn)[:_LONGEST_ITEM].decode("latin-1")
        roles = [each.role for each in request.messages]
        at = next((n for n, role in enumerate(roles) if role not in ("system", "developer")), 0)
        listed = to_json(tools).decode() if tools else ""
        start = cls().then(*zip(roles[:at], texts[:at], strict=True), ("tools", listed))
        start = start._replace(tools=hash(listed), start_chars=start.chars)
        return start.then(*zip(roles[at:], texts[at:], strict=True))

    @property
    def chars(self) -> int:
        return self.ends[-1] if self.ends else 0

    def then(self, *turns: tuple[str, str]) -> Self:
        """Return it with more turns, each a role and a text. Applications trim those at will."""
        blocks = [(role, block) for role, text in turns for block in _blocks(text.strip())]
        ends = accumulate((len(block) for _, block in blocks), initial=self.chars)
        return self._replace(
            hashes=array("q", [*self.hashes, *map(hash, blocks)]),
            ends=array("q", [*self.ends, *list(ends)[1:]]),
        )

    def up_to(self, chars: int) -> Self:
        blocks = bisect_right(self.ends, chars)
        return self._replace(hashes=self.hashes[:blocks], ends=self.ends[:blocks])

    def shared_chars(self, other: Self) -> int:
        """Return where the two part, at the start of that block."""
        blocks = shared_length(self.hashes, other.hashes)
        return self.ends[blocks - 1] if blocks else 0

    def chars_beyond(self, other: Self) -> int:
        """Return how much of this prompt the other doesn't start with."""
        return self.chars - self.shared_chars(other)


def _blocks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        yield text[start : (start := start + max(_LEAST_BLOCK, start // _BLOCK_SHARE))]
