"""A dialect knows how to ask one engine. This one is for any server with OpenAI's API."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ...core import Event, Finish, Request, ToolCall
from ...settings import Settings
from ...wire.chat_completions import ChunkReader
from ...wire.events import event_data
from ...wire.interface import Json, WireRequest
from ...wire.parts import without
from .cache import LoadedModel
from .call import Call, defused
from .client import Client
from .errors import UNKNOWN_SHAPE, EngineError
from .profiles import EngineProfile, Traits
from .reader import ReplyReader
from .relay import relay

_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")
_CUT_SHORT = ("length", "model_length", "max_tokens")
_BLOCKED = ("content_filter", "refusal", "safety", "recitation", "sensitive", "prohibited")


class EngineInfo(NamedTuple):
    models: list[str]
    slots: int | None = None
    context_tokens: int | None = None
    block_tokens: int = 1  # its cache is reused in whole blocks

    def chosen(self, given: str | None) -> str:
        """Return the model that was named, or else the only one."""
        return given or (self.models[0] if len(self.models) == 1 else "")


class Dialect:
    """Each running engine has one. Our own requests are written out, and others are relayed."""

    names_slots = unloads_models = False
    abort_seconds: float = 1
    echoes_prefix = opens_reasoning = False  # as probes have found

    def __init__(self, client: Client, settings: Settings, profile: EngineProfile) -> None:
        self.client, self.profile, self.settings = client, profile, settings
        self.extras = settings.backend_options
        self.refused_fields: frozenset[str] = frozenset()
        self.after_reply: Callable[[str, str, bool], None] = lambda model, text, is_whole: None

    async def inspect(self, model: str | None) -> EngineInfo:
        try:
            listed = _models_in(await self.client.json("/v1/models"))
        except EngineError as error:
            # A service may have no list, or want another kind of key for it.
            is_unneeded = self.profile.bills and (model or self.settings.api)
            may_lack = (is_unneeded and error.kind != "down") or error.status in (404, 405)
            if (error.status or 0) >= 500 or not may_lack:
                raise
            listed = {}
        chosen = next((each for name, each in listed.items() if model in (None, name)), {})
        lengths = (chosen.get(name) for name in _CONTEXT_FIELDS)
        context = next((each for each in lengths if isinstance(each, int)), None)
        return EngineInfo(list(listed), context_tokens=context)

    async def is_hosted(self, model: str) -> bool:
        """Tell whether a third party runs this model, and bills for it."""
        return self.profile.bills

    async def traits(self, model: str) -> Traits:
        """Tell how the engine caches this model. Like `inspect`, it must change nothing there."""
        return Traits() if self.profile.cache_per_slot else Traits("free")

    def cache_name(self, model: str) -> str:
        """Return one name for all spellings of a model that share a cache."""
        return model

    def load_options(self, request: Request) -> Json:
        """Return the request's options that make the engine load its model anew if they change."""
        return {}

    async def loaded_models(self) -> dict[str, LoadedModel] | None:
        """Return the models in memory by `cache_name`, if the engine loads and unloads them."""
        return None

    async def process(self, model: str) -> str | None:
        """Return None unless the model is in memory, and else a mark that changes at a restart.

        Unlike a look at the slots, this never waits for a batch.
        """
        loaded = await self.loaded_models()
        return "" if loaded is None or self.cache_name(model) in loaded else None

    async def load(self, call: Call) -> None:
        """Return once the call's model is in memory, on an engine that `unloads_models`."""

    async def unload(self, model: str) -> None:
        """Return once the model is out of memory, on an engine that loads it again itself."""

    async def render(self, call: Call) -> str:
        """Return the prompt as the engine's template writes it, or "" if it has no way to say."""
        return ""

    async def warm_prompt(self, call: Call) -> Finish:
        """Cache `call.prompt`, which `render` has written. An engine with slots needs this."""
        raise NotImplementedError

    async def count_tokens(self, model: str, *texts: str) -> list[int]:
        """Return the tokens of each text, or nothing if the engine has no way to say."""
        return []

    async def abort(self, call: Call) -> None:
        """Stop a request, on an engine that has a quicker way than noticing the hang-up."""

    def steer(self, call: Call, body: Json) -> Json:
        """Add the engine's own fields, such as a slot or a priority."""
        return body

    def is_limited(self, call: Call) -> bool:
        """Tell whether the engine is told the request's `max_tokens`."""
        is_replaced = call.fills_context or self.extras.get("max_completion_tokens")
        return "max_tokens" not in self.client.removed and not is_replaced

    async def complete(self, call: Call) -> Finish:
        """Send a request. Cancelling this aborts it, and every failure is an EngineError."""
        call = replace(call, left_out=self.refused_fields)
        while True:
            try:
                send = self._relay if isinstance(call.request, WireRequest) else self._ask
                finish = await (self.warm_prompt if call.prompt else send)(call)
            except EngineError as error:
                has_begun = call.control and call.control.has_output
                if has_begun or not (simpler := _simplified(call, error)) or not call.pay_again():
                    raise
                call = simpler
            except UNKNOWN_SHAPE:
                raise EngineError("sent an answer of an unknown shape") from None
            except asyncio.CancelledError:
                with suppress(EngineError, TimeoutError):
                    await asyncio.wait_for(self.abort(call), self.abort_seconds)
                raise
            else:
                self.refused_fields |= call.left_out  # only now is it certain that they were
                return finish

    async def stream(self, call: Call) -> AsyncGenerator[Event]:
        """Yield our own request's reply, and a Finish unless the engine breaks off."""
        body, chunks = self._as_accepted(self.steer(call, self._body(call)), call), ChunkReader()
        events = self.client.stream("/v1/chat/completions", body, call.headers, event_data)
        async with aclosing(events):
            async for data in events:
                with self.client.reported_errors(body):
                    pieces = chunks.push(data)
                for piece in pieces:
                    yield piece
        if chunks.reason.startswith(_BLOCKED):
            raise EngineError("blocked the reply", "blocked")
        if reply := chunks.reply:
            for tool_call in (calls := [each for each in reply.parts if type(each) is ToolCall]):
                yield tool_call
            is_cut = chunks.reason in _CUT_SHORT
            yield Finish("length" if is_cut else "tool_calls" if calls else "stop", chunks.usage)

    async def _ask(self, call: Call) -> Finish:
        echo = defused(call.prefix) if self.echoes_prefix else ""
        limit = None if self.is_limited(call) else call.request.sampling.max_tokens
        reader, finish = ReplyReader(call, echo, self.opens_reasoning, limit), None
        async with (
            self.client.silence(self.client.seconds) as heard,
            aclosing(self.stream(call)) as events,
        ):
            async for event in events:
                heard()
                if isinstance(event, Finish):
                    finish = event
                else:
                    reader.push(event)
                if reader.ending:
                    break
        if not (finish := reader.finish(finish, self.profile.may_end_early)):
            raise EngineError("ended its answer early")
        if reader.written:
            self.after_reply(call.model, "".join(reader.written), finish.reason == "stop")
        return finish

    async def _relay(self, call: Call) -> Finish:
        request = call.request
        assert isinstance(request, WireRequest)
        if call.is_unsent and call.purpose == "warm_up" and not request.last_text:
            request = request.with_last_text(".")  # many engines refuse an empty message
        wire, body = request.wire, request.current_body() if call.is_unsent else request.body
        body = self.extras | body if wire.takes_backend_options else body
        if call.purpose == "warm_up":
            body = wire.warm_up(body, self.profile.bills)
        if self.settings.chosen_mode != "off":  # else the engine gets what it would get directly
            body = self.steer(call, body)
        if wire.may_be_stored:
            body = self._as_accepted(body, call, without(["store"] * call.is_unsent, request.body))
        elif "priority" in call.left_out and "priority" not in request.body:
            body = without(["priority"], body)
        return await relay(self.client, request, body, call)

    def _body(self, call: Call) -> Json:
        request = call.request
        body = {**self.extras, "model": call.model, "messages": call.messages, "stream": True}
        body["stream_options"] = {"include_usage": True}
        if call.fills_context:
            body = without(("max_tokens", "max_completion_tokens"), body)
        elif request.sampling.max_tokens and self.is_limited(call):
            body["max_tokens"] = request.sampling.max_tokens
        elif call.purpose == "warm_up" and body.get("max_completion_tokens"):
            body["max_completion_tokens"] = 1  # the operator's limit is for replies
        if request.tools:
            functions = (vars(t) | {"parameters": json.loads(t.parameters)} for t in request.tools)
            body["tools"] = [{"type": "function", "function": each} for each in functions]
        if request.response_format:
            schema = {"name": "reply", "schema": json.loads(request.response_format)}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body | call.options

    def _as_accepted(self, body: Json, call: Call, kept: Collection[str] = ()) -> Json:
        """Leave out what the engine has refused. Hosted reasoning models rename the limit."""
        if call.is_unsent and self.profile.bills:  # some accounts store a request by default
            body = body | {"store": False}
        left_out = call.left_out.difference(kept)
        if call.purpose == "warm_up" and "max_tokens" in self.client.removed:
            body = body | {"max_completion_tokens": 1}  # or it would be a whole reply
        if "max_tokens" in left_out and "max_tokens" in body:
            body = body | {"max_completion_tokens": body["max_tokens"]}
        return without(left_out if call.is_unsent else left_out - {"store"}, body)


