"""Reads the body of an OpenAI request into a `Request`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json, to_json

from ..backends.interface import BackendInfo
from ..core import Image, Message, Messages, Part, Request, Text, Tool, ToolCall, User
from ..errors import EarlyfillError
from ..openai_format import Json, text_of
from ..protocol import Options
from ..settings import Settings
from .meaning import original_of

_LONGEST_TOKEN_CHARS = 16  # on average; past this, tokenising would only keep others waiting
# What only an engine can do, with the values that ask for none of it.
_ENGINE_ONLY: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Url(BaseModel):
    url: str


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _Url


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    arguments: str = "{}"


class _Tool(BaseModel):
    """One that is offered, or a call to one."""

    id: str = ""
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | str | None = (
        None
    )
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None


class _Schema(BaseModel):
    definition: Json = Field({"type": "object"}, alias="schema")


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema = _Schema()


class _Body(Options):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[_Tool] | None = None
    response_format: _Format | None = None
    stream: bool | None = None
    user: str | None = None


def parse_body(data: bytes) -> Json:
    try:
        body = from_json(data, allow_inf_nan=False)  # refuses lone surrogates and deep nesting
    except ValueError:
        raise EarlyfillError("bad_message", "Send valid JSON, in well-formed UTF-8.") from None
    if not isinstance(body, dict):
        raise EarlyfillError("bad_message", "Send a JSON object.")
    return body


def user_in(body: Json) -> User | None:
    return None if body.get("user") is None else User(str(body["user"]))


def messages_in(body: Json) -> list[Json]:
    """Empty if they are malformed."""
    messages = body.get("messages")
    return messages if isinstance(messages, list) and all(type(m) is dict for m in messages) else []


def read_request(body: Json, backend: BackendInfo, settings: Settings) -> Request:
    """Raises EarlyfillError for what the backend can't do. An engine is its own judge of that."""
    original, user = original_of(body, messages_in(body)), user_in(body)
    if backend.relays:  # so the text is only for predicting and for counting
        texts = (Message(each.get("role", "user"), text_of(each)) for each in messages_in(body))
        return Request(tuple(texts) or (Message("user", ""),), user=user, original=original)
    checked = _check(body)
    messages = tuple(map(_message, checked.messages, body["messages"]))
    _check_messages(messages, backend.context_tokens)
    limit = checked.max_completion_tokens or checked.max_tokens
    sampling = checked.model_copy(update={"max_tokens": limit}).as_sampling()
    tools = [] if body.get("tool_choice") == "none" else checked.tools or []
    wanted, schema = checked.response_format, None
    if wanted and wanted.type != "text":
        schema = to_json(wanted.json_schema.definition).decode()
    return Request(
        messages,
        settings.sampling(sampling),
        tuple(map(_tool, tools)),
        schema,
        user=user,
        original=original,
    )


def _check(body: Json) -> _Body:
    for name, harmless in _ENGINE_ONLY.items():
        if body.get(name) not in (None, *harmless):
            raise EarlyfillError("bad_message", f"This backend doesn't support {name} as given.")
    try:
        return _Body.model_validate(body)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        field = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
        raise EarlyfillError("bad_message", f"Correct {field}. {error['msg']}.") from None


def _check_messages(messages: Messages, context_tokens: int) -> None:
    if sum(len(message.text) for message in messages) > context_tokens * _LONGEST_TOKEN_CHARS:
        raise EarlyfillError("too_long", f"The context holds {context_tokens} tokens. Send less.")


def _message(checked: _Message, given: Json) -> Message:
    listed = checked.content if isinstance(checked.content, list) else []
    parts: list[Part] = [Image(p.image_url.url) for p in listed if isinstance(p, _ImagePart)]
    parts.append(Text(text_of(given)))
    for call in checked.tool_calls or ():
        parts.append(ToolCall(call.id, call.function.name, call.function.arguments))
    role = "system" if checked.role == "developer" else checked.role
    return Message(role, parts, checked.tool_call_id)


def _tool(tool: _Tool) -> Tool:
    schema = to_json(tool.function.parameters or {"type": "object"}).decode()
    return Tool(tool.function.name, tool.function.description or "", schema)
