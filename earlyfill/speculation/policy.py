"""How much work an unsent message is worth, and when. Plain arithmetic."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..backends.interface import PrefillUntil
from ..predictors.interface import GONE_SECONDS, Ending
from ..predictors.punctuation import ends_sentence

# The chance that the message is final, and the characters of reply that this is worth:
# the first word, a line to start reading, and a paragraph.
_DEPTHS = ((0.005, 1), (0.04, 72), (0.97, 320))
LIKELY = 0.25  # from here on, a draft may spend the budget's reserve
_GUESS_DISCOUNT = 0.5  # a guess buys only a head start over drafting once the keys have come

_STARTING_KEYS = 32  # a message starts with this many keys' budget, as a paste is only one
_RESERVE_KEYS = 16


@dataclass
class Budget:
    """Forward passes for one message. Only keys earn them, so an idle box can't keep spending."""

    passes_per_key: float
    keys: int = _STARTING_KEYS

    def left(self, spent: int, *, with_reserve: bool) -> int:
        keys = self.keys if with_reserve else self.keys - _RESERVE_KEYS
        return int(keys * self.passes_per_key) - spent


class Step(NamedTuple):
    """After `silence` seconds without a key, draft `chars` characters for the text plus `rest`."""

    silence: float
    chars: int
    rest: str
    likely: bool


def prefill_until(text: str) -> PrefillUntil:
    if ends_sentence(text):
        return "turn"
    return "words" if text[-1:].isalnum() or text[-1:].isspace() else "text"


def plan_drafts(endings: Iterable[Ending], gap: float, eagerness: float) -> list[Step]:
    """In the order of time. At an `eagerness` of 2, half the odds are enough for each depth."""
    chances = dict(sorted(endings))  # of two for the same ending, the higher
    as_typed = chances.pop("", 0)
    steps = []
    for needed, chars in _DEPTHS:
        odds = _odds(needed) / eagerness
        # Gaps between keys are about log-logistic: one in 1 + (t / gap)² lasts beyond t.
        # A silence of t multiplies the odds that no key will come by just that.
        silence = gap * math.sqrt(max(0, odds / _odds(as_typed) - 1)) if as_typed else math.inf
        if silence <= GONE_SECONDS:
            steps.append(Step(silence, chars, "", max(as_typed, needed) >= LIKELY))
        rest = max(chances, key=chances.__getitem__, default="")
        if rest and _odds(chances[rest] * _GUESS_DISCOUNT) >= odds and chars > 1:
            steps.append(Step(0, chars, rest, likely=False))
    return sorted(steps, key=lambda step: (step.silence, bool(step.rest), step.chars))


def _odds(chance: float) -> float:
    return chance / max(1 - chance, 1e-9)
