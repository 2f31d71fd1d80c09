"""A llama-server without a model: slots, a RAM cache of displaced prompts, and checkpoints.

With `OldOllamaSlot` and no RAM cache, it is the runner of Ollama before 0.30. Time passes only in
`asyncio.sleep`, so a fake clock makes it instant.
"""

import asyncio
import json
import re
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from benchmarks.cache_models import WINDOW_TOKENS
from benchmarks.ollama_shim import chatml
from earlyfill.text import shared_length
from earlyfill.wire.chat_completions import END_OF_STREAM, as_event


def tokens_of(text):
    return re.findall(r"<\|\w+\|>| ?[^\W\d]+|\d|\s|\S", text)


@dataclass
class Slot:
    kind: str
    batch: int = 2048
    step: int = 512
    tokens: list = field(default_factory=list)
    checkpoints: list = field(default_factory=list)
    oldest: int = 0  # of the tokens that a window still has
    task: int = -1
    is_busy: bool = False

    def roll_back(self, prompt):
        """Return the tokens that are reused."""
        shared = shared_length(self.tokens, prompt)
        reused = min(shared, len(prompt) - 1)
        is_live = {
            "plain": True,
            "hybrid": reused == len(self.tokens),
            "window": self.oldest <= max(0, reused - WINDOW_TOKENS + 1),
        }[self.kind]
        if not is_live:
            reused = max((each for each in self.checkpoints if each <= reused), default=0)
            self.oldest = max(0, reused - WINDOW_TOKENS)
        self.checkpoints = [each for each in self.checkpoints if each <= reused]
        self.tokens = self.tokens[:reused]
        return reused

    def next_batch(self, prompt):
        at, ends = len(self.tokens), [len(prompt)]
        if self.kind != "plain":
            ends += [len(prompt) - 4, len(prompt) - min(self.batch, self.step + 4)]
        end = min(at + self.batch, *(each for each in ends if each > at))
        if self.kind != "plain" and at and len(prompt) < end + self.step:
            del self.checkpoints[1 : max(1, len(self.checkpoints) - 29)]
            self.checkpoints = sorted({*self.checkpoints, at})
        return prompt[at:end]

    def add(self, tokens):
        self.tokens = self.tokens + tokens
        self.oldest = max(self.oldest, len(self.tokens) - WINDOW_TOKENS - self.step)


class OldOllamaSlot(Slot):
    def roll_back(self, prompt):
        reused = min(shared_length(self.tokens, prompt), len(prompt) - 1)
        if self.kind == "hybrid":
            self.checkpoints = [each for each in self.checkpoints if each <= reused]
            reused = max(self.checkpoints, default=0)
        elif self.kind == "window" and WINDOW_TOKENS < len(self.tokens) > reused:
            reused = 0
        self.tokens = self.tokens[:reused]
        return reused

    def next_batch(self, prompt):
        return prompt[len(self.tokens) :][: self.step]

    def add(self, tokens):
        self.tokens = self.tokens + tokens
        if len(self.tokens) >= (self.checkpoints[-1] + 1664 if self.checkpoints else 16):
            self.checkpoints.append(len(self.tokens))


