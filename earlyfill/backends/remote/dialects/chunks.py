"""Reads the chunks of a streamed chat completion, as OpenAI and others write them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ....core import Event, Finish, Reasoning, Text, ToolCall, Usage
from ....openai_format import Json
from ..errors import EngineError

_CUT_SHORT = ("length", "model_length", "max_tokens")
_BLOCKED = ("content_filter", "refusal", "safety", "recitation", "sensitive", "prohibited")


def usage_in(answer: Json) -> Usage:
    """`timings` is llama-server's, and the other names for cached tokens are services'."""
    usage, timings = answer.get("usage") or {}, answer.get("timings") or {}
    counts = usage | (usage.get("prompt_tokens_details") or {})
    cached = counts.get("cached_tokens", counts.get("prompt_cache_hit_tokens"))
    return Usage(
        prompt_tokens=usage.get("prompt_tokens"),
        reused_tokens=timings.get("cache_n", cached),
        output_tokens=usage.get("completion_tokens"),
        prefill_ms=timings.get("prompt_ms"),
    )


class ChunkReader:
    def __init__(self) -> None:
        self._reason = ""
        self._has_output = False
        self._figures: Json = {}
        self._tools: dict[int, dict[str, str]] = defaultdict(lambda: defaultdict(str))

    def push(self, chunk: Json | None) -> Iterator[Text | Reasoning]:
        """None is the stream's `[DONE]`, which for some services is the only sign of the end."""
        if chunk is None:
            self._reason = self._reason or "stop" * self._has_output
            return
        for holder in (chunk.get("x_groq") or {}, chunk):
            self._figures |= {
                name: holder[name] for name in ("usage", "timings") if holder.get(name)
            }
        for choice in chunk.get("choices") or ():
            self._reason = (choice.get("finish_reason") or self._reason).lower()
            for piece in self._pieces(choice.get("delta") or {}):
                self._has_output = True
                yield piece

    def end(self) -> Iterator[Event]:
        """Nothing if the stream broke off."""
        if self._reason.startswith(_BLOCKED):
            raise EngineError("blocked the reply", "blocked")
        if self._reason in ("", "abort", "error", "insufficient_system_resource"):
            return
        yield from (ToolCall(**fields) for fields in self._tools.values())
        usage = usage_in(self._figures)
        if self._reason in _CUT_SHORT:
            yield Finish("length", usage)
        else:
            yield Finish("tool_calls" if self._tools else "stop", usage)

    def _pieces(self, delta: Json) -> Iterator[Text | Reasoning]:
        yield from _content(delta.get("reasoning_content") or delta.get("reasoning"), Reasoning)
        yield from _content(delta.get("content"), Text)
        yield from _content(delta.get("refusal"), Text)  # the model's own words, like any reply
        for part in delta.get("tool_calls") or ():  # each call comes in fragments
            fragments = {"id": part.get("id"), **(part.get("function") or {})}
            for name in ("id", "name", "arguments"):
                self._tools[part.get("index", 0)][name] += fragments.get(name) or ""
            yield Text("")  # so that a long call isn't taken for silence


def _content(content: Any, kind: type[Text | Reasoning]) -> Iterator[Text | Reasoning]:
    """A string, or as Mistral has it a list of parts, of which a thinking one holds more."""
    if isinstance(content, str):
        yield from [kind(content)] if content else []
        return
    for part in content or ():
        yield from _content(part.get("thinking"), Reasoning)
        yield from _content(part.get("text"), kind)
