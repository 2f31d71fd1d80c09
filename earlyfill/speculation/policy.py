"""A policy tells which drafts are worth their cost, and when. It is plain arithmetic.

A draft is worth the share of the wait that it is expected to save, less the price of the work that
it is expected to waste. `benchmarks/simulator.py` is for tuning the constants.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

from ..predictors.interface import GONE_SECONDS, Ending

LIKELY = 0.25  # from this chance on, a draft may spend the budget's reserve
LINE_CHARS = 72

_PARAGRAPH_CHARS, _SURE_ODDS = 320, 30
_PROMPT_PASSES, _LINE_PASSES = 1.5, 16  # a draft's first text takes longer than a plain pass
_FIRST_TEXT_WORTH = 0.5  # against the first line
_NEARLY_BEST = 0.9  # of the best worth, for which a draft that can pause starts earlier
_SILENCES = (0, 0.05, 0.1, 0.16, 0.25, 0.4, 0.6, 0.8, 1, 1.3, 1.7, 2.2, GONE_SECONDS)
_LEAST_SECONDS = 0.1
_LEAST_GUESS, _CLEAR_GUESS = 0.005, 0.4
_BATCHED_WORTH = 0.4  # of the best guess's, which another in its batch slows a little
_MISSED_GAPS = 3  # of silence, after which a guessed key will hardly come
_LATE_SHARE = 0.2  # of sends, that come later than the sample has it


class Step(NamedTuple):
    """After `silence` seconds without a key, draft up to `chars` characters."""

    silence: float
    chars: int
    likely: bool


class Plan(NamedTuple):
    """A plan has the steps for the typed text followed by `rest`, in the order of time."""

    rest: str
    steps: list[Step]
    worth: float


class _Depth(NamedTuple):
    chars: int
    seconds: float  # that the engine takes to get there
    worth: float
    enough: float  # the share of the best worth for which a draft starts


@dataclass(frozen=True)
class Policy(ABC):
    """A policy holds what is known of the typist and the engine at one key."""

    guess_worth: ClassVar[float]  # tuned for the median wait, which needs an early start

    gap: float  # the median time between keys
    send_delays: tuple[float, ...]  # a sample of the times from a last key to its submit
    engine_seconds: float  # for one unit of the budget
    price: float  # of wasted work, as a share of the wait

    def plans(self, endings: Iterable[Ending], room: int) -> list[Plan]:
        """Return the plans for an engine with `room` for so many drafts at once, the best first."""
        chances = dict(sorted(endings))  # of two for the same ending, the higher
        plans = (
            self._guess(rest, chance) if rest else self._as_typed(chance)
            for rest, chance in chances.items()
            if chance > (_LEAST_GUESS if rest else 0)
        )
        return self._choose(sorted((p for p in plans if p.steps), key=lambda p: -p.worth), room)

    @abstractmethod
    def _choose(self, plans: list[Plan], room: int) -> list[Plan]: ...

    @abstractmethod
    def _depths(self) -> list[_Depth]:
        """Return the points at which a draft can stop."""

    @abstractmethod
    def _wasted(self, depth: _Depth, silence: float) -> float:
        """Return the price of a wrong draft that starts after this silence, if no key comes."""

    def _as_typed(self, chance: float) -> Plan:
        """Waiting gives up some head start, but most wrong drafts are then never begun."""
        steps, total = [], 0.0
        for depth in self._depths():
            worths = [
                chance * self._saved(depth, -silence) - (1 - chance) * self._wasted(depth, silence)
                for silence in _SILENCES
            ]
            if (best := max(worths)) > 0:
                silence = _SILENCES[[each >= depth.enough * best for each in worths].index(True)]
                odds = _odds(chance) / self._stays_silent(silence)
                steps.append(Step(silence, depth.chars, odds >= _odds(LIKELY) or silence >= 0.6))
                total += best
            elif self._silence_until(chance, self.price) <= GONE_SECONDS:
                silence = self._silence_until(chance, self.price / _LATE_SHARE)
                steps.append(Step(min(silence, GONE_SECONDS), depth.chars, likely=True))
        # This takes a paused draft further, and tries one again that has failed.
        if (silence := self._silence_until(chance, _SURE_ODDS)) <= GONE_SECONDS:
            first = min((each.silence for each in steps), default=0)
            steps.append(Step(max(silence, first), _PARAGRAPH_CHARS, likely=True))
        return Plan("", sorted(steps), total)

    def _guess(self, rest: str, chance: float) -> Plan:
        """A guess buys only the time until the next key, after which it could be made better."""
        depth, lead = self._depths()[-1], len(rest) * self.gap
        gain = self.guess_worth * (self._saved(depth, lead) - self._saved(depth, lead - self.gap))
        worth = chance * gain - (1 - chance) * self._wasted(depth, 0)
        return Plan(rest, [Step(0, depth.chars, chance >= LIKELY)] * (worth > 0), worth)

    def _saved(self, depth: _Depth, lead: float) -> float:
        """Return the worth of a right draft that starts `lead` seconds before the last key."""
        return depth.worth * _share_done(round(depth.seconds, 3), lead, self.send_delays)

    def _stays_silent(self, seconds: float) -> float:
        """Return the chance of so long a gap between keys. Gaps are about log-logistic."""
        return 1 / (1 + (seconds / self.gap) ** 2)

    def _silence_until(self, chance: float, odds: float) -> float:
        return self.gap * math.sqrt(max(0, odds / _odds(chance) - 1))


class PassPolicy(Policy):
    """A draft costs the passes that it gets before the next key. The price is that of a line."""

    guess_worth = 4.0

    def _choose(self, plans: list[Plan], room: int) -> list[Plan]:
        least = _BATCHED_WORTH * max((each.worth for each in plans if each.rest), default=0)
        return [each for each in plans if not each.rest or each.worth >= least]

    def _depths(self) -> list[_Depth]:
        one_pass = max(self.engine_seconds, _LEAST_SECONDS / _LINE_PASSES)
        first_text = _Depth(1, _PROMPT_PASSES * one_pass, _FIRST_TEXT_WORTH, _NEARLY_BEST)
        return [first_text, _Depth(LINE_CHARS, _LINE_PASSES * one_pass, 1, _NEARLY_BEST)]

    def _wasted(self, depth: _Depth, silence: float) -> float:
        start, end = (math.atan(each / self.gap) for each in (silence, silence + depth.seconds))
        lines = self.gap * (end - start) / self._depths()[-1].seconds  # up to the next key
        return self.price * (lines + self._stays_silent(silence) / _LINE_PASSES)

    def _guess(self, rest: str, chance: float) -> Plan:
        if (plan := super()._guess(rest, chance)).steps or chance < _CLEAR_GUESS:
            return plan
        return Plan(rest, [Step(2 * self.gap, LINE_CHARS, likely=False)], 0)  # in an idle moment


class RequestPolicy(Policy):
    """A draft costs one request, however soon it is aborted."""

    guess_worth = 8.0

    def _choose(self, plans: list[Plan], room: int) -> list[Plan]:
        """One more draft would end a better one, so the typed text waits until that is unlikely."""
        silence = _MISSED_GAPS * self.gap
        late = [
            plan._replace(steps=[s._replace(silence=max(s.silence, silence)) for s in plan.steps])
            for plan in plans[room:]
            if not plan.rest
        ]
        return plans[:room] + late

    def _depths(self) -> list[_Depth]:
        return [_Depth(LINE_CHARS, max(self.engine_seconds, _LEAST_SECONDS), 1, 1)]

    def _wasted(self, depth: _Depth, silence: float) -> float:
        return self.price * self._stays_silent(silence)


@lru_cache(maxsize=4096)  # every key asks the same
def _share_done(seconds: float, lead: float, delays: tuple[float, ...]) -> float:
    return sum(min(max(0, lead + delay), seconds) for delay in delays) / (seconds * len(delays))


def _odds(chance: float) -> float:
    return chance / max(1 - chance, 1e-9)
