"""This module reads closing marks in any script as the English mark that does the same job."""

_SPELLINGS = {"?": "?？؟\u037e", ".": ".。．।॥۔։።។…", "!": "!！"}
_PLAIN = {mark: plain for plain, marks in _SPELLINGS.items() for mark in marks}


def closing_mark(text: str) -> str:
    """Return the text's closing mark as `?`, `.` or `!`, or an empty string if it has none."""
    return _PLAIN.get(text[-1:], "")


def ends_sentence(text: str) -> bool:
    return bool(closing_mark(text))
