"""Decoding speed through the socket, against transformers' `generate` in float32, by turns."""

import asyncio
import statistics
import time
from typing import Any

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import earlyfill
from earlyfill.bench.target import start_server

PROMPTS = (
    "Write a long story about a lighthouse keeper.",
    "Explain in detail how vaccines work.",
    "Describe the history of the bicycle.",
    "What should I know before I adopt a dog?",
    "How does a compiler turn source code into a program?",
)


async def through_socket(url: str, prompt: str) -> tuple[str, float]:
    """The reply, and its tokens a second after the first."""
    options = earlyfill.Options(temperature=0)
    async with earlyfill.connect(url, mode="off", options=options, proxy=None) as chat:
        reply = await chat.submit(prompt)
        await anext(aiter(reply))
        started = time.perf_counter()
        done = await reply.done()
        return done.text, ((done.stats.output_tokens or 0) - 1) / (time.perf_counter() - started)


class _Stopwatch(list[float]):
    """A streamer for `generate`, which gives it the prompt and then each token."""

    def put(self, _tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def through_generate(model: Any, tokenizer: Any, prompt: str, tokens: int) -> tuple[str, float]:
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    times = _Stopwatch()
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, streamer=times)
    text = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return text, (len(times) - 2) / (times[-1] - times[1])


@click.command(help=__doc__)
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--max-tokens", type=click.IntRange(2), default=128, show_default=True)
def main(name: str, max_tokens: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ours, theirs, same = [], [], 0
    with start_server([f"--model={name}", f"--max-tokens={max_tokens}", "--device=cpu"]) as server:
        for prompt in PROMPTS:
            expected, speed = through_generate(model, tokenizer, prompt, max_tokens)
            theirs.append(speed)
            reply, speed = asyncio.run(through_socket(server.socket_url, prompt))
            ours.append(speed)
            same += reply == expected
    fast, slow = statistics.median(ours), statistics.median(theirs)
    click.echo(f"earlyfill: {fast:.1f} tokens a second, {fast / slow:.2f} times as fast")
    click.echo(f"generate:  {slow:.1f} tokens a second")
    click.echo(f"same reply: {same} of {len(PROMPTS)}")


if __name__ == "__main__":
    main()
