"""Three ways to answer one message, each timed at the caller."""

import asyncio
import json
import time
from typing import Any, NamedTuple

import httpx
import torch

import earlyfill


class Timed(NamedTuple):
    reply: str
    first_text_ms: float
    token_ms: float  # for each token after the first


def _timed(reply: str, started: float, first: float, last: float, tokens: int) -> Timed:
    return Timed(reply, (first - started) * 1000, (last - first) * 1000 / max(1, tokens - 1))


def rendered(tokenizer: Any, text: str) -> str:
    messages = [{"role": "user", "content": text}]
    prompt: str = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    return prompt


def ask_earlyfill(url: str, tokens: int, text: str) -> Timed:
    async def ask() -> Timed:
        options = earlyfill.Options(temperature=0, max_tokens=tokens)
        async with earlyfill.connect(url, mode="off", options=options, proxy=None) as chat:
            started = time.perf_counter()
            reply = await chat.submit(text)
            times = [time.perf_counter() async for _ in reply]
            done = await reply.done()
            await chat.delete()
            return _timed(done.text, started, times[0], times[-1], done.stats.output_tokens or 0)

    return asyncio.run(ask())


def ask_ollama(url: str, name: str, tokenizer: Any, tokens: int, text: str) -> Timed:
    options = {"temperature": 0, "repeat_penalty": 1, "num_predict": tokens}
    request = {"model": name, "prompt": rendered(tokenizer, text), "raw": True, "options": options}
    with httpx.Client(trust_env=False, timeout=None) as http:
        started = time.perf_counter()
        with http.stream("POST", f"{url}/api/generate", json=request) as answer:
            lines = answer.raise_for_status().iter_lines()
            pieces = [(time.perf_counter(), json.loads(line)) for line in lines]
    times = [at for at, piece in pieces if piece["response"]]
    reply = "".join(piece["response"] for _, piece in pieces)
    return _timed(reply, started, times[0], times[-1], pieces[-1][1]["eval_count"])


class _Stopwatch(list[float]):
    """A streamer for `generate`, which gives it the prompt and then each token."""

    def put(self, _tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def ask_generate(model: Any, tokenizer: Any, tokens: int, text: str) -> Timed:
    started, times = time.perf_counter(), _Stopwatch()
    inputs = tokenizer(rendered(tokenizer, text), add_special_tokens=False, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, streamer=times)
    reply = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return _timed(reply, started, times[1], times[-1], len(times) - 1)
