"""A stand-in for Ollama with one slot. It counts the characters that each request computes."""

import asyncio
import json
from contextlib import asynccontextmanager
from typing import NamedTuple

from starlette.responses import JSONResponse
from starlette.routing import Route

from benchmarks.service import Service, reply_to
from earlyfill.text import shared_length
from tests.support.application import application
from tests.support.servers import serve, site


class Work(NamedTuple):
    prompt: str
    computed: int
    is_warm_up: bool


def render(body):
    """The tools come after the system prompt, as in most templates."""
    turns = [f"<{each['role']}>{each['content']}</>" for each in body["messages"]]
    at = int(body["messages"][0]["role"] == "system")
    turns.insert(at, json.dumps(body["tools"]) if body.get("tools") else "")
    return "".join(turns) + "<assistant>"


class OneSlot(Service):
    def __init__(self):
        super().__init__()
        self.work, self.loaded, self.cached = [], {}, ""
        self.can_render, self.thought, self.context = True, "", 4096
        self.calls_for = None  # the message that it answers with a tool call
        self.computing = asyncio.Event()  # clear it to hold back every piece
        self.computing.set()

    def unload(self):
        self.loaded, self.cached = {}, ""

    def run(self, model, prompt, reply="", is_warm_up=False):
        self._load(model)
        self.work.append(Work(prompt, len(prompt) - shared_length(prompt, self.cached), is_warm_up))
        self.cached = prompt + reply

    def routes(self):
        async def tags(_):
            return JSONResponse({"models": [{"name": "small"}, {"name": "large"}]})

        async def ps(_):
            return JSONResponse({"models": [*self.loaded.values()]})

        async def chat(request):
            self._load((body := await request.json())["model"])
            if body.get("_debug_render_only"):
                return JSONResponse({"_debug_info": {"rendered_template": render(body)}})
            if not body["messages"]:
                return JSONResponse({})
            is_warm_up = body["options"].get("num_predict") == 1
            reply = reply_to(body)[: 4 if is_warm_up else None]
            self.run(body["model"], render(body), reply, is_warm_up)
            return JSONResponse({"message": {"content": reply}, "done": True})

        async def generate(request):
            self.requests.append(body := await request.json())
            if body.get("keep_alive") == 0:
                return JSONResponse(self.unload())
            self.run(body["model"], body["prompt"], is_warm_up=True)
            await self.computing.wait()
            # It is as quick as an engine for which the first size of a piece is right.
            return JSONResponse(
                {"prompt_eval_duration": self.work[-1].computed * 300_000_000 // 384}
            )

        async def about(_):
            return JSONResponse(
                {"version": "0.24.0", "model_info": {"general.architecture": "llama"}}
            )

        gets = [Route("/api/tags", tags), Route("/api/ps", ps), Route("/api/version", about)]
        posts = {"/api/chat": chat, "/api/generate": generate, "/api/show": about}
        return [
            *super().routes(),
            *gets,
            *(Route(*each, methods=["POST"]) for each in posts.items()),
        ]

    async def answer(self, body):
        if body.get("_debug_render_only") and self.can_render:
            self._load(body["model"])
            return JSONResponse({"_debug_info": {"rendered_template": render(body)}})
        is_warm_up = body.get("max_tokens") == 1
        self.run(body["model"], render(body), self.thought + reply_to(body), is_warm_up)
        if body["messages"][-1]["content"] == self.calls_for:
            call = {"tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
            return JSONResponse({"choices": [{"message": call, "finish_reason": "tool_calls"}]})
        return await super().answer(body)

    def _load(self, model):
        if model not in self.loaded:
            self.cached = ""
        use = f"{len(self.requests)} {len(self.work)}"
        self.loaded = {model: {"name": model, "context_length": self.context, "expires_at": use}}


@asynccontextmanager
async def in_front_of_one_slot(**settings):
    engine = OneSlot()
    async with site(*engine.routes()) as url:
        serving = serve(None, api=True, backend="ollama", backend_url=[url], **settings)
        async with application(serving) as app:
            app.service = engine
            yield app
