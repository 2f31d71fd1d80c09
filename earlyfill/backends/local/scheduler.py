"""Decides whose tokens go into the next forward pass."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .sequence import Sequence


@dataclass(frozen=True)
class PassSizes:
    """Prompt tokens in one pass. A submit waits for the pass in flight, so both are short."""

    reply: int = 64  # larger passes are no faster by the token, and stall other replies
    speculative: int = 16


class Share(NamedTuple):
    sequence: Sequence
    tokens: list[int]


def plan_pass(waiting: Iterable[Sequence], sizes: PassSizes) -> list[Share]:
    """Replies if there are any, else speculation. `waiting` starts with the longest unserved."""
    wants = [Share(sequence, tokens) for sequence in waiting if (tokens := sequence.missing)]
    replies = [want for want in wants if want.sequence.submission]
    if not replies:
        return _fill(wants, sizes.speculative)
    decoding = [want for want in replies if len(want.tokens) == 1]
    prompts = [want for want in replies if len(want.tokens) > 1]
    return decoding + _fill(prompts, sizes.reply)


def _fill(wants: list[Share], room: int) -> list[Share]:
    """Short wants go first, so that nobody waits behind a paste; long ones take turns."""
    shares = []
    for sequence, tokens in sorted(wants, key=lambda want: len(want.tokens) > room):
        if room:
            shares.append(Share(sequence, tokens[:room]))
            room -= len(shares[-1].tokens)
    return shares
