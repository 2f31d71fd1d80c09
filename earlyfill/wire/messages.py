"""This is the adapter for Anthropic's Messages API."""

from itertools import takewhile
from typing import Any

from pydantic_core import from_json, to_json

from ..core import Message, Part, Reasoning, Text, ToolCall, Usage
from .chat_completions import is_acting
from .events import named_event
from .interface import AnswerReader, Json, ReportedError, Thought
from .parts import PartsWire, as_object, as_objects, counts_in, has_any, is_text, without

# The application runs these tools itself. A type has its version after the name.
_HARMLESS_TOOLS = ("custom", "bash_", "text_editor_", "memory_", "computer_2")
# With any of these, the service keeps or resumes something, or spends a credit.
_STATEFUL_FIELDS = (
    "container",
    "thread",
    "resumption",
    "compaction",
    "fallback_credit_token",
    "store",
)
_THINKING = ("thinking", "redacted_thinking")
_ERROR_TYPES = {
    **{401: "authentication_error", 403: "permission_error", 404: "not_found_error"},
    **{413: "request_too_large", 429: "rate_limit_error"},
    **{502: "api_error", 503: "overloaded_error"},
}


class Messages(PartsWire):
    path, hints_path = "/v1/messages", "/v1/messages/hints"
    system_field, own_depth, key_header = "system", 3, "x-api-key"
    form_fields, warms_last_text = ("stream",), False
    personal_fields = ("metadata", "diagnostics", "cache_salt")
    prompt_fields = ("model", "tools", "tool_choice", "thinking", "output_config", "cache_control")
    version_headers = ("anthropic-version", "anthropic-beta")
    known_fields = (
        *("cache_control", "max_tokens", "metadata", "output_config", "service_tier", "stream"),
        *("stop_sequences", "temperature", "thinking", "tool_choice", "top_k", "top_p"),
    )

    def caller(self, body: Json) -> Json:
        """A withdrawal's query has it as `user`, as in the other APIs."""
        user = as_object(body.get("metadata")).get("user_id", body.get("user"))
        return {} if user is None else {"user": str(user)}

    def role_of(self, turn: Json) -> str:
        if isinstance(parts := turn.get("content"), list) and parts:
            has_result = any(as_object(each).get("type") == "tool_result" for each in parts)
            if has_result and not is_text(parts[-1]):
                return "tool"
        return super().role_of(turn)

    def context_of(self, turn: Json) -> list[str]:
        """Claude Code opens a turn with reminders, each a part of its own."""
        parts = turn.get("content")
        if not (
            isinstance(parts, list) and turn.get("role") == "user" and is_text([0, *parts][-1])
        ):
            return []
        return [each["text"] for each in takewhile(_is_reminder, parts[:-1])]

    def plain_field(self, name: str, value: Any) -> Any:
        return None if name == "stream" and value is False else super().plain_field(name, value)

    def next_turns(self, reply: Message, earlier: list[Json], asked: Json) -> list[Json]:
        blocks = as_objects(earlier[-1].get("content")) if earlier else []
        content: Any = reply.text
        if any(each.get("type") in _THINKING for each in blocks):
            thoughts = [from_json(each.item) for each in reply.parts if isinstance(each, Thought)]
            content = [*thoughts, {"type": "text", "text": reply.text}]
        return [{"role": "assistant", "content": content}, self.following(asked)]

    def is_safe_early(self, body: Json) -> bool:
        kinds = (each.get("type") or "custom" for each in as_objects(body.get("tools")))
        is_harmless = all(str(each).startswith(_HARMLESS_TOOLS) for each in kinds)
        return is_harmless and not (is_acting(body) or has_any(body, _STATEFUL_FIELDS))

    def may_warm(self, body: Json) -> bool:
        """Only what precedes a mark is cached, and a warm-up can't think or be made to call."""
        marked = self._marked_before_text(body)
        contents = (as_objects(each.get("content")) for each in self.turns(marked))
        blocks = [*as_objects(marked.get("tools")), *(b for each in contents for b in each)]
        thinks = as_object(body.get("thinking")).get("type", "disabled") != "disabled"
        must_call = as_object(body.get("tool_choice")).get("type") in ("any", "tool")
        return any(each.get("cache_control") for each in blocks) and not (thinks or must_call)

    def warm_up(self, body: Json, is_hosted: bool) -> Json:
        """Ollama refuses a limit of 0, and Anthropic refuses it in a stream."""
        if is_hosted:
            return self._marked_before_text(body) | {"max_tokens": 0, "stream": False}
        return body | {"max_tokens": 1, "stream": True}

    def reader(self) -> "BlockReader":
        return BlockReader()

    def error(self, status: int, code: str, message: str) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def error_event(self, error: Json) -> bytes:
        return named_event(error)

    def _marked_before_text(self, body: Json) -> Json:
        """Return the body with a stand-in for the typed text, and no mark on that or after it.

        The real request has other text there, and would never read such an entry. So that mark
        moves to the last block before the text, where the service finds it by looking back.
        """
        *turns, last = self.turns(body) or [self.blank_turn()]
        blocks = _blocks(last)
        at = max((at for at, each in enumerate(blocks) if is_text(each)), default=len(blocks))
        marks = [
            each["cache_control"] for each in (*blocks[at:], body) if each.get("cache_control")
        ]
        turns.append(last | {"content": [*blocks[:at], {"type": "text", "text": "."}]})
        body = without(["cache_control"], body)
        if not marks:
            return self.with_turns(body, turns)
        for place in reversed(range(len(turns))):
            blocks = _blocks(turns[place])
            shared = blocks[:-1] if place == len(turns) - 1 else blocks
            if marked := _with_mark(shared, marks[0]):
                turns[place] = turns[place] | {"content": marked + blocks[len(shared) :]}
                return self.with_turns(body, turns)
        tools = _with_mark(as_objects(body.get("tools")), marks[0])
        return self.with_turns(body, turns) | ({"tools": tools} if tools else {})


