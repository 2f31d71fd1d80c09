"""What mode off adds to the first text, against calling the engine directly."""

import asyncio
import json
import time
from statistics import median

import click
import httpx

from earlyfill import Options
from earlyfill.bench.target import Target, start_server

_QUESTION = "What is the capital of France?"


async def compare(server: Target, backend: str, url: str, model: str, rounds: int) -> None:
    body = {"model": model, "messages": [{"role": "user", "content": _QUESTION}], "stream": True}
    if backend == "ollama":
        path, body = "/api/chat", body | {"options": {"temperature": 0, "num_predict": 2}}
    else:
        path, body = "/v1/chat/completions", body | {"temperature": 0, "max_tokens": 2}

    async def directly(http: httpx.AsyncClient) -> float:
        started, times = time.perf_counter(), []
        async with http.stream("POST", url + path, json=body) as answer:
            async for line in answer.raise_for_status().aiter_lines():
                event = json.loads(line[line.index("{") :]) if "{" in line else {}
                piece = event.get("message") or (event.get("choices") or [{}])[0].get("delta", {})
                times += [time.perf_counter()] if piece.get("content") else []
        return times[0] - started

    async def through_earlyfill() -> float:
        async with server.connect("off", Options(temperature=0, max_tokens=2)) as chat:
            started = time.perf_counter()
            times = [time.perf_counter() async for _ in await chat.submit(_QUESTION)]
            await chat.delete()
        return times[0] - started

    async with httpx.AsyncClient(trust_env=False, timeout=None) as http:
        pairs = [(await directly(http), await through_earlyfill()) for _ in range(rounds + 3)][3:]
    direct, added = median(a for a, _ in pairs) * 1000, median(b - a for a, b in pairs) * 1000
    click.echo(f"directly: {direct:.1f} ms; earlyfill adds {added:.1f} ms")


@click.command(help=__doc__)
@click.option("--backend", required=True)
@click.option("--backend-url", "url", required=True)
@click.option("--model", required=True)
@click.option("--rounds", type=click.IntRange(1), default=100, show_default=True)
def main(backend: str, url: str, model: str, rounds: int) -> None:
    flags = [f"--backend={backend}", f"--backend-url={url}", f"--model={model}"]
    with start_server(flags) as server:
        asyncio.run(compare(server, backend, url, model, rounds))


if __name__ == "__main__":
    main()
