"""This module keeps the drafts that --send-drafts sends ahead, until a submit matches one."""

from ..protocol import Done, Draft, Error, Submit
from .reply import Reply


class Drafts:
    def __init__(self, turns: list[str]) -> None:
        self._slots: dict[int, Draft] = {}  # each with its whole text
        self._text = ""  # of the last frame
        self._turns = turns  # every id that has been stored, the latest last
        self._waiting: tuple[Submit, Reply] | None = None  # its draft may still be on the way

    def receive(self, frame: Draft) -> None:
        self._text = self._text[: frame.keep] + frame.text
        self._slots[frame.slot] = frame.model_copy(update={"text": self._text * bool(frame.reply)})
        self._show()

    def submit(self, submit: Submit, reply: Reply, *, is_busy: bool) -> str | None:
        """Show and return the draft that matches a submit. A known id gets its stored reply."""
        self._waiting = None if is_busy or submit.id in self._turns else (submit, reply)
        return self._show()

    def note_end(self, end: Done | Error) -> None:
        if isinstance(end, Done) and end.id not in self._turns:
            self._turns.append(end.id)
        if self._waiting and self._waiting[0].id == end.id:
            self._waiting = None

    def clear(self) -> None:
        self._slots.clear()

    def _show(self) -> str | None:
        if not self._waiting:
            return None
        submit, reply = self._waiting
        asked = submit.text, "".join(self._turns[-1:]), submit.replaces, submit.reply_prefix or ""
        for each in self._slots.values():
            if each.reply and (each.text, each.after, each.replaces, each.reply_prefix) == asked:
                reply._show(each.reply)
                return each.reply
        return None
