"""Somebody's chat application, which owns its history and speaks OpenAI's API to earlyfill."""

import json
from contextlib import asynccontextmanager

import httpx
import websockets

from benchmarks.service import Service
from tests.support.servers import eventually, serve, site


def asking(*texts, **fields):
    """The texts are the user's and the assistant's in turn."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return {"model": "small", "messages": messages, **fields}


def chunks_of(answer):
    events = (line.removeprefix("data: ") for line in answer.text.split("\n") if line)
    return [json.loads(each) for each in events if each != "[DONE]"]


def said(answer):
    assert answer.status_code == 200, answer.text
    if "event-stream" not in answer.headers["content-type"]:
        return answer.json()["choices"][0]["message"]["content"]
    assert answer.text.endswith("data: [DONE]\n\n")
    deltas = (choice["delta"] for chunk in chunks_of(answer) for choice in chunk["choices"])
    return "".join(delta.get("content") or "" for delta in deltas)


class Application:
    def __init__(self, server, http):
        self.server, self.http, self.metric = server, http, server.metric

    def complete(self, body, **options):
        return self.http.post("/v1/chat/completions", json=body, **options)

    def hint(self, body, channel=None):
        return self.http.post("/v1/chat/hints", json=body, headers=_naming(channel))

    def withdraw(self, channel=None, **body):
        headers = _naming(channel)
        return self.http.request("DELETE", "/v1/chat/hints", json=body or None, headers=headers)

    async def drafted(self, text):
        """Until the stand-in service has a draft's request for this text."""
        await eventually(lambda: text in self.drafts())

    def drafts(self):
        early = [each for each in self.service.requests if each.get("store") is False]
        texts = [each["messages"][-1]["content"] for each in early if each.get("max_tokens") != 1]
        return [each if isinstance(each, str) else each[-1]["text"] for each in texts]

    def typing(self, **options):
        url = self.server.url.replace("/ws", "/typing")
        return websockets.connect(url, proxy=None, **options)


def _naming(channel):
    return {"X-Earlyfill-Channel": channel} if channel else {}


@asynccontextmanager
async def application(serving):
    async with (
        serving as server,
        httpx.AsyncClient(base_url=server.http, trust_env=False, timeout=60) as http,
    ):
        yield Application(server, http)


@asynccontextmanager
async def in_front_of_a_service(service=None, **settings):
    """The service has several models, and earlyfill is told of none."""
    service = service or Service()
    async with site(*service.routes()) as url:
        settings = {"backend": "openai", "backend_url": [url], "mode": "draft", **settings}
        async with application(serve(settings.pop("model", None), api=True, **settings)) as app:
            app.service, app.service_url = service, url
            yield app
