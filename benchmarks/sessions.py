"""These are whole sessions, to be run on an engine alone and through earlyfill."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import httpx

from earlyfill.text import filler
from earlyfill.wire.interface import Json

from .ollama_shim import MODEL

_KEYS, _ENTER_SECONDS = 30, 0.3


class Front(NamedTuple):
    """This is what an application talks to."""

    http: httpx.AsyncClient
    takes_hints: bool = False
    note_key: Callable[[], None] = lambda: None  # as a terminal reports one


class Way(Protocol):
    def __call__(self, is_launch: bool) -> AbstractAsyncContextManager[Front]:
        """Open the engine itself, or `earlyfill serve`, or one launch of `earlyfill run`."""


@dataclass
class Session:
    way: Way
    rng: random.Random
    typing_seconds: float
    words: int = 2000  # of a system prompt, each about a token
    sends_hints: bool = True
    shares_system: bool = False  # whether two chats have the same system prompt
    sends_bare_warm_up: bool = False  # as an application would that had no earlyfill
    waits: list[float] = field(default_factory=list)  # for the first text of each typed message

    def chat(self, share: float = 1) -> list[Json]:
        return [{"role": "system", "content": self.text(int(self.words * share))}]

    def text(self, words: int) -> str:
        return filler(words, self.rng)

    def question(self) -> str:
        return f"What of {self.text(8)}{self.rng.choice(['?', '?', ''])}"

    async def ask(self, front: Front, chat: list[Json], text: str, stream: bool = True) -> float:
        """Send a message, add it and its reply to the chat, and return the wait in seconds."""
        clock, body = asyncio.get_running_loop().time, _body(chat, text) | {"stream": stream}
        started, wait, reply = clock(), 0.0, ""
        async with front.http.stream("POST", "/v1/chat/completions", json=body) as answer:
            async for line in answer.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    for choice in json.loads(line[6:])["choices"]:
                        reply += choice["delta"].get("content") or ""
                    wait = wait or (clock() - started) * bool(reply)
        chat += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        return wait

    async def type(self, front: Front, chat: list[Json], text: str, seconds: float) -> None:
        for key in range(_KEYS + 1):
            front.note_key()
            if front.takes_hints and self.sends_hints:
                typed = text[: len(text) * key // _KEYS]
                await front.http.post("/v1/chat/hints", json=_body(chat, typed))
            await asyncio.sleep(seconds / _KEYS if key < _KEYS else _ENTER_SECONDS)

    async def say(self, front: Front, chat: list[Json], seconds: float | None = None) -> None:
        await self.type(front, chat, text := self.question(), seconds or self.typing_seconds)
        self.waits.append(await self.ask(front, chat, text))


def _body(chat: list[Json], text: str) -> Json:
    messages = [*chat, {"role": "user", "content": text}]
    return {"model": MODEL, "messages": messages, "max_tokens": 8, "temperature": 0, "stream": True}


async def cold_start(session: Session) -> None:
    async with session.way(is_launch=False) as front, asyncio.TaskGroup() as tasks:
        chat = session.chat()
        if session.sends_bare_warm_up:
            body = _body(chat, ".") | {"max_tokens": 1}
            tasks.create_task(front.http.post("/v1/chat/completions", json=body))
        await session.say(front, chat)


async def after_a_title(session: Session) -> None:
    async with session.way(is_launch=False) as front:
        await session.ask(front, chat := session.chat(), question := session.question())
        await session.ask(front, [], f"Write a title for this chat: {question}", stream=False)
        await session.say(front, chat)


async def two_chats(session: Session) -> None:
    async with session.way(is_launch=False) as front:
        first = session.chat()
        chats = [first, first[:] if session.shares_system else session.chat()]
        for chat in chats:
            await session.ask(front, chat, session.text(150))
        for chat in chats:
            await session.say(front, chat)


async def long_deletion(session: Session) -> None:
    async with session.way(is_launch=False) as front:
        await session.ask(front, chat := session.chat(), session.question())
        await session.type(
            front, chat, session.text(session.words * 3 // 10), session.typing_seconds
        )
        await session.say(front, chat, seconds=1)


async def new_chat(session: Session) -> None:
    async with session.way(is_launch=False) as front:
        start = session.chat()
        await session.ask(front, start[:], session.text(session.words * 3 // 10))
        await session.say(front, start)


async def resumed_agent(session: Session) -> None:
    """Nothing on the command line says that the second launch goes on with the session."""
    async with session.way(is_launch=True) as front:
        await session.ask(front, chat := session.chat(), session.text(session.words // 4))
    async with session.way(is_launch=True) as front:
        await session.say(front, chat)


async def after_a_subagent(session: Session) -> None:
    async with session.way(is_launch=True) as front:
        await session.ask(front, parent := session.chat(), session.question())
        subagent = session.chat(share=0.4)
        for pause in (1, 0):  # as long as its tool takes
            await session.ask(front, subagent, session.question())
            await asyncio.sleep(pause)
        await session.say(front, parent)


SESSIONS: dict[str, Callable[[Session], Awaitable[None]]] = {
    "a cold start": cold_start,
    "a follow-up after a title": after_a_title,
    "two chats in turn": two_chats,
    "a long deletion": long_deletion,
    "a new chat after a long one": new_chat,
    "a resumed agent": resumed_agent,
    "a parent after its subagent": after_a_subagent,
}
