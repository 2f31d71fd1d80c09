"""The JSON of OpenAI's chat completions, which both the API and the remote backends handle."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from pydantic_core import to_json

Json: TypeAlias = dict[str, Any]

END_OF_STREAM = b"data: [DONE]\n\n"
_NAMES = {"role", "id", "type", "format"}  # some engines repeat these in every delta


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def text_of(message: Json) -> str:
    """Several text parts are joined as vLLM and llama-server join them."""
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if is_text_part(part))
    return content if isinstance(content, str) else ""


def with_text(message: Json, text: str) -> Json:
    """The message with other text, spelt as before: as a string, or in its first text part."""
    content = message.get("content")
    if text == text_of(message):
        return message
    if not isinstance(content, list):
        return message | {"content": text}
    parts = [part for part in content if not is_text_part(part)]
    at = next((at for at, part in enumerate(content) if is_text_part(part)), None)
    old = {"type": "text"} if at is None else content[at]
    parts.insert(at or 0, old | {"text": text})
    return message | {"content": parts}


def as_event(value: Json) -> bytes:
    return b"data: " + to_json(value) + b"\n\n"


class EventSplitter:
    """Finds the JSON objects in server-sent events or in JSON lines."""

    def __init__(self) -> None:
        self.is_done = False
        self._pending = b""

    def push(self, data: bytes) -> Iterator[bytes]:
        # Not splitlines, which in text also splits at separators that a JSON string may hold.
        *lines, self._pending = (self._pending + data).split(b"\n")
        found = [line.removeprefix(b"data:").strip() for line in lines]
        self.is_done |= b"[DONE]" in found
        return (each for each in found if each.startswith(b"{"))


def has_output(chunk: Json) -> bool:
    """Whether it holds more than the role, which some engines send before they have read."""
    deltas = (choice.get("delta") or {} for choice in chunk.get("choices") or ())
    return any(value for delta in deltas for name, value in delta.items() if name != "role")


def as_completion(chunks: Iterable[Json]) -> Json:
    """The answer that an engine would have given in one piece, in place of this stream."""
    whole: Json = {}
    choices: dict[int, Json] = {}
    for chunk in chunks:
        whole |= {name: value for name, value in chunk.items() if value or name not in whole}
        for part in chunk.get("choices") or ():
            start = {"message": {"role": "assistant", "content": None}, "finish_reason": None}
            choice = choices.setdefault(part.get("index", 0), start)
            _add(choice, {"message": part.get("delta") or {}, "logprobs": part.get("logprobs")})
            rest = part.keys() - {"delta", "logprobs"}
            choice |= {name: part[name] for name in rest if part[name] is not None}
    for choice in choices.values():
        for call in choice["message"].get("tool_calls") or ():
            call.pop("index", None)
        # Beside a call or a refusal OpenAI has null. llama-server, which adds timings, has "".
        if "timings" in whole or not any(map(choice["message"].get, ("tool_calls", "refusal"))):
            choice["message"]["content"] = choice["message"]["content"] or ""
    return whole | {"object": "chat.completion", "choices": [choices[i] for i in sorted(choices)]}


def _add(whole: Json, delta: Json) -> None:
    """Text is appended, and so are lists, whose items continue those with the same index."""
    for name, value in delta.items():
        if isinstance(value, dict):
            whole[name] = whole.get(name) or {}
            _add(whole[name], value)
        elif isinstance(value, list):
            items = whole[name] = whole.get(name) or []
            for item in value:
                _add_item(items, item)
        elif isinstance(value, str) and name not in _NAMES:
            whole[name] = (whole.get(name) or "") + value
        elif not whole.get(name):
            whole[name] = value


def _add_item(items: list[Any], item: Any) -> None:
    if isinstance(item, dict) and "index" in item:
        for begun in reversed(items):
            # Ollama gives separate calls the same index, and only their ids tell them apart.
            is_same = (item.get("id") or begun.get("id")) == begun.get("id")
            if begun.get("index") == item["index"] and is_same:
                _add(begun, item)
                return
    items.append(item)
