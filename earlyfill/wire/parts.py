"""In every API so far, a turn's content is a string or a list of parts. This handles both."""

from collections.abc import Collection
from typing import Any, ClassVar

from .interface import Json, Wire


class _Field(str):
    """No parsed JSON holds one of these, so no client's turn is taken for a field."""

    __slots__ = ()


SYSTEM_FIELD = _Field("system")  # the role of the turn that stands for a body's system prompt


class PartsWire(Wire):
    turns_field: ClassVar[str] = "messages"
    system_field: ClassVar[str] = ""  # if the system prompt is no turn in this API
    text_type: ClassVar[str] = "text"
    own_depth: ClassVar[int] = 4  # deeper in a turn is a tool's JSON, whose order a template prints

    def turns(self, body: Json) -> list[Json]:
        turns = body.get(self.turns_field)
        if not (isinstance(turns, list) and set(map(type, turns)) == {dict}):
            return []
        if not self.system_field or (system := body.get(self.system_field)) is None:
            return turns
        return [{"role": SYSTEM_FIELD, "content": system}, *turns]

    def with_turns(self, body: Json, turns: list[Json]) -> Json:
        if not self.system_field:
            return body | {self.turns_field: turns}
        if turns and turns[0].get("role") is SYSTEM_FIELD:
            return body | {self.system_field: turns[0]["content"], self.turns_field: turns[1:]}
        bare = {name: value for name, value in body.items() if name != self.system_field}
        return bare | {self.turns_field: turns}

    def text_of(self, turn: Json) -> str:
        """Several text parts are joined as vLLM and llama-server join them."""
        content = turn.get("content")
        if isinstance(content, list):
            own = content[len(self.context_of(turn)) :]
            return "\n".join(part["text"] for part in own if is_text(part))
        return content if isinstance(content, str) else ""

    def with_text(self, turn: Json, text: str) -> Json:
        content = turn.get("content")
        if text == self.text_of(turn):
            return turn
        if not isinstance(content, list):
            return turn | {"content": text}
        context, content = self._split(turn)
        parts = [part for part in content if not is_text(part)]
        at = next((at for at, part in enumerate(content) if is_text(part)), None)
        old = {"type": self.text_type} if at is None else content[at]
        parts.insert(len(parts) if at is None else at, old | {"text": text})
        return turn | {"content": context + parts}

    def without_text(self, turn: Json) -> Json:
        is_list = isinstance(turn.get("content"), list)
        has_several = is_list and sum(map(is_text, self._split(turn)[1])) > 1
        return turn if has_several else self.with_text(turn, "")

    def blank_turn(self) -> Json:
        return {"role": "user", "content": ""}

    def plain_turn(self, turn: Json) -> Json:
        if len(turn) == 2 and type(turn.get("role")) is type(turn.get("content")) is str:
            return {"content": turn["content"], "role": turn["role"]}  # the usual case, quickly
        plain: Json = _sorted(turn, self.own_depth)
        match plain.get("content"):
            case [{"type": "text" | "input_text" | "output_text", "text": str(text), **rest}]:
                plain["content"] = plain["content"] if rest else text
        # No client's turn keeps a null, so none is taken for the field.
        return plain | {"": None} if turn.get("role") is SYSTEM_FIELD else plain

    def following(self, asked: Json) -> Json:
        """Return an empty turn that is spelt like the user's last, without its attachments."""
        turn = self.with_text(asked, "")
        if isinstance(turn.get("content"), list):
            return turn | {"content": list(filter(is_text, self._split(turn)[1]))}
        return turn

    def _split(self, turn: Json) -> tuple[list[Any], list[Any]]:
        """Return a turn's parts: those with an agent's context, and the rest."""
        at = len(self.context_of(turn))
        return turn["content"][:at], turn["content"][at:]


def is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[Json]:
    """What is malformed gets a type that no list of harmless ones has."""
    items = value if isinstance(value, list) else [None] * bool(value)
    return [each if isinstance(each, dict) else {"type": "malformed"} for each in items]


def counts_in(value: Any) -> dict[str, int]:
    return {
        name: count
        for name, count in as_object(value).items()
        if type(count) is int and 0 <= count < 2**63
    }


def has_any(body: Json, names: tuple[str, ...]) -> bool:
    return any(body.get(name) not in (None, False, []) for name in names)


def without(names: Collection[str], body: Json) -> Json:
    return {name: value for name, value in body.items() if name not in names}


def _sorted(value: Any, depth: int) -> Any:
    if depth and isinstance(value, dict):
        names = (name for name in sorted(value) if value[name] not in (None, []))
        return {name: _sorted(value[name], depth - 1) for name in names}
    return [_sorted(each, depth - 1) for each in value] if depth and type(value) is list else value
