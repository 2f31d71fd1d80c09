"""This module describes what a slot has cached, so that a warm-up starts where the cache ends."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ...core import Messages, Request
from ...text import shared_length
from ...wire.interface import WireRequest
from .call import Call

_BLOCK_CHARS = 64
_OPENING_CHARS = 256


class Outline(NamedTuple):
    """An outline has a hash and a length for each part of a chat, and none of its text."""

    hashes: Sequence[int] = ()
    lengths: Sequence[int] = ()
    common_parts: int = 0  # the tools and the system prompt, which other chats may have too

    @classmethod
    def of(cls, request: Request) -> Self:
        """The first message's opening is a part of its own, since its end may be a clock."""
        key = dict(request.key.fields) if isinstance(request, WireRequest) else {}
        first, *others = (each.text for each in request.messages)
        texts = [first[:_OPENING_CHARS], first[_OPENING_CHARS:], *others]
        hashes = [hash(key.get("tools", request.tools)), *map(hash, texts)]
        has_system = request.messages[0].role != "user"
        return cls(array("q", hashes), array("q", [0, *map(len, texts)]), 1 + 2 * has_system)

    def shared_parts(self, other: Self) -> int:
        return shared_length(self.hashes, other.hashes) if self.hashes and other.hashes else 0

    def chars_beyond(self, other: Self) -> int:
        """Return how much of this chat's text the other doesn't start with."""
        return sum(self.lengths[self.shared_parts(other) :])


class PromptHashes(NamedTuple):
    """This stands for a prompt as the engine's template writes it."""

    blocks: Sequence[int] = array("q")
    chars: int = 0

    @classmethod
    def of(cls, prompt: str) -> Self:
        ends = range(_BLOCK_CHARS, len(prompt) + 1, _BLOCK_CHARS)
        return cls(
            array("q", [hash(prompt[end - _BLOCK_CHARS : end]) for end in ends]), len(prompt)
        )

    def up_to(self, chars: int) -> Self:
        return self._replace(blocks=self.blocks[: chars // _BLOCK_CHARS], chars=chars)

    def shared_chars(self, other: Self) -> int:
        """A last block that isn't whole has no hash, and is taken to be equal."""
        blocks = shared_length(self.blocks, other.blocks)
        if blocks == min(len(self.blocks), len(other.blocks)):
            return min(self.chars, other.chars)
        return blocks * _BLOCK_CHARS


@dataclass
class Contents:
    """A sent request is kept as it is, and is rendered only if a warm-up needs its hashes."""

    outline: Outline
    prompt: PromptHashes = field(default_factory=PromptHashes)
    sent: Call | None = None
    reply: str = ""


def fingerprints(chat: Messages) -> Sequence[int]:
    """Return a hash for each message, by which a chat is known without keeping its text."""
    return array("q", [hash((each.role, each.text)) for each in chat])


def cached_chars(chat: Messages, warmed: Messages, answered: Sequence[int]) -> int:
    """Return how much of a chat's text is cached, after a warm-up and a reply for those chats."""
    whole = shared_length(chat, warmed)
    chars = sum(len(message.text) for message in chat[:whole])
    if whole < min(len(chat), len(warmed)):
        chars += shared_length(chat[whole].text, warmed[whole].text)
    if whole >= len(chat) - 1 or not answered:
        return chars
    whole = shared_length(fingerprints(chat), answered)
    return max(chars, sum(len(each.text) for each in chat[: whole + (whole == len(answered))]))
