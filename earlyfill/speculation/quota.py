"""Keeps the mean of extra requests for each message within `--draft-requests`."""

from .shared import Shared

_PRICE, _PRICE_BY_BALANCE = 0.35, 0.7
_SPARE_MESSAGES = 10  # whose requests can be saved up, so that no burst is much above the mean


class Quota:
    """A message brings its own requests. Once it is sent, what it has left is for anyone."""

    def __init__(self, per_message: float, shared: Shared) -> None:
        self._per_message = self._own = per_message
        self._shared = shared

    @property
    def price(self) -> float:
        """Of a request, as a share of the wait. It rises as they run out, and so spreads them."""
        usual = 2 * self._per_message + 1
        scarcity = float((usual / max(self.balance, 1)) ** _PRICE_BY_BALANCE)
        return _PRICE * scarcity / max(self._per_message, 0.01)

    def take(self) -> bool:
        if self.balance < 1:
            return False
        own = min(self._own, 1)
        self._own -= own
        self._shared.spare_requests -= 1 - own
        return True

    def refund(self) -> None:
        """The draft was never sent to the engine, or has become the reply."""
        self._own += 1

    def next_message(self) -> None:
        most = _SPARE_MESSAGES * self._per_message + 2
        self._shared.spare_requests = min(self.balance, most)
        self._own = self._per_message

    @property
    def balance(self) -> float:
        return self._own + self._shared.spare_requests
