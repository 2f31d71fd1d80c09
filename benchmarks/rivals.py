"""This module answers a message greedily on several engines, and times each at the caller."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import httpx
import torch
from httpx_sse import connect_sse

from earlyfill import Options
from earlyfill.bench.target import Target


class _EnoughError(Exception):
    pass


@dataclass
class Timed:
    """This times a reply as it arrives, and breaks it off at `chars` characters if that is set."""

    chars: int | None = None
    reply: str = ""
    tokens: int = 0
    started: float = field(default_factory=time.perf_counter)
    first_text_ms: float = 0
    last_text_ms: float = 0

    def has_become(self, reply: str) -> None:
        if reply != self.reply:
            self.last_text_ms = (time.perf_counter() - self.started) * 1000
            self.reply, self.first_text_ms = reply, self.first_text_ms or self.last_text_ms
        if self.chars and len(reply) >= self.chars:
            raise _EnoughError

    @property
    def token_ms(self) -> float:
        """Return the mean time for each token after the first."""
        return (self.last_text_ms - self.first_text_ms) / max(1, self.tokens - 1)


Rival: TypeAlias = Callable[[str], Timed]


def rendered(tokenizer: Any, text: str) -> str:
    messages = [{"role": "user", "content": text}]
    prompt: str = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    return prompt


def ask_earlyfill(server: Target, text: str, *, tokens: int) -> Timed:
    async def ask() -> Timed:
        async with server.connect("off", Options(temperature=0, max_tokens=tokens)) as chat:
            timed = Timed()
            reply = await chat.submit(text)
            async for piece in reply:
                timed.has_become(timed.reply + piece)
            timed.tokens = (await reply.done()).stats.output_tokens or 0
            await chat.delete()
            return timed

    return asyncio.run(ask())


def ask_ollama(
    url: str, name: str, tokenizer: Any, text: str, *, tokens: int, chars: int | None = None
) -> Timed:
    options = {"temperature": 0, "repeat_penalty": 1, "num_predict": tokens}
    request = {"model": name, "prompt": rendered(tokenizer, text), "raw": True, "options": options}
    with httpx.Client(trust_env=False, timeout=None) as http, suppress(_EnoughError):
        timed = Timed(chars)
        with http.stream("POST", f"{url}/api/generate", json=request) as answer:
            for event in map(json.loads, answer.raise_for_status().iter_lines()):
                timed.tokens = event.get("eval_count", 0)
                timed.has_become(timed.reply + event["response"])
    return timed


def ask_llama_server(
    url: str, tokenizer: Any, text: str, *, tokens: int, chars: int | None = None
) -> Timed:
    prompt = rendered(tokenizer, text)
    request = {"prompt": prompt, "temperature": 0, "n_predict": tokens, "stream": True}
    with httpx.Client(trust_env=False, timeout=None) as http, suppress(_EnoughError):
        timed = Timed(chars)
        with connect_sse(http, "POST", f"{url}/completion", json=request) as answer:
            for event in (each.json() for each in answer.iter_sse()):
                timed.tokens = event["tokens_predicted"]
                timed.has_become(timed.reply + event["content"])
    return timed


def ask_generate(
    model: Any, tokenizer: Any, text: str, *, tokens: int, chars: int | None = None
) -> Timed:
    timed = Timed(chars)
    inputs = tokenizer(rendered(tokenizer, text), add_special_tokens=False, return_tensors="pt")

    def watch(sequences: torch.Tensor, _scores: Any) -> torch.Tensor:
        """Record the reply so far. `generate` calls this stopping criterion after each token."""
        written = sequences[0, inputs["input_ids"].shape[1] :]
        timed.tokens = len(written)
        timed.has_become(tokenizer.decode(written, skip_special_tokens=True))
        return torch.tensor([False])

    with suppress(_EnoughError):
        model.generate(**inputs, max_new_tokens=tokens, do_sample=False, stopping_criteria=[watch])
    return timed


def ask_in_turn(rivals: dict[str, Rival], text: str) -> dict[str, Timed]:
    answers = {}
    for name, ask in rivals.items():
        time.sleep(0.3)  # for the last engine's threads to stop spinning
        answers[name] = ask(text)
    return answers
