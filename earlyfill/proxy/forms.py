"""A draft must have the form, such as a stream, that its completion will ask for."""

from collections.abc import Hashable

from cachetools import LRUCache
from pydantic_core import to_json

from ..wire.interface import Json, Wire, WireRequest
from .channels import Channel

_LONGEST_FORM = 256  # bytes; a longer one is no form that an API knows


class Forms:
    """An application may hint in one form and complete in another, so this learns which follows."""

    def __init__(self, size: int) -> None:
        self._following: LRUCache[Hashable, Json] = LRUCache(2 * size)

    def expected(self, wire: Wire, name: str, owner: bytes, hint: Json) -> tuple[bytes, Json]:
        """Return the form that a hint states, and the hint in the form that is likely to follow."""
        stated = to_json(_form(wire, hint))[:_LONGEST_FORM]
        keys: list[Hashable] = [(wire, stated, hash((name, owner))), (wire, stated)]
        keys += [(wire,)] * (stated == b"{}")  # one that states a form is believed at first
        form = next((self._following[key] for key in keys if key in self._following), None)
        if form is None or form == _form(wire, hint):
            return stated, hint
        return stated, {k: v for k, v in hint.items() if k not in wire.form_fields} | form

    def learn(self, sent: WireRequest, channel: Channel | None) -> None:
        """Take note of a completion, and of the channel that it came from, if any."""
        wire = sent.wire
        if len(to_json(form := _form(wire, sent.body))) <= _LONGEST_FORM:
            self._following[wire,] = form
            if channel:  # so that a request for a title doesn't change what the chat gets
                name, stated = channel.name, channel.stated_form
                self._following[wire, stated, hash((name, sent.key.owner))] = form
                self._following[wire, stated] = form


def _form(wire: Wire, body: Json) -> Json:
    return {name: body[name] for name in wire.form_fields if body.get(name) is not None}
