"""This module tells which word is being typed, from how common words are and what has been said."""

from bisect import bisect_left
from collections.abc import Collection, Mapping
from heapq import nlargest

_AFTER_WORD, _SAID = 0.45, 0.12  # the shares of the pairs, and of this conversation's words
_UNLISTED, _UNLISTED_DECAY = 0.004, 0.2  # the share of unlisted words with a prefix, by its length
_UNLISTED_IS_WHOLE = 0.25
_COMPLETIONS = 2


class Vocabulary:
    def __init__(
        self, shares: Mapping[str, float], following: Mapping[str, Mapping[str, float]]
    ) -> None:
        self._share_of, self._following = shares, following
        self._words = sorted(shares)

    def __contains__(self, word: str) -> bool:
        return word in self._share_of

    def completions(self, letters: str, before: str, said: Collection[str]) -> dict[str, float]:
        """Return the chance that the word is `letters`, and those of the likeliest longer ones."""
        start, end = (bisect_left(self._words, letters + each) for each in ("", "\U0010ffff"))
        listed, rest = self._words[start:end], 1 - _AFTER_WORD - _SAID
        unlisted = _UNLISTED * _UNLISTED_DECAY ** min(len(letters), 6)
        whole = unlisted * _UNLISTED_IS_WHOLE * min(1, len(letters) / 5) ** 2
        boosts = {word: _SAID / max(len(said), 30) for word in said if word.startswith(letters)}
        for word, share in self._following.get(before, {}).items():
            if word.startswith(letters):
                boosts[word] = boosts.get(word, 0) + _AFTER_WORD * share
        total = (
            rest * sum(map(self._share_of.__getitem__, listed)) + sum(boosts.values()) + unlisted
        )
        common = nlargest(_COMPLETIONS, listed, key=self._share_of.__getitem__)
        chances = {
            word: (rest * self._share_of.get(word, 0) + boosts.get(word, 0)) / total
            for word in (letters, *common, *boosts)
        }
        as_typed = chances.pop(letters) + whole / total
        longer = sorted(chances, key=lambda word: (-chances[word], word))[:_COMPLETIONS]
        return {letters: as_typed} | {word: chances[word] for word in longer}
