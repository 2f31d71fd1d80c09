"""Small operations on text."""

import io
import json
import random
from collections.abc import Sequence
from pathlib import Path

from .errors import SetupError

OPEN, CLOSE = "<think>", "</think>"
JSON_BYTES_PER_CHAR = 12  # at most: an escaped surrogate pair

_NOUNS = "apple river stone cloud horse table window garden letter mountain bread engine"


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of their common prefix."""
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def filler(words: int, rng: random.Random) -> str:
    """Text that no cache can hold already, with about a token to a word."""
    return " ".join([f"{rng.randrange(10**4):04}", *rng.choices(_NOUNS.split(), k=words)])


def well_formed(text: str) -> str:
    """Without lone surrogates, which are valid in JSON and in Python, and nowhere after that."""
    return text.encode(errors="replace").decode()


def read_text(path: Path) -> str:
    """The file's text with plain newlines: UTF-8, or UTF-16 if it starts with that BOM."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise SetupError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise SetupError(f"Can't read {path}: save it as UTF-8.") from None
