"""Turns a reply's events into the answer that the client asked for: a stream, or one object."""

import time
from contextlib import suppress
from uuid import uuid4

from pydantic_core import from_json, to_json

from ..core import Event, Finish, Reasoning, Relayed, Text, ToolCall, Usage
from ..openai_format import END_OF_STREAM, EventSplitter, Json, as_completion, as_event


class Answer:
    """An engine's own answer passes as it is, but for a draft, which it always streams."""

    def __init__(self, body: Json, model: str, keeps_reply: bool) -> None:
        options = body.get("stream_options")
        self.is_streamed = bool(body.get("stream"))
        self.status = 200
        self.headers = {
            "content-type": "text/event-stream" if self.is_streamed else "application/json"
        }
        self._wants_usage = isinstance(options, dict) and options.get("include_usage")
        self._keeps_reply = keeps_reply or not self.is_streamed
        self._fields = {
            "id": f"chatcmpl-{uuid4().hex}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model,
        }
        self._chunks: list[Json] = []
        self._passed = bytearray()
        self._is_passed_on = self._has_begun = self._is_cut = False
        self._tool_calls = 0

    def add(self, event: Event, is_drafted: bool) -> bytes | None:
        """What to send now, if anything."""
        if isinstance(event, Relayed) and not is_drafted:
            self._is_passed_on, self.status, self.headers = True, event.status, dict(event.headers)
            if self._keeps_reply:
                self._passed += event.data
            return event.data
        if self._is_passed_on:
            return None
        chunks = self._as_chunks(event)
        if self._keeps_reply:
            self._chunks += chunks
        if not self.is_streamed:
            return self._whole() if isinstance(event, Finish) else None
        data = b"".join(as_event(each) for each in chunks if self._is_wanted(each))
        return data + END_OF_STREAM * isinstance(event, Finish)

    def reply(self) -> Json | None:
        """The assistant's message, once it has ended. None if the answer holds none."""
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            if not self._is_passed_on:
                whole = as_completion(self._chunks)
            elif self.is_streamed:
                whole = as_completion(_parsed(bytes(self._passed)))
            else:
                whole = from_json(self._passed)
            choice = whole["choices"][0]
            if choice["finish_reason"] and not self._is_cut:
                return dict(choice["message"])
        return None

    def _whole(self) -> bytes:
        failures = [each for each in self._chunks if each.get("error")]
        return to_json(failures[0] if failures else as_completion(self._chunks))

    def _is_wanted(self, chunk: Json) -> bool:
        return bool(self._wants_usage or chunk.get("choices") or not chunk.get("usage"))

    def _as_chunks(self, event: Event) -> list[Json]:
        match event:
            case Relayed():
                self.headers = dict(event.headers) | {"content-type": self.headers["content-type"]}
                self._has_begun, self._fields = True, {}
                return _parsed(event.data)
            case Text(text):
                return [self._chunk({"content": text})]
            case Reasoning(text):
                return [self._chunk({"reasoning_content": text})]
            case ToolCall(id, name, arguments):
                call = {"index": self._tool_calls, "id": id, "type": "function"}
                self._tool_calls += 1
                function = {"name": name, "arguments": arguments}
                return [self._chunk({"tool_calls": [call | {"function": function}]})]
            case Finish(reason, usage):
                if not self._fields:  # the engine's own chunks have ended it
                    return []
                self._is_cut = reason == "cancelled"
                last = self._chunk({}, "stop" if self._is_cut else reason)
                return [last, self._fields | {"choices": [], "usage": _usage(usage)}]

    def _chunk(self, delta: Json, reason: str | None = None) -> Json:
        if not self._has_begun:
            self._has_begun, delta = True, {"role": "assistant", **delta}
        return self._fields | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


def _parsed(data: bytes) -> list[Json]:
    return [from_json(each) for each in EventSplitter().push(data)]


def _usage(usage: Usage) -> Json:
    """A function that doesn't report its tokens gets zeros, since clients expect numbers."""
    prompt, output = usage.prompt_tokens or 0, usage.output_tokens or 0
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": usage.reused_tokens or 0},
    }
