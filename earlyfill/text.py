"""This module has small operations on text."""

import io
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from .errors import EarlyfillError, SetupError

OPEN, CLOSE = "<think>", "</think>"
JSON_BYTES_PER_CHAR = 12  # at most: an escaped surrogate pair

_MOST_VALUES, _VALUE_BYTES = 100_000, 200
_QUICK_BYTES = 2**20  # less is quick to parse, whatever it holds
_VALUE_DIGITS = 40  # so many count as one more value, since a long number is slow to parse
_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[{,0123456789'))
_NOUNS = "apple river stone cloud horse table window garden letter mountain bread engine"


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Return the length of the common prefix of two sequences of one type."""
    low, high = 0, min(len(a), len(b))
    middle = high  # one is usually a prefix of the other
    while low < high:  # slices are compared in C, which is far quicker than a loop over items
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
        middle = (low + high + 1) // 2
    return low


def parse_json(data: bytes, is_sized: bool = False) -> Any:
    """Parse a client's JSON. A lone surrogate, NaN or deep nesting raises EarlyfillError."""
    if len(data) > _QUICK_BYTES and not is_sized:
        parsed_size(data)
    try:
        return from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError:
        raise EarlyfillError("bad_message", "Send valid JSON, in well-formed Unicode.") from None


def parsed_size(data: bytes) -> int:
    """Estimate the memory that this JSON would take. Too many values raise EarlyfillError."""
    if (values := _values_in(data)) > _MOST_VALUES:
        raise EarlyfillError("too_long", f"Send at most {_MOST_VALUES:,} JSON values.")
    return len(data) + _VALUE_BYTES * values


def _values_in(data: bytes) -> int:
    """Count without parsing, which can take a hundred times the text's size in memory."""
    bare = data.replace(b"\\\\", b"..").replace(b'\\"', b"..").translate(None, _NO_STRUCTURE)
    if (quotes := bare.count(b'"')) > 4 * _MOST_VALUES:  # a value and its key have four
        return quotes // 2
    outside = b"".join(bare.split(b'"')[::2])
    marks = len(outside.translate(None, b"0123456789"))
    return marks + (len(outside) - marks) // _VALUE_DIGITS


def filler(words: int, rng: random.Random) -> str:
    """Make text that no cache can hold already, with about a token to a word."""
    return " ".join([f"{rng.randrange(10**4):04}", *rng.choices(_NOUNS.split(), k=words)])


def well_formed(text: str) -> str:
    """Replace lone surrogates, which are valid in JSON and in Python, and nowhere after that."""
    return text.encode(errors="replace").decode()


def read_text(path: Path) -> str:
    """Return the file's text with plain newlines: UTF-8, or UTF-16 if it starts with that BOM."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise SetupError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise SetupError(f"Can't read {path}: save it as UTF-8.") from None
