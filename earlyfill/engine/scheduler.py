"""This module decides whose tokens go into the next forward pass."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .jobs import Generation
from .ngram import NO_PROPOSAL, NgramProposal
from .requests import EngineRequest, Kind
from .sequence import Sequence

_HEAVY_LOAD = 0.5  # a user who has had this much of the engine waits even for others' drafts


@dataclass(frozen=True)
class PassSizes:
    """These limit the tokens in one pass. All are small, as every running reply waits for it."""

    reply: int = 64  # of decoding, and again of prompts; larger passes are no faster by the token
    beside_decoding: int = 16  # of long prompts, while others' replies are being read
    speculative: int = 16
    guessing: int = 8  # up to here a pass is bound by memory, so guesses ride almost free
    tile: int = 4  # the kernels compute this many rows at once, used or not
    guesses_are_cheap: bool = True  # if not, only a draft that has been right so far supplies any


class BatchEntry(NamedTuple):
    sequence: Sequence
    request: EngineRequest
    kind: Kind
    tokens: list[int]
    needs_logits: bool
    guess: NgramProposal = NO_PROPOSAL

    @property
    def rows(self) -> int:
        return len(self.tokens) + len(self.guess.tokens)

    def cut_to(self, rows: int) -> "BatchEntry":
        if len(self.tokens) <= rows:
            return self
        return self._replace(tokens=self.tokens[:rows], needs_logits=False)


def plan_pass(
    waiting: Iterable[Sequence], sizes: PassSizes, now: float, is_overloaded: bool
) -> list[BatchEntry]:
    """Plan replies, and speculation in the rows left over. The longest unserved comes first."""
    sequences = list(waiting)
    replies = list(_wants(each for each in sequences if each.is_replying))
    if not replies:
        return _add_guesses(_speculation(sequences, sizes.speculative, now), sizes)
    entries = _add_guesses(_plan_replies(replies, sizes), sizes)
    room = -sum(entry.rows for entry in entries) % sizes.tile
    # Speculation piles up behind replies, and ranking a hundred typists delays a pass by 4%.
    return entries + _speculation(sequences, room, now) if room and not is_overloaded else entries


def _wants(sequences: Iterable[Sequence]) -> Iterator[BatchEntry]:
    for each in sequences:
        if (request := each.request) and (tokens := each.missing):
            yield BatchEntry(each, request, request.kind, tokens, request.job.needs_logits)


def _speculation(sequences: list[Sequence], room: int, now: float) -> list[BatchEntry]:
    typists = (each for each in sequences if not each.is_replying)
    return _fill(_wants(sorted(typists, key=lambda each: _rank(each, now))), room)


def _rank(sequence: Sequence, now: float) -> tuple[float, bool, bool, float]:
    """Rank the least served tenant first. Within it, typing leads, then the least served user."""
    user, request = sequence.user.read(now), sequence.request
    is_draft = request is not None and request.kind == "draft"
    return sequence.tenant.read(now), user > _HEAVY_LOAD, is_draft, user


def _plan_replies(replies: list[BatchEntry], sizes: PassSizes) -> list[BatchEntry]:
    """Short prompts go first, so that nobody waits behind a paste; long ones take turns."""
    decoding = [want for want in replies if len(want.tokens) == 1][: sizes.reply]
    short = [want for want in replies if 1 < len(want.tokens) <= sizes.reply]
    long = [want for want in replies if len(want.tokens) > sizes.reply]
    prompts = _fill(short, sizes.reply)
    room = sizes.reply - sum(entry.rows for entry in prompts)
    if decoding or prompts:
        room = min(room, sizes.beside_decoding)
    return decoding + prompts + _fill(long, room)


def _fill(wants: Iterable[BatchEntry], room: int) -> list[BatchEntry]:
    entries = []
    for want in wants:
        if room <= 0:
            break
        entries.append(want.cut_to(room))
        room -= len(want.tokens)
    return entries


def _add_guesses(entries: list[BatchEntry], sizes: PassSizes) -> list[BatchEntry]:
    rows = sum(entry.rows for entry in entries)
    room = max(sizes.guessing - rows, -rows % sizes.tile)
    for index, entry in enumerate(entries):
        if room > 0 and entry.needs_logits and isinstance(entry.request.job, Generation):
            job, drafts = entry.request.job, entry.sequence.drafts
            guess = job.guess(drafts, room, sizes.guesses_are_cheap)
            if not (guess.tokens or sizes.guesses_are_cheap) and (padding := -rows % sizes.tile):
                guess = job.guess(drafts, padding, freely=True)  # those rows are computed anyway
            entries[index] = entry._replace(guess=guess)
            room, rows = room - len(guess.tokens), rows + len(guess.tokens)
    return entries
