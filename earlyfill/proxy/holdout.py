"""`--holdout` gives a share of conversations no early work, though no request names its own."""

import random

from cachetools import LRUCache

from ..comparison import is_held_out
from ..wire.interface import WireRequest
from ..wire.parts import as_object
from .shapes import conversation_of, has_history, kept_history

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
        if (name := _name_of(request)) is not None:
            return self._known.get(hash(name), is_held_out(name, self._share))
        if (known := self._known.get(hash(conversation_of(request)))) is not None:
            return known
        is_taken = self.takes_next
        if not is_side:
            self.takes_next = random.random() < self._share
        return is_taken

    def settle(self, sent: WireRequest, is_taken: bool) -> bool:
        """Conversations that open alike can't be told apart later, so all get the same group."""
        if self._share and _name_of(sent) is None:
            return self._known.setdefault(hash(conversation_of(sent)), is_taken)
        return is_taken

    def remember_response(self, id: str, is_taken: bool) -> None:
        if self._share:
            self._known[hash(id.encode())] = is_taken


def _name_of(request: WireRequest) -> bytes | None:
    """Return None for a conversation's first request. A service may keep the history itself."""
    kept = kept_history(request)
    if kept := as_object(kept).get("id", kept):
        return str(kept).encode()
    return conversation_of(request) if has_history(request) else None
