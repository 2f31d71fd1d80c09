"""Decides whose tokens go into the next forward pass."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .guesses import NO_GUESS, Guess
from .jobs import Generation, Prefill
from .requests import Request, Submission
from .sequence import Sequence


@dataclass(frozen=True)
class PassSizes:
    """Tokens in one pass. A submit waits for the pass in flight, so all are short."""

    reply: int = 64  # larger passes are no faster by the token, and stall other replies
    speculative: int = 16
    guessing: int = 8  # up to here a pass is bound by memory, so guesses ride almost free
    tile: int = 4  # and so they do in the rest of the last tile of rows


class Share(NamedTuple):
    sequence: Sequence
    request: Request
    tokens: list[int]
    needs_logits: bool
    guess: Guess = NO_GUESS


def plan_pass(waiting: Iterable[Sequence], sizes: PassSizes) -> list[Share]:
    """Replies, else typing, else drafts. `waiting` starts with the longest unserved."""
    replies: list[Share] = []
    typing: list[Share] = []
    drafts: list[Share] = []
    for sequence in waiting:
        if (request := sequence.request) and (tokens := sequence.missing):
            speculation = drafts if isinstance(request.job, Generation) else typing
            kind = replies if isinstance(request, Submission) else speculation
            kind.append(Share(sequence, request, tokens, not isinstance(request.job, Prefill)))
    if replies:
        decoding = [want for want in replies if len(want.tokens) == 1]
        shares = decoding + _fill([want for want in replies if len(want.tokens) > 1], sizes.reply)
    else:
        shares = _fill(typing or drafts, sizes.speculative)
    return _add_guesses(shares, sizes)


def _fill(wants: list[Share], room: int) -> list[Share]:
    """Short wants go first, so that nobody waits behind a paste; long ones take turns."""
    shares = []
    for want in sorted(wants, key=lambda want: len(want.tokens) > room):
        if len(want.tokens) <= room:
            shares.append(want)
        elif room > 0:
            shares.append(want._replace(tokens=want.tokens[:room], needs_logits=False))
        room -= len(want.tokens)
    return shares


def _add_guesses(shares: list[Share], sizes: PassSizes) -> list[Share]:
    rows = sum(len(share.tokens) for share in shares)
    room = max(sizes.guessing - rows, -rows % sizes.tile)
    for index, share in enumerate(shares):
        if room > 0 and share.needs_logits and isinstance(share.request.job, Generation):
            guess = share.request.job.guess(share.sequence.drafts, room)
            shares[index] = share._replace(guess=guess)
            room -= len(guess.tokens)
    return shares
