"""A fingerprint stands for a prompt without its text, and tells where two prompts part."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, starmap
from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, Field
from pydantic_core import to_json

from ..core import Request
from ..text import shared_length
from ..wire.interface import WireRequest

_LEAST_BLOCK, _BLOCK_SHARE = 256, 16  # blocks grow along a message, so that a long one has few
LONGEST_ITEM = 20_000  # a longer one is an image, which has far fewer tokens than its bytes say
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]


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
        contexts: dict[int, list[str]] = {}
        if isinstance(request, WireRequest):
            tools, turns = request.body.get("tools"), request.wire.turns(request.body)
            for at, turn in enumerate(turns[: len(texts)]):
                if not texts[at] and request.messages[at].role != "user":  # a call, or its result
                    texts[at] = to_json(turn)[:LONGEST_ITEM].decode("latin-1")
                elif context := request.wire.context_of(turn):
                    contexts[at] = context
        roles = [each.role for each in request.messages]
        at = next((n for n, role in enumerate(roles) if role not in ("system", "developer")), 0)
        listed = to_json(tools).decode() if tools else ""
        start = cls().then(*zip(roles[:at], texts[:at], strict=True), ("tools", listed))
        start = start._replace(
            tools=_digest("tools", listed) if listed else 0, start_chars=start.chars
        )
        later = range(at, len(texts))
        return start.then(
            *((roles[n], each) for n in later for each in (*contexts.get(n, ()), texts[n]))
        )

    @property
    def chars(self) -> int:
        return self.ends[-1] if self.ends else 0

    def then(self, *turns: tuple[str, str]) -> Self:
        """Return it with more turns, each a role and a text. Applications trim those at will."""
        blocks = [(role, block) for role, text in turns for block in _blocks(text.strip())]
        ends = accumulate((len(block) for _, block in blocks), initial=self.chars)
        return self._replace(
            hashes=array("q", [*self.hashes, *starmap(_digest, blocks)]),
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


class StoredFingerprint(BaseModel):
    blocks: list[tuple[_Int64, _Int64]] = []  # each one's hash and end
    tools: int = 0
    start_chars: int = 0

    @classmethod
    def of(cls, prompt: Fingerprint) -> Self:
        blocks = list(zip(prompt.hashes, prompt.ends, strict=True))
        return cls(blocks=blocks, tools=prompt.tools, start_chars=prompt.start_chars)

    def fingerprint(self) -> Fingerprint:
        hashes, ends = (array("q", [each[at] for each in self.blocks]) for at in (0, 1))
        return Fingerprint(hashes, ends, self.tools, self.start_chars)


def _digest(role: str, block: str) -> int:
    """Python's own hash differs from one process to the next."""
    digest = hashlib.sha256(f"{role} {block}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], signed=True)


def _blocks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        yield text[start : (start := start + max(_LEAST_BLOCK, start // _BLOCK_SHARE))]
