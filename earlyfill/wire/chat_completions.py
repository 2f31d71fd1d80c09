"""This is the adapter for OpenAI's chat completions."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json, to_json

from ..core import Message, Reasoning, Text, ToolCall, Usage
from .interface import AnswerReader, Json, ReportedError, thought_in
from .parts import PartsWire, as_object, as_objects, has_any

END_OF_STREAM = b"data: [DONE]\n\n"

_HARMLESS_TOOLS = ("function", "custom")  # the application runs these itself
# With any of these, some service searches, runs a tool, or goes on after a hang-up.
_ACTING_FIELDS = (
    *("background", "web_search_options", "search_parameters", "enable_search"),
    *("plugins", "data_sources", "mcp_servers", "compound_custom", "tool_ids"),
)
_SEARCHING_MODEL = re.compile(r"-search-(preview|api)|:online\b|(^|/)(sonar|compound)(-|$)")
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_BROKEN_OFF = ("", "abort", "error", "insufficient_system_resource")
_ERROR_CODES = {
    "too_long": "context_length_exceeded",
    "unauthorized": "invalid_api_key",
    "rate_limited": "rate_limit_exceeded",
}


class ChatCompletions(PartsWire):
    path, hints_path = "/v1/chat/completions", "/v1/chat/hints"
    form_fields = ("stream", "stream_options")
    personal_fields = ("user", "safety_identifier", "prompt_cache_key", "metadata", "cache_salt")
    prompt_fields = (
        *("model", "tools", "functions", "tool_choice", "parallel_tool_calls", "response_format"),
        *("reasoning_effort", "reasoning", "chat_template_kwargs", "lora", "max_completion_tokens"),
    )
    takes_backend_options = may_be_stored = True
    known_fields = (
        *("chat_template_kwargs", "frequency_penalty", "logit_bias", "logprobs", "metadata", "n"),
        *("max_completion_tokens", "max_tokens", "parallel_tool_calls", "presence_penalty", "seed"),
        *("reasoning_effort", "response_format", "stop", "store", "temperature", "tool_choice"),
        *("top_k", "top_logprobs", "top_p", "prompt_cache_key", *form_fields),
    )

    def caller(self, body: Json) -> Json:
        return openai_caller(body)

    def plain_field(self, name: str, value: Any) -> Any:
        if name == "stream" and value is False:
            return None
        is_one_stop = name == "stop" and isinstance(value, str)
        return [value] if is_one_stop else super().plain_field(name, value)

    def next_turns(self, reply: Message, earlier: list[Json], asked: Json) -> list[Json]:
        answer = {"role": "assistant"} | (earlier[-1] if earlier else {}) | {"content": reply.text}
        answer.pop("tool_calls", None)
        if thought := thought_in(reply):
            answer |= {name: thought for name in _REASONING_FIELDS if answer.get(name)}
        return [answer, self.following(asked)]

    def is_safe_early(self, body: Json) -> bool:
        return not (is_acting(body) or has_any(body, ("store",)) or _has_acting_tool(body))

    def warm_up(self, body: Json, is_hosted: bool) -> Json:
        """Some hosted models refuse `max_tokens`, and Ollama heeds nothing else."""
        limits = [n for n in ("max_completion_tokens", "max_tokens", "n_predict") if body.get(n)]
        if not (is_hosted and limits):
            limits.append("max_tokens")
        unwanted = (
            "n",
            "min_tokens",
            "store",
            *_ACTING_FIELDS,
            *["tools"] * _has_acting_tool(body),
        )
        kept = {name: value for name, value in body.items() if name not in unwanted}
        form = {"stream": True, "stream_options": {"include_usage": True}}
        return kept | dict.fromkeys(limits, 1) | form

    def reader(self) -> "ChunkReader":
        return ChunkReader()

    def error(self, status: int, code: str, message: str) -> Json:
        kinds = {429: "rate_limit_error", 502: "server_error", 503: "server_error"}
        kind = kinds.get(status, "invalid_request_error")
        error = {"message": message, "type": kind, "param": None, "code": _ERROR_CODES.get(code)}
        return {"error": error}

    def error_event(self, error: Json) -> bytes:
        return b"\n\n" + as_event(error)


class ChunkReader(AnswerReader):
    """This reads a chat completion, as OpenAI and others write it."""

    def __init__(self) -> None:
        self.reason = ""
        self._said: list[Text | Reasoning] = []
        self._calls: list[tuple[Any, dict[str, str]]] = []  # each with its index
        self._figures: Json = {}

    def push(self, data: str | bytes) -> list[Text | Reasoning]:
        if data.strip() == "[DONE]":  # for some services, the only sign of the end
            self.reason = self.reason or "stop" * bool(self._said)
            return []
        chunk, known = from_json(data), len(self._said)
        if error := chunk.get("error") or (chunk.get("object") == "error" and chunk):
            self.reason = "error"
            raise ReportedError(error)
        for holder in (chunk.get("x_groq") or {}, chunk):
            self._figures |= {n: holder[n] for n in ("usage", "timings") if holder.get(n)}
        for choice in chunk.get("choices") or ():
            self.reason = (choice.get("finish_reason") or self.reason).lower()
            self._said += self._pieces(choice.get("delta") or choice.get("message") or {})
        return self._said[known:]

    @property
    def reply(self) -> Message | None:
        calls = (ToolCall(**fields) for _, fields in self._calls)
        return None if self.reason in _BROKEN_OFF else Message("assistant", [*self._said, *calls])

    @property
    def usage(self) -> Usage:
        """`timings` is llama-server's, and the other names for cached tokens are services'."""
        usage, timings = (as_object(self._figures.get(name)) for name in ("usage", "timings"))
        given = usage | as_object(usage.get("prompt_tokens_details")) | timings
        counts: Json = {n: value for n, value in given.items() if type(value) in (int, float)}
        cached = counts.get("cached_tokens", counts.get("prompt_cache_hit_tokens"))
        timed = counts["prompt_n"] + counts.get("cache_n", 0) if "prompt_n" in counts else None
        return Usage(
            prompt_tokens=counts.get("prompt_tokens", timed),
            reused_tokens=counts.get("cache_n", cached),
            output_tokens=counts.get("completion_tokens"),
            prefill_ms=counts.get("prompt_ms"),
        )

    def _pieces(self, delta: Json) -> Iterator[Text | Reasoning]:
        yield from _content(delta.get("reasoning_content") or delta.get("reasoning"), Reasoning)
        yield from _content(delta.get("content"), Text)
        yield from _content(delta.get("refusal"), Text)  # the model's own words, like any reply
        for part in delta.get("tool_calls") or ():
            self._add_to_call(part.get("index"), part.get("id"), part.get("function") or {})
            yield Text("")

    def _add_to_call(self, index: Any, id: str | None, function: Json) -> None:
        """A fragment may lack its index or repeat the name, and Ollama's calls share an index."""
        begun = (call for at, call in reversed(self._calls) if index in (None, at))
        call = next((each for each in begun if not id or each["id"] in ("", id)), None)
        if call is None:
            self._calls.append((index, call := {"id": "", "name": "", "arguments": ""}))
        name = function.get("name") or ""
        call["id"] = id or call["id"]
        call["name"] += name * (name != call["name"])
        call["arguments"] += function.get("arguments") or ""


def as_event(value: Json) -> bytes:
    return b"data: " + to_json(value) + b"\n\n"


def is_acting(body: Json) -> bool:
    """Tell whether some service would search or run something for this request, in any API."""
    return has_any(body, _ACTING_FIELDS) or bool(
        _SEARCHING_MODEL.search(str(body.get("model"))[:256])
    )


def openai_caller(body: Json) -> Json:
    """A cache key may be one for all users, or a new one for each chat, so it comes last."""
    for names in (("user", "safety_identifier"), ("prompt_cache_key",)):
        if given := {name: str(body[name]) for name in names if body.get(name) is not None}:
            return given
    return {}


def _has_acting_tool(body: Json) -> bool:
    return any(each.get("type") not in _HARMLESS_TOOLS for each in as_objects(body.get("tools")))


def _content(content: Any, kind: type[Text | Reasoning]) -> Iterator[Text | Reasoning]:
    """Content is a string, or with Mistral a list of parts, of which a thinking one holds more."""
    if isinstance(content, str):
        yield from [kind(content)] if content else []
        return
    for part in content or ():
        yield from _content(part.get("thinking"), Reasoning)
        yield from _content(part.get("text"), kind)


CHAT_COMPLETIONS = ChatCompletions()
