"""earlyfill inside a FastAPI site, which supplies the users, their prompts and an allowance."""

import secrets
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import date
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, WebSocket
from fastapi.responses import HTMLResponse

import earlyfill

PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>The bicycle shop</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<main><h1>The bicycle shop</h1><earlyfill-chat></earlyfill-chat></main>
<script type="module" src="/assistant/earlyfill.js"></script>"""
TURNS_A_DAY = 20

visitors: dict[str, str] = {}  # by their cookie; a real site has its own sign-in
turns: Counter[tuple[str, date]] = Counter()


async def authenticate(socket: WebSocket, _token: str | None) -> earlyfill.User | None:
    name = visitors.get(socket.cookies.get("visitor", ""))
    return earlyfill.User(name) if name else None


async def system_prompt(user: earlyfill.User | None) -> str | None:
    return f"You work in a bicycle shop, and are helping {user.id}." if user else None


async def check_submit(event: dict[str, Any]) -> str | None:
    return "Come back tomorrow." if turns[event["user"], date.today()] >= TURNS_A_DAY else None


async def on_turn(event: dict[str, Any]) -> None:
    turns[event["user"], date.today()] += 1


chat = earlyfill.create_app(
    earlyfill.Settings(store="memory"),
    authenticate=authenticate,
    system_prompt=system_prompt,
    check_submit=check_submit,
    on_turn=on_turn,
)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    """A mounted app's own lifespan doesn't run. This one stores running replies at shutdown."""
    async with chat.router.lifespan_context(chat):
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/assistant", chat)


@app.get("/")
async def home(request: Request) -> HTMLResponse:
    page = HTMLResponse(PAGE)
    if request.cookies.get("visitor") not in visitors:
        cookie = secrets.token_urlsafe()
        visitors[cookie] = f"customer {len(visitors) + 1}"
        page.set_cookie("visitor", cookie, httponly=True)
    return page


if __name__ == "__main__":
    uvicorn.run(app, port=8000)
