"""This module guesses a reply's next tokens from text at hand. A wrong guess costs only a row."""

from collections.abc import Sequence
from typing import NamedTuple

_MATCH_LENGTHS = (16, 8, 4, 3, 2)


class NgramProposal(NamedTuple):
    tokens: list[int]
    from_draft: bool


NO_PROPOSAL = NgramProposal([], from_draft=False)


def propose(tokens: Sequence[int], drafts: Sequence[Sequence[int]], count: int) -> NgramProposal:
    """Guess what followed the longest repeat of the last tokens, in a draft or else in `tokens`."""
    # One character to a token, to borrow the speed of `str.rfind`.
    sources = ["".join(map(chr, source)) for source in (*drafts, tokens)]
    for length in _MATCH_LENGTHS:
        ending = sources[-1][-length:]
        for index, source in enumerate(sources):
            if (at := source.rfind(ending, 0, len(source) - 1)) >= 0:
                following = source[at + len(ending) :][:count]
                return NgramProposal(list(map(ord, following)), from_draft=index < len(drafts))
    return NO_PROPOSAL
