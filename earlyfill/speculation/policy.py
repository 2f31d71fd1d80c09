"""When a message looks finished, and how much of a reply that is worth. Plain arithmetic."""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..backends.interface import Ending, Extent

_QUESTION_MARKS = ("?", "？", "؟")
_FULL_STOPS = (".", "!", "。", "！")

_USUAL_GAP_SECONDS = 0.16  # between keys, until this typist has shown theirs
_GONE_SECONDS = 3.0  # a longer silence is no stronger a sign: the typist may have left

# The chance that the message is final, and the characters of reply that this is worth:
# the first word, a line to start reading, and a paragraph.
_DEPTHS = ((0.005, 1), (0.04, 72), (0.97, 320))
_LIKELY = 0.25  # from here on, a draft may spend the budget's reserve
_GUESS_DISCOUNT = 0.5  # a guess buys only a head start over drafting once the keys have come

_OPENING_KEYS = 32  # a message starts with this many keys' budget, as a paste is only one
_RESERVE_KEYS = 16

CROWDED = 0.5  # the load from other users at which speculation is cut to what pays best
CROWDED_CHARS = 24  # then, text is prefilled in pieces of this size
# Merely receiving a key takes a core from the engine for half a millisecond. So above this load
# and this many keys a second in all, clients are asked to send only when their typist pauses.
SATURATED, SATURATED_KEYS, DEBOUNCE_MS = 0.8, 40, 400
OVERLOAD_DEBOUNCE_MS = 3000  # nothing is done with the keys then, so hardly any should come


class Rhythm:
    """How fast one person types."""

    def __init__(self) -> None:
        self._gaps = deque([_USUAL_GAP_SECONDS] * 5, maxlen=41)
        self.last_key = -math.inf

    def key(self, now: float) -> None:
        if now - self.last_key < _GONE_SECONDS:
            self._gaps.append(now - self.last_key)
        self.last_key = now

    @property
    def gap(self) -> float:
        return statistics.median(self._gaps)


@dataclass
class Budget:
    """Forward passes for one message. Only keys earn them, so an idle box can't keep spending."""

    passes_per_key: float
    keys: int = _OPENING_KEYS

    def left(self, spent: int, *, with_reserve: bool) -> int:
        keys = self.keys if with_reserve else self.keys - _RESERVE_KEYS
        return int(keys * self.passes_per_key) - spent


class Step(NamedTuple):
    """After `silence` seconds without a key, draft `chars` characters for the text plus `rest`."""

    silence: float
    chars: int
    rest: str
    likely: bool


def prefill_extent(text: str) -> Extent:
    if text.endswith(_QUESTION_MARKS + _FULL_STOPS):
        return "turn"
    return "words" if text[-1:].isalnum() or text[-1:].isspace() else "text"


def chance_from_punctuation(text: str) -> float:
    """That a message is final, judged without the model. Rates seen in real typing."""
    last = text.rstrip()[-1:]
    if last in _QUESTION_MARKS:
        return 0.1 if text.endswith(" ") else 0.6
    if last in _FULL_STOPS or text.endswith("\n"):
        return 0.01
    return 0.00005 if text.endswith(" ") else 0.0005


def is_likely(chance: float) -> bool:
    return chance >= _LIKELY


def crowded_silence(text: str, gap: float) -> float:
    """How long a pause must be, on a crowded engine, to be worth the first text of a reply."""
    return 0 if text.endswith(_QUESTION_MARKS + _FULL_STOPS) else min(4 * gap, 0.6)


def plan_drafts(text: str, endings: Iterable[Ending], gap: float, eagerness: float) -> list[Step]:
    """In the order of time. At an `eagerness` of 2, half the odds are enough for each depth."""
    chances = {ending.rest: ending.chance for ending in endings}
    as_typed = max(chances.pop("", 0), chance_from_punctuation(text))
    steps = []
    for needed, chars in _DEPTHS:
        odds = _odds(needed) / eagerness
        # Gaps between keys are about log-logistic: one in 1 + (t / gap)² lasts beyond t.
        # A silence of t multiplies the odds that no key will come by just that.
        silence = gap * math.sqrt(max(0, odds / _odds(as_typed) - 1))
        if silence <= _GONE_SECONDS:
            steps.append(Step(silence, chars, "", is_likely(max(as_typed, needed))))
        rest = max(chances, key=chances.__getitem__, default="")
        if rest and _odds(chances[rest] * _GUESS_DISCOUNT) >= odds and chars > 1:
            steps.append(Step(0, chars, rest, likely=False))
    return sorted(steps, key=lambda step: (step.silence, bool(step.rest), step.chars))


def _odds(chance: float) -> float:
    return chance / max(1 - chance, 1e-9)