class BlockReader(AnswerReader):
    def __init__(self) -> None:
        self._blocks: dict[int, tuple[Json, dict[str, list[str]]]] = {}  # each with its deltas
        self._counts: dict[str, int] = {}
        self._reason: str | None = None

    def push(self, data: str | bytes) -> list[Text | Reasoning]:
        match event := from_json(data):
            case {"type": "error"} | {"error": {}}:
                raise ReportedError(event.get("error"))
            case {"type": "message_start", "message": message} | ({"type": "message"} as message):
                self._note(message, message)
                blocks = enumerate(message.get("content") or ())
                return [piece for each in blocks for piece in self._begin(*each)]
            case {"type": "content_block_start"}:
                return self._begin(event["index"], event["content_block"])
            case {"type": "content_block_delta", "delta": delta}:
                _, deltas = self._blocks.setdefault(event["index"], ({"type": "text"}, {}))
                for name in ("text", "thinking", "signature", "partial_json"):
                    if isinstance(delta.get(name), str):
                        deltas.setdefault(name, []).append(delta[name])
                return _output(delta)
            case {"type": "message_delta", "delta": delta}:
                self._note(event, delta)
        return []

    @property
    def reply(self) -> Message | None:
        parts = (_part(*each) for each in self._blocks.values())
        return Message("assistant", filter(None, parts)) if self._reason else None

    @property
    def usage(self) -> Usage:
        """Its `input_tokens` leaves out those that were read from the cache, or written to it."""
        counts = self._counts
        inputs = [count for name, count in counts.items() if name.endswith("input_tokens")]
        return Usage(
            prompt_tokens=sum(inputs) if inputs else None,
            reused_tokens=counts.get("cache_read_input_tokens"),
            output_tokens=counts.get("output_tokens"),
        )

    def _note(self, with_usage: Json, with_reason: Json) -> None:
        self._counts |= counts_in(with_usage.get("usage"))
        self._reason = with_reason.get("stop_reason") or self._reason

    def _begin(self, index: int, block: Json) -> list[Text | Reasoning]:
        output = [Text("")] if block["type"] == "tool_use" else _output(block)
        self._blocks[index] = block, {}
        return [*output]


def _is_reminder(part: Any) -> bool:
    return is_text(part) and part["text"].startswith("<system-reminder>")


def _blocks(turn: Json) -> list[Json]:
    content = turn.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else as_objects(content)


def _with_mark(blocks: list[Json], mark: Any) -> list[Json]:
    """Return them with a mark on the last that can have one, or nothing if none can."""
    for at, block in reversed(list(enumerate(blocks))):
        if block.get("type") not in _THINKING and block.get("text") != "":
            return [*blocks[:at], {"cache_control": mark} | block, *blocks[at + 1 :]]
    return []


def _output(block: Json) -> list[Text | Reasoning]:
    kinds: dict[str, type[Text | Reasoning]] = {"text": Text, "thinking": Reasoning}
    return [kind(str(block[name])) for name, kind in kinds.items() if block.get(name)]


def _part(start: Json, deltas: dict[str, list[str]]) -> Part | None:
    block = start | {
        name: f"{start.get(name) or ''}{''.join(each)}" for name, each in deltas.items()
    }
    if block["type"] == "tool_use":
        arguments = block.get("partial_json") or to_json(block.get("input")).decode()
        return ToolCall(str(block.get("id")), str(block.get("name")), arguments)
    if block["type"] in _THINKING:
        return Thought(str(block.get("thinking", "")), to_json(block))
    return Text(block["text"]) if is_text(block) else None


MESSAGES = Messages()