class SimulatedEngine:
    def __init__(self, slots, has_ram=True, seconds_per_token=0.0, leading_token=""):
        """Several slots share their memory, as without -np, so the idle ones move to RAM."""
        self.slots, self.ram, self.has_ram = slots, [], has_ram
        self.seconds_per_token, self.leading = seconds_per_token, tokens_of(leading_token)
        self.computed, self.requests, self.is_sleeping = 0, [], False
        self._processor, self._freed = asyncio.Lock(), asyncio.Condition()

    def sleep(self):
        self.slots = [type(each)(each.kind, each.batch, each.step) for each in self.slots]
        self.ram, self.is_sleeping = [], True

    async def run(self, prompt, limit):
        """Yield each token of the reply, and then the timings. Closing it hangs up."""
        output, gone = asyncio.Queue(), asyncio.Event()
        self.requests.append(prompt)
        task = asyncio.create_task(self._process(prompt, limit, output, gone))
        try:
            while isinstance(item := await output.get(), str):
                yield item
            await task
            yield item
        finally:
            gone.set()

    async def answer(self, path, body):
        self.is_sleeping &= path in ("/", "/props", "/v1/models")
        match path:
            case "/props":
                context = {"default_generation_settings": {"n_ctx": 32_768}}
                return context | {"total_slots": len(self.slots), "is_sleeping": self.is_sleeping}
            case "/v1/models":
                return {"data": [{"id": "small"}]}
            case "/slots":
                async with self._processor:  # it answers between two batches
                    return [{"id_task": s.task, "is_processing": s.is_busy} for s in self.slots]
            case "/apply-template":
                return {"prompt": chatml(body["messages"])}
            case "/completion" | "/v1/chat/completions":
                prompt = self.leading + tokens_of(body.get("prompt") or chatml(body["messages"]))
                items = self.run(prompt, body.get("max_tokens") or body["n_predict"])
                if body.get("stream"):
                    return self._stream(items, is_chat="messages" in body)
                async with aclosing(items):
                    *said, timings = [each async for each in items]
                choice = {"message": {"content": "".join(said)}, "finish_reason": "length"}
                return {"choices": [choice], "timings": timings}
        return None

    async def _stream(self, items, is_chat):
        async with aclosing(items):
            async for item in items:
                is_last = isinstance(item, dict)
                text, timings = ("", item) if is_last else (item, None)
                choice = {
                    "delta": {"content": text},
                    "finish_reason": "length" if is_last else None,
                }
                event = {"choices": [choice]} if is_chat else {"content": text, "stop": is_last}
                yield as_event(json.loads(json.dumps(event | {"timings": timings})))
        if is_chat:
            yield END_OF_STREAM

    async def _process(self, prompt, limit, output, gone):
        async with self._freed:
            await self._freed.wait_for(lambda: not all(each.is_busy for each in self.slots))
        if gone.is_set():
            return
        slot, seconds = self._pick(prompt), 0
        reused = slot.roll_back(prompt)
        while len(slot.tokens) < len(prompt) and not gone.is_set():
            batch = slot.next_batch(prompt)
            seconds += await self._compute(len(batch))
            slot.add(batch)
            self.computed += len(batch)
        for written in range(limit):
            if gone.is_set():
                break
            if written:
                await self._compute(1)
                slot.add(["the" if written == 1 else " the"])
            output.put_nowait(" the" if written else "the")
        slot.is_busy = False
        output.put_nowait(
            {"cache_n": reused, "prompt_n": len(prompt) - reused, "prompt_ms": seconds * 1000}
        )
        async with self._freed:
            self._freed.notify_all()

    async def _compute(self, tokens):
        """A small batch is bound by memory, and takes as long as several tokens."""
        async with self._processor:
            await asyncio.sleep(seconds := (tokens + 5) * self.seconds_per_token)
        return seconds

    def _pick(self, prompt):
        def shared(slot):
            return shared_length(slot.tokens, prompt)

        idle = [each for each in self.slots if not each.is_busy]
        slot = max(idle, key=shared)
        is_alike = shared(slot) > 0.1 * len(prompt)
        slot = slot if is_alike else min(idle, key=lambda each: (bool(each.tokens), each.task))
        if self.has_ram and not (is_alike and shared(slot) >= 0.5 * len(slot.tokens)):
            self._save(slot)
            best = slot
            for each in self.ram:
                kept = shared(each) / len(each.tokens)
                kept_best = shared(best) / len(best.tokens) if best.tokens else -1
                if kept >= 0.25 and kept > kept_best and shared(each) > shared(best):
                    best = each
            if best is not slot:
                self.ram.remove(best)
                slot.tokens, slot.checkpoints = best.tokens, best.checkpoints
                slot.oldest = max(0, len(best.tokens) - WINDOW_TOKENS)
        slot.is_busy, slot.task = True, len(self.requests)
        for each in self.slots:
            if self.has_ram and not each.is_busy:
                self._save(each)
                each.tokens, each.checkpoints, each.oldest = [], [], 0
        return slot

    def _save(self, slot):
        def starts(one, other):
            return shared_length(one.tokens, other.tokens) == len(one.tokens)

        if slot.tokens and not any(starts(slot, each) for each in self.ram):
            self.ram = [each for each in self.ram if not starts(each, slot)]
            self.ram.append(replace(slot, checkpoints=slot.checkpoints[:]))
