"""A limit on open connections."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import ClosingError


class ConnectionLimit:
    """Connections, by a key such as their user."""

    def __init__(self, limit: int, code: str, refusal: str) -> None:
        self.open: Counter[str] = Counter()
        self._limit, self._code, self._refusal = limit, code, refusal

    @contextmanager
    def counting(self, key: str = "") -> Iterator[None]:
        if self.open[key] >= self._limit:
            raise ClosingError(self._code, self._refusal)
        self.open[key] += 1
        try:
            yield
        finally:
            self.open[key] -= 1
            if not self.open[key]:
                del self.open[key]
