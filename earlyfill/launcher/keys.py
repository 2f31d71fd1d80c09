"""A program's key is never saved. Where it comes from a variable, that variable's name is."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from ..proxy.envelopes import CREDENTIALS, credentials_in
from ..wire.interface import Envelope, Headers

_ENDINGS = ("_KEY", "_TOKEN")


class KeySource(NamedTuple):
    header: str
    variable: str
    is_bearer: bool


def sources_of(envelope: Envelope) -> list[KeySource]:
    names = {value: name for name, value in os.environ.items() if name.endswith(_ENDINGS)}
    return [
        KeySource(header, names[key], key != value)
        for header, value in credentials_in(envelope)
        if (key := value.removeprefix("Bearer ")) in names
    ]


def keys_from(sources: Iterable[KeySource]) -> Headers:
    """Return the headers that the program will send, as far as their variables are set now."""
    return tuple(
        (header, "Bearer " * is_bearer + os.environ[variable])
        for header, variable, is_bearer in sources
        if header in CREDENTIALS and variable.endswith(_ENDINGS) and variable in os.environ
    )
