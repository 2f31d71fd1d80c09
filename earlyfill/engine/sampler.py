"""This module picks a reply's next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .runners.interface import Logits

_COLDEST = 1e-5  # below this, sampling is greedy in all but rare ties, and dividing may overflow


@dataclass(frozen=True)
class Sampler:
    """A sampler has no state: a draw depends on the seed and the tokens, not on when it is made.

    The settings mean what they do in transformers, and apply in the same order.
    """

    temperature: float = 0
    top_p: float = 1
    seed: int = 0
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    suppressed: tuple[int, ...] = ()

    def pick(
        self,
        logits: Logits,
        position: int,
        earlier: Sequence[int] = (),
        allowed: NDArray[np.bool_] | None = None,
    ) -> int:
        """Pick a token. `earlier` is the prompt and reply so far; `allowed` is a grammar's mask."""
        logits = self._adjusted(logits, earlier, allowed)
        if not math.isfinite(logits[best := int(logits.argmax())]):
            raise FloatingPointError("the model's logits are not finite")
        if self.temperature < _COLDEST:
            return best
        weights = np.exp((logits - logits[best]) / self.temperature)
        weights[weights < self._least(weights)] = 0
        # Gumbel-max, as a race of exponential clocks: similar logits mostly pick the same token.
        draws = np.random.default_rng([self.seed % 2**64, position])  # numpy refuses a negative one
        return int((weights / draws.standard_exponential(len(weights))).argmax())

    def _adjusted(
        self, logits: Logits, earlier: Sequence[int], allowed: NDArray[np.bool_] | None
    ) -> Logits:
        logits = logits.copy()
        if (penalty := self.repetition_penalty) != 1:
            repeated = logits[tokens := list(earlier)]
            logits[tokens] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
        logits[list(self.suppressed)] = -math.inf
        if allowed is not None:
            logits[~allowed] = -math.inf
        return logits

    def _least(self, weights: Logits) -> float:
        """Return the smallest weight that may be picked, where the largest weight is 1."""
        if self.top_p >= 1 and not self.top_k:
            return self.min_p
        ranked = np.sort(weights)[::-1][: self.top_k or None]
        if self.top_p >= 1:
            return max(self.min_p, float(ranked[-1]))
        mass = ranked.cumsum(dtype=np.float64)
        return max(self.min_p, float(ranked[mass.searchsorted(self.top_p * mass[-1])]))
