"""Compares OpenAI requests by what they mean, since applications respell what they send back."""

import hashlib
from typing import Any

from pydantic_core import to_json

from ..core import Original, Request
from ..openai_format import Json, is_text_part, with_text

SYSTEM, HISTORY, LAST = "messages.system", "messages.history", "messages.last"
# These change the prompt before the last message, and so void what was prefilled.
BEFORE_THE_TEXT = ("user", "model", "tools", SYSTEM, HISTORY)

_NO_EFFECT = ("messages", "stream", "stream_options")
# A metric may name these. Any other name is the client's own text.
_KNOWN_FIELDS = {
    *("chat_template_kwargs", "frequency_penalty", "logit_bias", "logprobs", "metadata", "n"),
    *("max_completion_tokens", "max_tokens", "parallel_tool_calls", "presence_penalty", "seed"),
    *("reasoning_effort", "response_format", "stop", "store", "temperature", "tool_choice"),
    *("top_k", "top_logprobs", "top_p"),
}


def original_of(body: Json, messages: list[Json]) -> Original:
    """The order of keys counts inside a tool or a schema, since a template prints it."""
    names = sorted(name for name in body if name not in _NO_EFFECT and body[name] is not None)
    fields = tuple((name, _digest(_plain(name, body[name]))) for name in names)
    digests = [_digest(_plain_message(each)) for each in messages[:-1]]
    for last in map(_plain_message, messages[-1:]):
        content = last.get("content")
        has_several = isinstance(content, list) and sum(map(is_text_part, content)) > 1
        digests.append(_digest(last if has_several else _plain_message(with_text(last, ""))))
    return Original(fields, tuple(digests), to_json(body))


def first_difference(hinted: Request, sent: Request) -> str | None:
    """The name of the first thing that differs, in the order of the prompt. Never any text."""
    assert hinted.original
    assert sent.original
    ours, theirs = dict(hinted.original.fields), dict(sent.original.fields)
    differing = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    if early := [name for name in ("user", "model", "tools") if name in differing]:
        return early[0]
    before, after = hinted.original.messages, sent.original.messages
    if before[:-1] != after[:-1]:
        is_system = sent.messages[0].role in ("system", "developer") and before[:1] != after[:1]
        return SYSTEM if is_system else HISTORY
    if before != after or hinted.messages[-1].text != sent.messages[-1].text:
        return LAST
    return next((name if name in _KNOWN_FIELDS else "other" for name in differing), None)


def _plain(name: str, value: Any) -> Any:
    if name == "stop" and isinstance(value, str):
        return [value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _plain_message(message: Json) -> Json:
    """Without empty fields, and with a string in place of a lone text part."""
    if len(message) == 2 and type(message.get("role")) is type(message.get("content")) is str:
        return {"content": message["content"], "role": message["role"]}  # the usual case, quickly
    plain: Json = _sorted(message)
    match plain.get("content"):
        case [{"type": "text", "text": str(text), **others}] if not others:
            plain["content"] = text
    return plain


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value) if value[key] not in (None, [])}
    return [_sorted(each) for each in value] if isinstance(value, list) else value


def _digest(value: Any) -> bytes:
    return hashlib.sha256(to_json(value)).digest()
