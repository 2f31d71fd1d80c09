"""A stand-in for SGLang, and for llama-server's slots. A character is a token; faults to order."""

import asyncio
import json
import re
import zlib
from contextlib import asynccontextmanager
from os.path import commonprefix

from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from tests.support.servers import site


def _render(body):
    """A control token in a message is parsed into one token, as a real engine does."""
    turns = "".join(f"<{each['role'][0]}>{each['content']}." for each in body["messages"])
    prompt = turns[:-1] if body.get("continue_final_message") else f"{turns}<a>"
    return re.sub(r"<\|\w+\|>", "\0", prompt)


def _first_word(prompt):
    """It knows one fact, and gives it only as the answer to that question, or to end a sentence."""
    if prompt.endswith("capital of France be"):
        return " Paris"
    return "Paris" if prompt.endswith("capital of France?.<a>") else "Reply"


class StandIn:
    def __init__(self):
        self.requests, self.headers, self.aborted, self.cached = [], [], [], []
        self.in_flight = self.most_in_flight = 0
        self.fault = None  # a status, or hang, die, garbage or cut
        self.caches, self.thought, self.block, self.context = True, None, 1, 1024
        self.settings = {}  # more of SGLang's
        self.tool_deltas = []  # sent in place of any text
        self.flowing = asyncio.Event()
        self.flowing.set()

    def texts(self):
        return [request["messages"][-1]["content"] for request in self.requests]

    async def complete(self, request):
        body = await request.json()
        self.requests.append(body)
        self.headers.append(request.headers)
        if isinstance(self.fault, int):
            return JSONResponse({"error": f"no: {request.headers} {body}"}, self.fault)
        prompt = _render(body)
        if len(prompt) > self.context:
            return JSONResponse({"message": "longer than the model's context length"}, 400)
        return StreamingResponse(self._stream(body, prompt), media_type="text/event-stream")

    async def _stream(self, body, prompt):
        def event(finish=None, usage=None, **delta):
            choices = [] if usage else [{"delta": delta, "finish_reason": finish}]
            return (
                f"data: {json.dumps({'choices': choices, 'usage': usage}, ensure_ascii=False)}\n\n"
            )

        salt, fault = body.get("cache_salt"), self.fault
        reused = self._reuse(prompt, salt)
        seed = body.get("seed") if body.get("temperature") else 0
        number = zlib.crc32(f"{prompt}{seed}".encode())
        whole = f"{_first_word(prompt)} \u2028is number {number}" + " and on" * 9
        stopped = min([whole.split(stop)[0] for stop in body.get("stop", [])] or [whole], key=len)
        reply = stopped[: body["max_tokens"]]
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await asyncio.sleep(3600 if fault == "hang" else (len(prompt) - reused) / 5000)
            await self.flowing.wait()
            if self.thought:
                yield event(reasoning_content=self.thought)
            for delta in self.tool_deltas:
                yield event(tool_calls=[delta])
            for character in "" if self.tool_deltas else reply:
                yield event(content=character)
                await asyncio.sleep(0.002)
                if fault == "die":
                    raise ConnectionAbortedError
                if fault:
                    yield {"garbage": 'data: {"choices": 7}\n\n', "cut": ""}[fault]
                    return
        finally:
            self.in_flight -= 1
        self.cached.append((salt, prompt + reply))
        ending = "stop" if reply == stopped else "length"
        yield event(finish="tool_calls" if self.tool_deltas else ending)
        counts = {"prompt_tokens": len(prompt), "completion_tokens": len(reply)}
        yield event(usage=counts | {"prompt_tokens_details": {"cached_tokens": reused}})
        yield "data: [DONE]\n\n"

    async def apply_template(self, request):
        return JSONResponse({"prompt": _render(await request.json())})

    async def tokenize(self, request):
        return JSONResponse({"tokens": list((await request.json())["content"])})

    async def warm(self, request):
        prompt = (await request.json())["prompt"]
        reused = self._reuse(prompt, None)
        self.cached.append((None, prompt))
        return JSONResponse({"timings": {"cache_n": reused, "prompt_n": len(prompt) - reused}})

    def _reuse(self, prompt, salt):
        ours = [text for each, text in self.cached if each == salt and self.caches]
        return max((len(commonprefix([prompt[:-1], text])) for text in ours), default=0)  # noqa: RUF071

    async def abort(self, request):
        self.aborted.append((await request.json())["rid"])
        return JSONResponse({})

    async def about(self, _request):
        """One answer serves as SGLang's model list and settings, and as llama-server's."""
        return JSONResponse(
            {
                "data": [{"id": "stand-in", "max_model_len": self.context}],
                "max_running_requests": 2,
                "enable_priority_scheduling": True,
                "page_size": self.block,
                "total_slots": 2,
                "default_generation_settings": {"n_ctx": self.context},
                **self.settings,
            }
        )


@asynccontextmanager
async def stand_in(port=0):
    engine = StandIn()
    routes = [Route(path, engine.about) for path in ("/v1/models", "/get_server_info", "/props")]
    routes.append(Route("/v1/chat/completions", engine.complete, methods=["POST"]))
    routes.append(Route("/abort_request", engine.abort, methods=["POST"]))
    routes.append(Route("/apply-template", engine.apply_template, methods=["POST"]))
    routes.append(Route("/tokenize", engine.tokenize, methods=["POST"]))
    routes.append(Route("/completion", engine.warm, methods=["POST"]))
    async with site(*routes, port=port) as engine.url:
        yield engine
