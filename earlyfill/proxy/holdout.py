"""`--holdout` gives a share of conversations no early work, though no request names its own."""

import random

from cachetools import LRUCache

from ..comparison import is_held_out
from ..wire.interface import WireRequest
from .shapes import conversation_of, has_history

_KEPT_CHATS = 100_000


class Holdout:
    """A conversation is known by its caller and its first message.

    That message is still being typed when the work on it begins, so a new one's lot is drawn ahead.
    """

    def __init__(self, share: float) -> None:
        self._share, self._known = share, LRUCache[int, bool](_KEPT_CHATS)
        self.takes_next = random.random() < share

    def takes(self, request: WireRequest, is_side: bool = False) -> bool:
        """Tell whether its conversation is held out. A new one uses up the lot that was drawn."""
        if not self._share:
            return False
        if has_history(request):
            name = conversation_of(request)
            return self._known.get(hash(name), is_held_out(name, self._share))
        is_taken = self.takes_next
        if not is_side:
            self.takes_next = random.random() < self._share
        return is_taken

    def remember(self, sent: WireRequest, is_taken: bool) -> None:
        if self._share and not has_history(sent):
            self._known[hash(conversation_of(sent))] = is_taken
