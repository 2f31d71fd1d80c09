"""This module puts tools, calls and their results into a prompt."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from ...core import Message, Messages, Tool, ToolCall
from ...errors import EarlyfillError

_INSTRUCTIONS = """You can call functions. These are the functions, as JSON schemas:
<tools>{tools}</tools>

If the request needs one or more of them, answer with nothing but the calls, in exactly this format:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
When you have their results, or no function fits, answer in plain words."""
_AFTER_RESULTS = "Now answer in plain words, unless you need another call."


def as_dicts(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """Return the tools in the form that chat templates take."""
    functions = (vars(tool) | {"parameters": _parsed(tool.parameters)} for tool in tools)
    return [{"type": "function", "function": function} for function in functions]


def message_as_dict(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": _call_as_dict(call)}
        for call in _calls_in(message)
    ]
    extras = {"tool_calls": calls, "tool_call_id": message.tool_call_id}
    return {"role": message.role, "content": message.text} | {k: v for k, v in extras.items() if v}


def in_words(chat: Messages, tools: Sequence[Tool]) -> Messages:
    """Rewrite a chat as plain text, for a template that knows nothing of tools."""
    messages = list(_plain(chat))
    if tools:
        instructions = _INSTRUCTIONS.format(tools=_dumped(as_dicts(tools)))
        given = [messages.pop(0).text] if messages[0].role == "system" else []
        messages.insert(0, Message("system", "\n\n".join([*given, instructions])))
    return tuple(messages)


def _plain(chat: Messages) -> Iterator[Message]:
    """Write calls and results as text. Results get no tags, which a small model would imitate."""
    names: dict[str | None, str] = {}
    for are_results, messages in groupby(chat, lambda message: message.role == "tool"):
        if are_results:
            results = (
                f"Result of {names.get(each.tool_call_id, 'the call')}: {each.text}"
                for each in messages
            )
            yield Message("user", "\n\n".join([*results, _AFTER_RESULTS]))
            continue
        for message in messages:
            names |= {call.id: call.name for call in _calls_in(message)}
            calls = list(map(_call_as_dict, _calls_in(message)))
            tagged = f"<tool_call>{_dumped(calls)}</tool_call>" if calls else ""
            yield Message(message.role, message.text + tagged)


def _calls_in(message: Message) -> list[ToolCall]:
    return [part for part in message.parts if isinstance(part, ToolCall)]


def _call_as_dict(call: ToolCall) -> dict[str, Any]:
    return {"name": call.name, "arguments": _parsed(call.arguments or "{}")}


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parsed(text: str) -> Any:
    def without_tags(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Break up tags in keys, since transformers keeps control tokens only out of values."""
        return {key.replace("<", "<\u200b"): value for key, value in pairs}

    try:
        return json.loads(text, object_pairs_hook=without_tags)
    except (ValueError, RecursionError):
        raise EarlyfillError("bad_message", "A tool call's arguments must be JSON.") from None
