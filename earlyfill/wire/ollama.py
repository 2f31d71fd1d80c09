"""This is the adapter for Ollama's own chat route."""

import re
from collections.abc import AsyncGenerator, AsyncIterable
from typing import Any

from pydantic_core import from_json, to_json

from ..core import Message, Reasoning, Text, ToolCall, Usage
from .events import lines, whole
from .interface import AnswerReader, Json, ReportedError, thought_in
from .parts import PartsWire, as_object, counts_in, has_any, without

_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}  # Go's smaller units count as none
_LEAST_SECONDS = 10


class OllamaChat(PartsWire):
    path, hints_path = "/api/chat", "/api/chat/hints"
    form_fields = ("stream",)
    personal_fields = ("user",)
    prompt_fields = ("model", "tools", "think", "format", "options", "keep_alive", "shift")
    takes_backend_options = True
    known_fields = (
        "format",
        "keep_alive",
        "logprobs",
        "options",
        "stream",
        "think",
        "top_logprobs",
    )

    def caller(self, body: Json) -> Json:
        """Ollama has no such field, and ignores one."""
        return {} if body.get("user") is None else {"user": str(body["user"])}

    def plain_field(self, name: str, value: Any) -> Any:
        if (name, value) in (("stream", True), ("tools", []), ("options", {})):
            return None
        is_options = name == "options" and isinstance(value, dict)
        return dict(sorted(value.items())) if is_options else super().plain_field(name, value)

    def next_turns(self, reply: Message, earlier: list[Json], asked: Json) -> list[Json]:
        answer = {"role": "assistant", "content": reply.text}
        keeps_thinking = earlier and earlier[-1].get("thinking")
        thinking = {"thinking": thought_in(reply)} if keeps_thinking else {}
        return [answer | thinking, without(("images",), self.following(asked))]

    def is_streamed(self, body: Json) -> bool:
        return body.get("stream") is not False

    def is_safe_early(self, body: Json) -> bool:
        """With a short `keep_alive`, an early request would unload the model."""
        unloads = 0 <= _seconds(body.get("keep_alive")) < _LEAST_SECONDS
        return not (unloads or has_any(body, ("_debug_render_only",)))

    def warm_up(self, body: Json, is_hosted: bool) -> Json:
        return body | {"options": as_object(body.get("options")) | {"num_predict": 1}}

    def events(self, body: Json, kind: str, chunks: AsyncIterable[bytes]) -> AsyncGenerator[Any]:
        return lines(chunks) if self.is_streamed(body) else whole(chunks)

    def reader(self) -> "LineReader":
        return LineReader()

    def error(self, status: int, code: str, message: str) -> Json:
        return {"error": message}

    def error_event(self, error: Json) -> bytes:
        """Its clients take an empty line for an error, and Ollama writes only whole lines."""
        return to_json(error) + b"\n"


class LineReader(AnswerReader):
    def __init__(self) -> None:
        self._said: list[Text | Reasoning] = []
        self._calls: list[ToolCall] = []
        self._last: Json | None = None

    def push(self, data: str | bytes) -> list[Text | Reasoning]:
        if error := (event := from_json(data)).get("error"):
            raise ReportedError(error)
        message, known = event.get("message") or {}, len(self._said)
        for kind, name in ((Reasoning, "thinking"), (Text, "content")):
            if isinstance(text := message.get(name), str) and text:
                self._said.append(kind(text))
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"].get("arguments")
            self._calls.append(ToolCall(call.get("id", ""), name, to_json(arguments).decode()))
            self._said.append(Text(""))
        if event.get("done"):
            self._last = event
        return self._said[known:]

    @property
    def reply(self) -> Message | None:
        return Message("assistant", [*self._said, *self._calls]) if self._last else None

    @property
    def usage(self) -> Usage:
        return usage_in(self._last)


def usage_in(last_event: Json | None) -> Usage:
    counts = counts_in(last_event)
    nanoseconds = counts.get("prompt_eval_duration")
    return Usage(
        prompt_tokens=counts.get("prompt_eval_count"),  # the cached ones too
        reused_tokens=counts.get("prompt_eval_cached_count"),  # in recent versions
        output_tokens=counts.get("eval_count"),
        prefill_ms=nanoseconds and nanoseconds / 1e6,
    )


def _seconds(duration: Any) -> float:
    """Read a number of seconds, or a duration such as `1h30m`. A negative one is for ever."""
    if not isinstance(duration, str):
        return duration if isinstance(duration, int | float) else -1
    parts = re.findall(r"(\d+(?:\.\d+)?)([a-zµ]*)", duration[:32])
    seconds: float = sum(float(count) * _UNIT_SECONDS.get(unit, 0) for count, unit in parts)
    return -seconds if duration.startswith("-") else seconds


OLLAMA_CHAT = OllamaChat()
