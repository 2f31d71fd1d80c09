"""A FastAPI application speculates in its own process, behind its own route and page."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, WebSocket
from fastapi.responses import FileResponse

import earlyfill

ORDERS = {"12": "a red kettle", "34": "two blue mugs"}


async def agent(request: earlyfill.Request) -> AsyncGenerator[dict[str, str]]:
    """Its events are the page's own, and `request.state` has this visitor's orders."""
    text, orders = request.messages[-1].text, request.state
    number = next((each for each in re.findall(r"\d+", text) if each in orders), None)
    await asyncio.sleep(1)  # this stands for a slow lookup, or a model's first call
    if number and "cancel" in text.lower():
        await request.submitted()
        yield {"kind": "action", "text": f"Cancelled {orders.pop(number)}."}
    else:
        yield {"kind": "answer", "text": f"Your orders: {', '.join(orders.values()) or 'none'}."}


speculator = earlyfill.Speculator(earlyfill.Settings(mode="draft"), backend=agent)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with speculator:
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/")
async def home() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.websocket("/chat")
async def chat(socket: WebSocket) -> None:
    """A socket keeps the edits and the sends in order, and tells when the visitor has left."""
    if socket.headers.get("origin") != f"http://{socket.headers['host']}":
        await socket.close()
        return
    await socket.accept()
    box, history = speculator.box(state=dict(ORDERS)), list[dict[str, Any]]()
    try:
        async for report in socket.iter_json():
            if not report["send"]:
                box.update(report["text"], history=history)
                continue
            reply = ""
            async with aclosing(box.submit(report["text"], history=history)) as events:
                async for event in events:
                    reply += event["text"]
                    await socket.send_json(event)
            history.append({"role": "user", "content": report["text"]})
            history.append({"role": "assistant", "content": reply})
    finally:
        box.close()


if __name__ == "__main__":
    uvicorn.run(app, port=8000)