def _simplified(call: Call, error: EngineError) -> Call | None:
    """Return the call without a field of ours that was refused, if the reply can do without it."""
    is_relayed = isinstance(request := call.request, WireRequest)
    if isinstance(request, WireRequest) and not request.wire.may_be_stored:
        has_priority = call.is_unsent and "priority" in {*error.fields} - call.left_out
        return replace(call, left_out=call.left_out | {"priority"}) if has_priority else None
    ours = {"store"} if call.is_unsent and error.is_about_unknown_field else set()
    if call.purpose == "warm_up" or not is_relayed:
        if error.kind == "too_long":
            # If it was the sum, the context ends the reply sooner than the limit would have.
            may_fit = (call.request.sampling.max_tokens or 0) > 1 and not call.fills_context
            return replace(call, fills_context=True) if may_fit else None
        ours |= set() if error.is_about_value else {"max_tokens", "priority", "stream_options"}
    elif call.is_unsent:
        ours.add("priority")
    unneeded = ours.intersection(error.fields) - call.left_out
    return replace(call, left_out=call.left_out | unneeded) if unneeded else None


def _models_in(answer: Any) -> dict[str, Json]:
    """Together's list is bare, and some services' are under `models`, or hold only names."""
    listed = answer if isinstance(answer, list) else answer.get("data") or answer.get("models")
    described = ({"id": each} if isinstance(each, str) else each for each in listed or ())
    return {each.get("id") or each["name"]: each for each in described}
