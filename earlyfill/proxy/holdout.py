"""`--holdout` gives a share of conversations no early work, though no request names its own."""

import random

from cachetools import LRUCache

from ..comparison import is_held_out
from ..wire.interface import WireRequest

_KEPT_CHATS, _OPENING_CHARS = 100_000, 1000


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
        if not _is_first(request):
            name = _name_of(request)
            return self._known.get(hash(name), is_held_out(name, self._share))
        is_taken = self.takes_next
        if not is_side:
            self.takes_next = random.random() < self._share
        return is_taken

    def remember(self, sent: WireRequest, is_taken: bool) -> None:
        if self._share and _is_first(sent):
            self._known[hash(_name_of(sent))] = is_taken


def _is_first(request: WireRequest) -> bool:
    return not any(each.role == "assistant" for each in request.messages)


def _name_of(request: WireRequest) -> bytes:
    first = next((each.text for each in request.messages if each.role == "user"), "")
    return request.key.caller + first.strip()[:_OPENING_CHARS].encode()
