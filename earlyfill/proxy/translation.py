"""The embedded engine and a function relay nothing, so chat completions are translated for them."""

import time
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias, TypeVar
from uuid import uuid4

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from ..backends.interface import BackendInfo
from ..core import Event, Finish, Image, Message, Part, Reasoning, Text, Tool, ToolCall, Usage
from ..errors import EarlyfillError
from ..protocol import Options
from ..settings import Settings
from ..wire.chat_completions import CHAT_COMPLETIONS, END_OF_STREAM, ChunkReader, as_event
from ..wire.interface import AnswerPiece, Json, WireRequest, thought_in

_TURN_CHARS = 48  # what a template puts around a message counts for this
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


_Item = TypeVar("_Item")
_List: TypeAlias = Annotated[list[_Item], Field(fail_fast=True)]  # an error for each would be slow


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
    """This is a tool that is offered, or a call to one."""

    id: str = ""
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _List[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | str | None = (
        None
    )
    tool_calls: _List[_Tool] | None = None
    tool_call_id: str | None = None


class _Schema(BaseModel):
    definition: Json = Field({"type": "object"}, alias="schema")


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema = _Schema()


class _Body(Options):
    messages: _List[_Message] = Field(min_length=1)
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: _List[_Tool] | None = None
    response_format: _Format | None = None
    stream: bool | None = None
    user: str | None = None


def translate(request: WireRequest, backend: BackendInfo, settings: Settings) -> WireRequest:
    """Fill in all that the body asks for. What the backend can't do raises EarlyfillError."""
    if request.wire is not CHAT_COMPLETIONS:
        raise EarlyfillError(
            "bad_message",
            f"This backend serves only {CHAT_COMPLETIONS.path}. For {request.wire.path}, "
            "put earlyfill in front of an engine that has it.",
        )
    body, context = request.body, backend.context_tokens
    prompt = [body.get(name) for name in ("tools", "response_format")]
    prompt += [turn.get("tool_calls") for turn in request.wire.turns(body)]
    chars = sum(len(each.text) + _TURN_CHARS for each in request.messages) + len(to_json(prompt))
    if chars > context * _LONGEST_TOKEN_CHARS:
        raise EarlyfillError("too_long", f"The context holds {context} tokens. Send less.")
    checked = _check(body)
    limit = checked.max_completion_tokens or checked.max_tokens
    sampling = checked.model_copy(update={"max_tokens": limit}).as_sampling()
    tools = [] if body.get("tool_choice") == "none" else checked.tools or []
    wanted, schema = checked.response_format, None
    if wanted and wanted.type != "text":
        schema = to_json(wanted.json_schema.definition).decode()
    return replace(
        request,
        messages=tuple(map(_message, checked.messages, request.messages)),
        sampling=settings.sampling(sampling),
        tools=tuple(map(_tool, tools)),
        response_format=schema,
    )


class AnswerWriter:
    """A writer turns a reply's events into the answer that was asked for, streamed or not."""

    def __init__(self, body: Json, model: str) -> None:
        options = body.get("stream_options")
        self._is_streamed = bool(body.get("stream"))
        self._wants_usage = isinstance(options, dict) and options.get("include_usage")
        self._fields = {
            "id": f"chatcmpl-{uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._role: Json = {"role": "assistant"}  # for the first chunk
        self._reader, self._calls = ChunkReader(), list[Json]()

    def add(self, event: Event) -> AnswerPiece | None:
        """Return what to send now, if anything."""
        reason = event.reason.replace("cancelled", "stop") if isinstance(event, Finish) else None
        choice = {"index": 0, "delta": self._role | self._delta(event), "finish_reason": reason}
        chunk = self._fields | {"object": "chat.completion.chunk", "choices": [choice]}
        self._role = {}
        if not (isinstance(event, Finish) and event.reason == "cancelled"):  # which ties no page
            self._reader.push(to_json(chunk))
        if not isinstance(event, Finish):
            return self._piece(as_event(chunk)) if self._is_streamed else None
        usage = {"usage": _usage(event.usage)}
        if self._is_streamed:
            figures = as_event(chunk | usage | {"choices": []}) if self._wants_usage else b""
            return self._piece(as_event(chunk) + figures + END_OF_STREAM)
        choice = {"index": 0, "message": self._message(), "logprobs": None, "finish_reason": reason}
        return self._piece(
            to_json(chunk | usage | {"object": "chat.completion", "choices": [choice]})
        )

    def _delta(self, event: Event) -> Json:
        if isinstance(event, ToolCall):
            function = {"name": event.name, "arguments": event.arguments}
            self._calls.append({"id": event.id, "type": "function", "function": function})
            return {"tool_calls": [{"index": len(self._calls) - 1} | self._calls[-1]]}
        if isinstance(event, Text | Reasoning):
            return {"content" if isinstance(event, Text) else "reasoning_content": event.text}
        return {}

    def _message(self) -> Json:
        said = self._reader.reply or Message("assistant", "")
        message: Json = {"role": "assistant", "content": said.text or (None if self._calls else "")}
        extras = {"reasoning_content": thought_in(said), "tool_calls": self._calls}
        return message | {name: value for name, value in extras.items() if value}

    def _piece(self, data: bytes) -> AnswerPiece:
        kind = "text/event-stream" if self._is_streamed else "application/json"
        return AnswerPiece(data, 200, (("content-type", kind),), self._reader)


def _usage(usage: Usage) -> Json:
    """A function that doesn't report its tokens gets zeros, since clients expect numbers."""
    prompt, output = usage.prompt_tokens or 0, usage.output_tokens or 0
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": usage.reused_tokens or 0},
    }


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


def _message(checked: _Message, read: Message) -> Message:
    listed = checked.content if isinstance(checked.content, list) else []
    parts: list[Part] = [Image(p.image_url.url) for p in listed if isinstance(p, _ImagePart)]
    parts.append(Text(read.text))
    for call in checked.tool_calls or ():
        parts.append(ToolCall(call.id, call.function.name, call.function.arguments))
    role = "system" if checked.role == "developer" else checked.role
    return Message(role, parts, checked.tool_call_id)


def _tool(tool: _Tool) -> Tool:
    schema = to_json(tool.function.parameters or {"type": "object"}).decode()
    return Tool(tool.function.name, tool.function.description or "", schema)
