"""Which drafts are worth their cost, and when. Plain arithmetic.

A draft is worth the share of the wait that it is expected to save, less the price of the work that
it is expected to waste. `benchmarks/simulator.py` is for tuning the constants.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ..backends.interface import PrefillUntil
from ..predictors.interface import GONE_SECONDS, Ending
from ..predictors.marks import ends_sentence

LIKELY = 0.25  # from this chance on, a draft may spend the budget's reserve
LINE_CHARS = 72

_PARAGRAPH_CHARS, _SURE_ODDS = 320, 30
_PROMPT_PASSES, _LINE_PASSES = 1.5, 16  # a draft's first text takes longer than a plain pass
_FIRST_TEXT_WORTH = 0.5  # against the first line
_GUESS_WORTH = 4.0  # tuned for the median wait, which only an early start brings near zero
_NEARLY_BEST = 0.9  # of the best worth, for which an engine that can pause starts earlier
_SILENCES = (0, 0.05, 0.1, 0.16, 0.25, 0.4, 0.6, 0.8, 1, 1.3, 1.7, 2.2, GONE_SECONDS)
_LEAST_SECONDS = 0.1
_LEAST_GUESS, _CLEAR_GUESS = 0.005, 0.4
_LATE_SHARE = 0.2  # of sends, that come later than the sample has it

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
    """After `silence` seconds without a key, draft up to `chars` characters."""

    silence: float
    chars: int
    likely: bool


class Plan(NamedTuple):
    """The steps for the typed text followed by `rest`, in the order of time."""

    rest: str
    steps: list[Step]
    worth: float

    def delayed(self, silence: float) -> "Plan":
        steps = [each._replace(silence=max(each.silence, silence)) for each in self.steps]
        return self._replace(steps=steps)


class _Depth(NamedTuple):
    chars: int
    seconds: float  # that the engine takes to get there
    worth: float


@dataclass(frozen=True)
class Outlook:
    """What is known of the typist and the engine at one key."""

    gap: float  # the median time between keys
    send_delays: tuple[float, ...]  # a sample of the times from a last key to its submit
    engine_seconds: float  # for a pass if the engine can pause, and else to the first text
    can_pause: bool
    price: float  # of a wasted line if the engine can pause, and else of a wasted request

    def plans(self, endings: Iterable[Ending]) -> list[Plan]:
        """The best first."""
        chances = dict(sorted(endings))  # of two for the same ending, the higher
        plans = (
            self._guess(rest, chance) if rest else self._as_typed(chance)
            for rest, chance in chances.items()
            if chance > (_LEAST_GUESS if rest else 0)
        )
        return sorted((each for each in plans if each.steps), key=lambda each: -each.worth)

    def _as_typed(self, chance: float) -> Plan:
        """Waiting gives up some head start, but most wrong drafts are then never begun."""
        steps, total = [], 0.0
        for depth in self._depths():
            worths = [
                chance * self._saved(depth, -silence) - (1 - chance) * self._wasted(depth, silence)
                for silence in _SILENCES
            ]
            if (best := max(worths)) > 0:
                enough = _NEARLY_BEST * best if self.can_pause else best
                silence = _SILENCES[[each >= enough for each in worths].index(True)]
                odds = _odds(chance) / self._stays_silent(silence)
                steps.append(Step(silence, depth.chars, odds >= _odds(LIKELY) or silence >= 0.6))
                total += best
            elif self._silence_until(chance, self.price) <= GONE_SECONDS:
                silence = self._silence_until(chance, self.price / _LATE_SHARE)
                steps.append(Step(min(silence, GONE_SECONDS), depth.chars, likely=True))
        # For an engine that can't pause, this only tries a draft again that has failed.
        if (silence := self._silence_until(chance, _SURE_ODDS)) <= GONE_SECONDS:
            if steps and not self.can_pause:
                silence = max(silence, steps[0].silence)
            steps.append(Step(silence, _PARAGRAPH_CHARS, likely=True))
        return Plan("", sorted(steps), total)

    def _guess(self, rest: str, chance: float) -> Plan:
        """It buys only the time until the next key, after which it could be guessed better."""
        depth, lead = self._depths()[-1], len(rest) * self.gap
        gain = _GUESS_WORTH * (self._saved(depth, lead) - self._saved(depth, lead - self.gap))
        worth = chance * gain - (1 - chance) * self._wasted(depth, 0)
        if worth <= 0 and self.can_pause and chance >= _CLEAR_GUESS:  # worth an idle moment
            return Plan(rest, [Step(2 * self.gap, depth.chars, likely=False)], 0)
        return Plan(rest, [Step(0, depth.chars, chance >= LIKELY)] * (worth > 0), worth)

    def _depths(self) -> list[_Depth]:
        if not self.can_pause:
            return [_Depth(LINE_CHARS, max(self.engine_seconds, _LEAST_SECONDS), 1)]
        one_pass = max(self.engine_seconds, _LEAST_SECONDS / _LINE_PASSES)
        first_text = _Depth(1, _PROMPT_PASSES * one_pass, _FIRST_TEXT_WORTH)
        return [first_text, _Depth(LINE_CHARS, _LINE_PASSES * one_pass, 1)]

    def _saved(self, depth: _Depth, lead: float) -> float:
        """For a right draft that starts `lead` seconds before the last key."""
        return depth.worth * _share_done(round(depth.seconds, 3), lead, self.send_delays)

    def _wasted(self, depth: _Depth, silence: float) -> float:
        """For a wrong draft that starts after this silence, unless a key comes first."""
        begun = self._stays_silent(silence)
        if not self.can_pause:
            return self.price * begun
        start, end = (math.atan(each / self.gap) for each in (silence, silence + depth.seconds))
        lines = self.gap * (end - start) / self._depths()[-1].seconds  # up to the next key
        return self.price * (lines + begun / _LINE_PASSES)

    def _stays_silent(self, seconds: float) -> float:
        """The chance of so long a gap between keys. Gaps are about log-logistic."""
        return 1 / (1 + (seconds / self.gap) ** 2)

    def _silence_until(self, chance: float, odds: float) -> float:
        return self.gap * math.sqrt(max(0, odds / _odds(chance) - 1))


def prefill_until(text: str) -> PrefillUntil:
    if ends_sentence(text):
        return "turn"
    return "words" if text[-1:].isalnum() or text[-1:].isspace() else "text"


@lru_cache(maxsize=4096)  # every key asks the same
def _share_done(seconds: float, lead: float, delays: tuple[float, ...]) -> float:
    return sum(min(max(0, lead + delay), seconds) for delay in delays) / (seconds * len(delays))


def _odds(chance: float) -> float:
    return chance / max(1 - chance, 1e-9)
