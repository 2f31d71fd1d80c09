"""The default predictor is a logistic model of how messages end. `benchmarks/fit.py` fits it."""

import json
import math
from functools import cache
from importlib.resources import files
from typing import Any

from .features import Context, features, state_of, words_in
from .interface import Ending, Typing
from .marks import closing_mark
from .vocabulary import Vocabulary

ENDINGS = ("", ".", "?", "!")  # or else the typist goes on: in this sentence, or with another

_WORTH_JUDGING, _WORTH_COMPLETING = 0.03, 0.3  # the least chance of the word as typed, or longer
_ENGLISH = 0.6  # the least share of listed words, in a text that the weights can judge
# Else only the last character counts, and nothing is guessed.
_BY_MARK, _AFTER_WORD, _AFTER_OTHER = {"?": 0.7, ".": 0.4, "!": 0.4}, 0.01, 0.003


class FittedPredictor:
    def __init__(self, fitted: dict[str, Any]) -> None:
        self._weights: dict[str, list[float]] = fitted["weights"]
        # Each word's share of text, and how much it points to an end as the last and second last.
        self._words: dict[str, list[float]] = fitted["words"]
        shares = {word: math.exp(figures[0]) for word, figures in self._words.items()}
        self._vocabulary = Vocabulary(shares, fitted["following"])

    def endings(self, context: Context, typing: Typing) -> list[Ending]:
        text = typing.text
        if not self.can_judge(text):
            ends_word = text[-1:].isalnum() or (typing.by_words and text[-2:-1].isalnum())
            unmarked = _AFTER_WORD if ends_word else _AFTER_OTHER
            return [Ending("", _BY_MARK.get(closing_mark(text), unmarked))]
        if typing.by_words and text[-1] == " " and state_of(text[:-1]) == "word":
            return self.after(text[:-1], context)[:1]  # the keyboard has added the space
        if state_of(text) != "word":
            return self.after(text, context)[:1]
        before, letters = ["^", *words_in(text)][-2:]
        words = self._vocabulary.completions(letters, before, context.words)
        if typing.by_words:
            words = {letters: max(words[letters], 0.9)}
        return [
            Ending(word[len(letters) :] + mark, chance * ends_so)
            for word, chance in words.items()
            if chance >= (_WORTH_JUDGING if word == letters else _WORTH_COMPLETING)
            for mark, ends_so in self.after(text + word[len(letters) :], context)
        ]

    def can_judge(self, text: str) -> bool:
        *whole, last = words_in(text) or [""]
        listed = sum(word in self._vocabulary or word.isdigit() for word in whole)
        return last.isascii() and bool(last) and listed + 1 >= _ENGLISH * (len(whole) + 1)

    def after_word(self, text: str, context: Context, letters: str) -> list[Ending]:
        """Predict for these letters as the last word's end. Foreign text gets an even guess."""
        if self.can_judge(text):
            return self.after(text + letters, context)
        return [Ending(mark, _AFTER_WORD) for mark in ("", "?")]

    def after(self, text: str, context: Context) -> list[Ending]:
        """Return the chance of each of `ENDINGS`, given that the text's last word is whole."""
        scores = [self._lean(text) if state_of(text) == "word" else 0.0] * (len(ENDINGS) + 1)
        for name, value in features(text, context).items():
            if weights := self._weights.get(name):
                scores = [total + value * each for total, each in zip(scores, weights, strict=True)]
        odds = list(map(math.exp, scores if state_of(text) == "word" else scores[:1]))
        total = 1 + sum(odds)
        return [Ending(mark, each / total) for mark, each in zip(ENDINGS, odds, strict=False)]

    def _lean(self, text: str) -> float:
        last_two = zip((1, 2), reversed(words_in(text)), strict=False)
        return sum(self._words[word][at] for at, word in last_two if word in self._words)


@cache
def default_predictor() -> FittedPredictor:
    return FittedPredictor(json.loads(files(__package__).joinpath("fitted.json").read_bytes()))
