"""Picks a reply's next token."""

from dataclasses import dataclass

import numpy as np

from .runners.interface import Logits

_COLDEST = 1e-5  # below this, sampling is greedy in all but rare ties, and dividing may overflow


@dataclass(frozen=True)
class Sampler:
    """Has no state: a draw depends on the seed and the position alone, not on when it is made."""

    temperature: float
    top_p: float
    seed: int

    def pick(self, logits: Logits, position: int) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise FloatingPointError("the model's logits are not finite")
        if self.temperature < _COLDEST:
            return best
        weights = np.exp((logits - logits[best]) / np.float32(self.temperature))
        if self.top_p < 1:
            ranked = np.sort(weights)[::-1]
            mass = np.cumsum(ranked, dtype=np.float64)
            weights[weights < ranked[np.searchsorted(mass, self.top_p * mass[-1])]] = 0
        # Gumbel-max, as a race of exponential clocks: similar logits mostly pick the same token.
        clocks = np.random.default_rng([self.seed, position]).standard_exponential(len(weights))
        return int((weights / clocks).argmax())
