"""This module picks a reply's next token, on the device that has the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_numpy_array
from numpy.typing import NDArray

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
        logits: Any,
        position: int,
        earlier: Sequence[int] = (),
        allowed: NDArray[np.bool_] | None = None,
    ) -> int:
        """Pick a token. `earlier` is the prompt and reply so far; `allowed` is a grammar's mask."""
        xp = array_namespace(logits)
        logits = self._adjusted(logits, earlier, allowed)
        best = int(xp.argmax(logits))
        if not math.isfinite(float(logits[best])):
            raise FloatingPointError("the model's logits are not finite")
        if self.temperature < _COLDEST:
            return best
        weights = xp.exp((logits - logits[best]) / self.temperature)
        wide = xp.float64 if is_numpy_array(logits) else xp.float32  # not every GPU has float64
        weights = xp.where(weights < self._least(weights, wide), 0.0, weights)
        # Gumbel-max, as a race of exponential clocks: similar logits mostly pick the same token.
        draws = np.random.default_rng([self.seed % 2**64, position])  # numpy refuses a negative one
        clocks = draws.standard_exponential(len(weights))
        return int(xp.argmax(weights / xp.asarray(clocks, dtype=wide, device=device(weights))))

    def _adjusted(
        self, logits: Any, earlier: Sequence[int], allowed: NDArray[np.bool_] | None
    ) -> Any:
        xp, place = array_namespace(logits), device(logits)

        def among(tokens: Sequence[int]) -> Any:
            mask = np.zeros(len(logits), np.bool_)
            mask[list(tokens)] = True
            return xp.asarray(mask, device=place)

        if (penalty := self.repetition_penalty) != 1:
            penalised = xp.where(logits < 0, logits * penalty, logits / penalty)
            logits = xp.where(among(earlier), penalised, logits)
        if self.suppressed:
            logits = xp.where(among(self.suppressed), -math.inf, logits)
        if allowed is not None:
            logits = xp.where(xp.asarray(allowed, device=place), logits, -math.inf)
        return logits

    def _least(self, weights: Any, wide: Any) -> float:
        """Return the smallest weight that may be picked, where the largest weight is 1."""
        if self.top_p >= 1 and not self.top_k:
            return self.min_p
        xp = array_namespace(weights)
        ranked = xp.flip(xp.sort(weights, stable=False))[: self.top_k or None]
        if self.top_p >= 1:
            return max(self.min_p, float(ranked[-1]))
        mass = xp.cumulative_sum(ranked, dtype=wide)
        last = xp.searchsorted(mass, self.top_p * mass[-1:])
        return max(self.min_p, float(ranked[last][0]))
