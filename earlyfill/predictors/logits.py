"""This module asks the model whether a message is finished, and if not, how it may end."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .interface import Ending

Logits: TypeAlias = NDArray[np.float32]
LogitsAfter: TypeAlias = Callable[[list[int]], Awaitable[Logits]]
FittedAfter: TypeAlias = Callable[[str], list[Ending]]

_WORD_TOKENS = 3  # half a word can be cut into this many tokens where the whole is one
_WORTH_A_PASS = 0.25  # the least chance that a word is complete, for asking what follows it
_WORTH_A_GUESS, _GUESSED_LETTERS = 0.5, 3  # the same for a word that the model completes
_WORTH_ASKING = 0.01  # the least chance, by the fitted predictor, that a message ends with a word
_SENTENCE_ENDS = ("?", ".", "!", "\n", "。", "？")
# From a logistic regression on the fitting part of the chat traces, with SmolLM2-360M.
_FITTED_POWER, _MODEL_POWER = 0.4, 0.46
_SCALES = {"": 1.2, ".": 1.4, "?": 4.5, "!": 2.5}


class LogitsPredictor:
    def __init__(self, tokenizer: Any, end_tokens: Collection[int], size: int) -> None:
        """`size` is the number of logits, which need not be the tokenizer's size."""
        self._added = set(tokenizer.get_added_vocab().values())
        self._spell = tokenizer.convert_ids_to_tokens
        ordinary = (token for token in range(size) if token not in self._added)
        self._sorted = np.array(sorted(filter(self._spell, ordinary), key=self._spell))
        self._decode = tokenizer.decode
        self._ends = [token for token in end_tokens if token < size]
        after_word = {
            mark: tokenizer.encode(f"a{mark}", add_special_tokens=False) for mark in _SENTENCE_ENDS
        }
        self._marks = {mark: tokens[1] for mark, tokens in after_word.items() if len(tokens) == 2}

    async def endings(
        self, typed: list[int], probe: LogitsAfter, fitted: FittedAfter, guess: bool
    ) -> list[Ending] | None:
        """Return the likely endings, or None if the tokens don't show which word is being typed.

        This costs a pass for each word and not for each key, if `probe` remembers its answers.
        `fitted` gives the fitted predictor's endings, if so many more letters complete the word.
        """
        start, candidates = self._last_word(typed)
        if not len(candidates):
            return None
        # Among the tokens that begin with the letters typed, is it this one or a longer one?
        chances = _softmax((await probe(typed[:start]))[candidates])
        complete = float(chances[candidates == typed[-1]].sum()) if start == len(typed) - 1 else 0
        rest, chance, tokens = "", complete, typed
        if complete < _WORTH_A_PASS:
            chance, tokens = (
                float(chances.max()),
                [*typed[:start], int(candidates[chances.argmax()])],
            )
            rest = self._decode(tokens[start - 1 :])[len(self._decode(typed[start - 1 :])) :]
            if not (guess and chance >= _WORTH_A_GUESS and 0 < len(rest) <= _GUESSED_LETTERS):
                return []
        endings = fitted(rest)
        if sum(each.chance for each in endings) >= _WORTH_ASKING:
            endings = self._weigh(endings, _softmax(await probe(tokens)))
        return [Ending(rest + mark, chance * ends_so) for mark, ends_so in endings]

    def _weigh(self, fitted: list[Ending], following: Logits) -> list[Ending]:
        """Blend the model, best at where a sentence ends, with `fitted`, best at its mark."""
        marks = {mark: float(following[token]) for mark, token in self._marks.items()}
        total = min(float(following[self._ends].sum()) + sum(marks.values()), 0.9999) + 1e-6
        goes_on = 1 - sum(each.chance for each in fitted)
        odds = [
            _SCALES[mark]
            * (chance / goes_on) ** _FITTED_POWER
            * (total / (1 - total)) ** _MODEL_POWER
            * (marks.get(mark, 0) / total + 0.01 if mark else 1)
            for mark, chance in fitted
        ]
        return [
            Ending(x.rest, each / (1 + sum(odds))) for x, each in zip(fitted, odds, strict=True)
        ]

    def _last_word(self, typed: list[int]) -> tuple[int, np.ndarray[Any, Any]]:
        """Find the longest tail that begins some token. Return its start, and those tokens."""
        for start in range(max(1, len(typed) - _WORD_TOKENS), len(typed)):
            if self._added.isdisjoint(typed[start:]):
                letters = "".join(self._spell(typed[start:]))
                first, end = self._rank(letters), self._rank(letters + "\U0010ffff")
                if first < end:
                    return start, self._sorted[first:end]
        return len(typed), self._sorted[:0]

    def _rank(self, letters: str) -> int:
        return bisect_left(self._sorted, letters, key=lambda token: self._spell(int(token)))


def _softmax(logits: Logits) -> Logits:
    weights: Logits = np.exp(logits - logits.max())
    weights /= weights.sum()
    return weights
