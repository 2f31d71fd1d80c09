"""A count of cached tokens must not let one caller confirm what another has typed."""

from collections.abc import Hashable

from ...core import Request

_RESTORABLE_SECONDS, _MOST_STARTS = 3600, 4096


class UnsentText:
    """This knows whose unsent text a cache may have. It keeps a text's place and first letter."""

    def __init__(self) -> None:
        self._starts: dict[Hashable, set[tuple[int, str]]] = {}  # by author; None if withdrawn
        self._latest: tuple[int, str] | None = None  # of the last request, if that had any
        self._restorable: dict[tuple[int, str], float] = {}  # until when

    def __bool__(self) -> bool:
        return bool(self._starts)

    def note(self, author: Hashable, request: Request) -> None:
        self._latest = len(request.messages) - 1, request.last_text.lstrip()[:1]
        self._starts.setdefault(author, set()).add(self._latest)

    def end_message(self, author: Hashable, was_sent: bool) -> None:
        """Text that was withdrawn may stay cached, and is now nobody's."""
        if (starts := self._starts.pop(author, None)) and not was_sent:
            self._starts.setdefault(None, set()).update(starts)

    def may_show(self, author: Hashable, request: Request, now: float) -> bool:
        """Tell whether this request's count could tell more of others' text than a first letter."""
        if self._starts.keys() - {author}:
            return True
        self._restorable = {start: end for start, end in self._restorable.items() if now < end}
        turns = enumerate(request.messages if self._restorable else ())
        return any((at, each.text.lstrip()[:1]) in self._restorable for at, each in turns)

    def note_hidden(self, has_cut_latest: bool, now: float) -> None:
        """A prompt has been warmed to hide it. Withdrawn text that wasn't cut off may be in RAM."""
        withdrawn = self._starts.pop(None, set()) - {self._latest if has_cut_latest else None}
        self._latest = None
        if len(self._restorable) + len(withdrawn) <= _MOST_STARTS:
            self._restorable |= dict.fromkeys(filter(None, withdrawn), now + _RESTORABLE_SECONDS)
        else:  # too many to tell apart
            self._starts[None] = withdrawn
