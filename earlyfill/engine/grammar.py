"""This module makes a reply follow a JSON schema, with llguidance."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from ..errors import EarlyfillError

# With free white space, a small model may write nothing else.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """A grammar serves one reply. It follows only picked tokens, so guesses can't upset it."""

    def __init__(
        self, tokenizer: LLTokenizer, size: int, schema: str, after: Sequence[int] = ()
    ) -> None:
        """The model writes freely up to the tokens `after`, which end its thinking."""
        self._size, self._after = size, list(after)
        self._recent: list[int] = []
        grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_ONE_LINE)  # type: ignore[arg-type]
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0)
        if self._matcher.is_error():
            problem = self._matcher.get_error().splitlines()[0][:200]
            raise EarlyfillError("bad_message", f"Correct response_format's schema. {problem}")

    def allowed(self) -> NDArray[np.bool_] | None:
        if self._recent != self._after:
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():  # it is past one of llguidance's limits
            raise EarlyfillError("bad_message", "Simplify response_format: it can't be enforced.")
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        if self._recent == self._after:
            self._matcher.consume_token(token)
        else:
            self._recent = [*self._recent, token][-len(self._after) :]
