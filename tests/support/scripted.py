"""An engine that answers as a test's function says, in the words of the real ones."""

import inspect
import json
from contextlib import asynccontextmanager

from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from tests.support.servers import serve, site


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def stream(*events, end="data: [DONE]\n\n"):
    """A string among the events is a piece of text."""
    events = [chunk(content=each) if isinstance(each, str) else each for each in events]
    return StreamingResponse(iter([*(f"data: {json.dumps(each)}\n\n" for each in events), end]))


def says(text="Four."):
    return stream(*text, chunk("stop"))


def refuses(message, status=400, **headers):
    return JSONResponse({"error": {"message": message}}, status, headers)


class Scripted:
    def __init__(self):
        self.requests = []
        self.answer = lambda body: says()
        self.routes = {"/v1/models": {"data": [{"id": "small"}]}}  # JSON, or functions of a body

    def texts(self):
        return [each["messages"][-1]["content"] for each in self.requests]

    def serve(self, backend="openai", model="small", **settings):
        return serve(model, backend=backend, backend_url=[self.url], **settings)

    async def _handle(self, request):
        body = await request.json() if request.method == "POST" else None
        if request.url.path == "/v1/chat/completions":
            self.requests.append(body)
            answer = self.answer
        else:
            answer = self.routes.get(request.url.path, refuses("Not found", 404))
        answer = answer(body) if inspect.isfunction(answer) else answer
        answer = await answer if inspect.isawaitable(answer) else answer
        return JSONResponse(answer) if isinstance(answer, dict | list) else answer


@asynccontextmanager
async def scripted():
    engine = Scripted()
    async with site(Route("/{path:path}", engine._handle, methods=["GET", "POST"])) as engine.url:
        yield engine
