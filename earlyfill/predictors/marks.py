"""Closing marks. Those of other scripts are read as the English mark that does the same job."""

_SPELLINGS = {"?": "?？؟\u037e", ".": ".。．।॥۔։።។…", "!": "!！"}
_PLAIN = {mark: plain for plain, marks in _SPELLINGS.items() for mark in marks}


def closing_mark(text: str) -> str:
    """The one that the text ends with, as `?`, `.` or `!`. Else nothing."""
    return _PLAIN.get(text[-1:], "")


def ends_sentence(text: str) -> bool:
    return bool(closing_mark(text))
