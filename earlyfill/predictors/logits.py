"""Asks the model whether a message is finished, and if not, how it may end."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .interface import Ending

Logits: TypeAlias = NDArray[np.float32]
LogitsAfter: TypeAlias = Callable[[list[int]], Awaitable[Logits]]

_WORD_TOKENS = 3  # half a word can be cut into this many tokens where the whole is one
_WORTH_A_PASS = 0.25  # the least chance that a word is complete, for asking what follows it
_WORTH_A_GUESS = 0.7  # the same, for a word that the model completed
_SENTENCE_ENDS = ("?", ".", "!", "\n", "。", "？")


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

    async def endings(self, typed: list[int], probe: LogitsAfter, guess: bool) -> list[Ending]:
        """Costs a pass for each word and not for each key, if `probe` remembers its answers."""
        start, candidates = self._last_word(typed)
        if not len(candidates):
            return await self._endings_after(typed, "", 1.0, probe, guess)
        # Among the tokens that begin with the letters typed, is it this one or a longer one?
        chances = _softmax((await probe(typed[:start]))[candidates])
        complete = float(chances[candidates == typed[-1]].sum()) if start == len(typed) - 1 else 0
        if complete >= _WORTH_A_PASS:
            return await self._endings_after(typed, "", complete, probe, guess)
        if guess and chances.max() >= _WORTH_A_GUESS:
            completed = [*typed[:start], int(candidates[chances.argmax()])]
            rest = self._decode(completed[start - 1 :])[len(self._decode(typed[start - 1 :])) :]
            return await self._endings_after(completed, rest, float(chances.max()), probe, guess)
        return []

    async def _endings_after(
        self, tokens: list[int], rest: str, chance: float, probe: LogitsAfter, guess: bool
    ) -> list[Ending]:
        following = _softmax(await probe(tokens))
        marks = {mark: float(following[token]) for mark, token in self._marks.items()}
        # Models expect a closing mark where people often just press Enter: about half the time.
        ends_here = float(following[self._ends].sum()) + sum(marks.values()) / 2
        endings = [Ending(rest, chance * ends_here)]
        if guess and "?" in marks:  # a full stop is far less often the last
            endings.append(Ending(rest + "?", chance * marks["?"]))
        return endings

    def _last_word(self, typed: list[int]) -> tuple[int, np.ndarray[Any, Any]]:
        """The longest tail that begins some token: where it starts, and those tokens."""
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
