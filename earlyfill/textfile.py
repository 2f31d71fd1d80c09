"""Reads the files that people save or type."""

import codecs
from pathlib import Path

from .errors import SetupError


def read_text(path: Path) -> str:
    """The file's text with plain newlines: UTF-8, or UTF-16 if it starts with that BOM."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise SetupError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"Can't read {path}: save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
