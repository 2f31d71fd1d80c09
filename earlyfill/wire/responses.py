"""This is the adapter for OpenAI's Responses API."""

from typing import Any

from pydantic_core import from_json, to_json

from ..core import Message, Part, Reasoning, Text, ToolCall, Usage
from .chat_completions import CHAT_COMPLETIONS, is_acting, openai_caller
from .events import named_event
from .interface import LONGEST_WARM_UP, AnswerReader, Json, ReportedError, Thought
from .parts import PartsWire, as_object, as_objects, counts_in, has_any, is_text, without

# The application runs these tools itself.
_CALLS = ("function_call", "custom_tool_call", "local_shell_call", "apply_patch_call")
_HARMLESS_TOOLS = ("function", "custom", "local_shell", "apply_patch")
# Another item may approve a call to an MCP server, bring further tools, or start a compaction.
_HARMLESS_ITEMS = (
    *("message", "reasoning", "item_reference", "compaction"),
    *(call + suffix for call in _CALLS for suffix in ("", "_output")),
)
# A conversation is added to, and a stored prompt may bring tools of any type.
_STATEFUL_FIELDS = ("conversation", "prompt", "context_management")


class Responses(PartsWire):
    path, hints_path = "/v1/responses", "/v1/responses/hints"
    turns_field, system_field, text_type = "input", "instructions", "input_text"
    form_fields = ("stream", "stream_options")
    personal_fields = (*CHAT_COMPLETIONS.personal_fields, "previous_response_id", "client_metadata")
    prompt_fields = ("model", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "text")
    version_headers = ("openai-beta",)
    known_fields = (
        *("include", "max_output_tokens", "metadata", "parallel_tool_calls", "prompt_cache_key"),
        *("previous_response_id", "reasoning", "store", "temperature", "text", "tool_choice"),
        *("top_p", "truncation", *form_fields),
    )

    def caller(self, body: Json) -> Json:
        return openai_caller(body)

    def turns(self, body: Json) -> list[Json]:
        """A string is short for one message of the user's."""
        if isinstance(text := body.get("input"), str):
            body = body | {"input": [{"role": "user", "content": text}]}
        return super().turns(body)

    def role_of(self, turn: Json) -> str:
        if _is_message(turn):
            return super().role_of(turn)
        return "tool" if str(turn.get("type")).endswith(("_output", "_response")) else "assistant"

    def text_of(self, turn: Json) -> str:
        return super().text_of(turn) if _is_message(turn) else ""

    def with_text(self, turn: Json, text: str) -> Json:
        return super().with_text(turn, text) if _is_message(turn) else turn

    def plain_turn(self, turn: Json) -> Json:
        """A message that has its content means the same with any id, or none."""
        is_whole = _is_message(turn) and turn.get("content") is not None
        return super().plain_turn(without(("id", "type", "status"), turn) if is_whole else turn)

    def plain_field(self, name: str, value: Any) -> Any:
        return None if name == "stream" and value is False else super().plain_field(name, value)

    def next_turns(self, reply: Message, earlier: list[Json], asked: Json) -> list[Json]:
        thoughts = [from_json(each.item) for each in reply.parts if isinstance(each, Thought)]
        keeps_thinking = any(each.get("type") == "reasoning" for each in earlier)
        answer: Json = {"role": "assistant", "content": reply.text}
        if earlier and isinstance(earlier[-1].get("content"), list):
            answer = without(("id",), self.with_text(earlier[-1], reply.text))
        return [*thoughts * keeps_thinking, answer, without(("id",), self.following(asked))]

    def is_safe_early(self, body: Json) -> bool:
        kinds = (each.get("type") or "message" for each in self.turns(body))
        is_harmless = all(each in _HARMLESS_ITEMS for each in kinds) and _are_harmless(body)
        return is_harmless and not (is_acting(body) or has_any(body, _STATEFUL_FIELDS))

    def may_draft(self, body: Json) -> bool:
        """A response is stored by default, and the next request may refer to it by its id."""
        return body.get("store") is False

    def warm_up(self, body: Json, is_hosted: bool) -> Json:
        least = LONGEST_WARM_UP if is_hosted else 1
        return body | {"max_output_tokens": least, "store": False, "stream": True}

    def reader(self) -> "ItemReader":
        return ItemReader()

    def error(self, status: int, code: str, message: str) -> Json:
        return CHAT_COMPLETIONS.error(status, code, message)

    def error_event(self, error: Json) -> bytes:
        """The event's own fields are flat, but OpenAI's clients raise only for an `error`."""
        return named_event(error["error"] | error | {"type": "error", "sequence_number": 0})


class ItemReader(AnswerReader):
    """The last event repeats the whole response, so deltas only tell when output has come."""

    def __init__(self) -> None:
        self._response: Json | None = None

    def push(self, data: str | bytes) -> list[Text | Reasoning]:
        event = from_json(data)
        kind, response = event.get("type") or "", event.get("response") or event
        if "output" in response:
            self.id = str(response.get("id") or "")
        if kind in ("error", "response.failed") or response.get("error"):
            raise ReportedError(response.get("error") or event)
        if kind.endswith(".delta"):
            piece = Reasoning if "reasoning" in kind else Text
            return [piece(str(event["delta"]) if "text" in kind or "refusal" in kind else "")]
        if response.get("status") in ("completed", "incomplete") and "output" in response:
            self._response = response
            return [] if kind else [Text(self.reply.text if self.reply else "")]
        return []

    @property
    def reply(self) -> Message | None:
        if not self._response:
            return None
        return Message("assistant", filter(None, map(_part, as_objects(self._response["output"]))))

    @property
    def usage(self) -> Usage:
        usage = as_object((self._response or {}).get("usage"))
        counts = counts_in(usage) | counts_in(usage.get("input_tokens_details"))
        return Usage(
            prompt_tokens=counts.get("input_tokens"),
            reused_tokens=counts.get("cached_tokens"),
            output_tokens=counts.get("output_tokens"),
        )


def _is_message(turn: Json) -> bool:
    return turn.get("type") in (None, "message") and "role" in turn


def _are_harmless(holder: Json, may_nest: bool = True) -> bool:
    return all(
        tool.get("type") in _HARMLESS_TOOLS
        or (may_nest and tool.get("type") == "namespace" and _are_harmless(tool, may_nest=False))
        for tool in as_objects(holder.get("tools"))
    )


def _part(item: Json) -> Part | None:
    if (kind := item.get("type")) in _CALLS:
        return ToolCall(*(str(item.get(name, "")) for name in ("call_id", "name", "arguments")))
    if kind == "reasoning":
        return Thought("", to_json(item))
    texts = (each["text"] for each in as_objects(item.get("content")) if is_text(each))
    return Text("".join(texts)) if kind == "message" else None


RESPONSES = Responses()
