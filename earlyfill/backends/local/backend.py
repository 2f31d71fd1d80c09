"""The event loop's side of the embedded engine: chats in, text out."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from ...errors import EarlyfillError
from ...prompt.chat import Chat
from ...prompt.detokenizer import Detokenizer
from ...prompt.template import Template
from ...protocol import Status
from ..interface import Outcome, Sampling
from .engine import Engine
from .jobs import Generation, Prefill
from .sampler import Sampler
from .sequence import Submission

_Value = TypeVar("_Value")


def _tokenizer_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="earlyfill-tokenizer")


@dataclass
class LocalBackend:
    engine: Engine
    template: Template
    context_tokens: int
    end_tokens: Collection[int]
    temperature: float
    top_p: float
    # Two threads, so that a submit isn't tokenised behind somebody's unsent paste.
    typing_thread: ThreadPoolExecutor = field(default_factory=_tokenizer_thread)
    submit_thread: ThreadPoolExecutor = field(default_factory=_tokenizer_thread)

    def open(self, report: Callable[[Status], None]) -> "LocalSlot":
        return LocalSlot(self, report)

    def close(self) -> None:
        self.engine.shut_down()
        self.typing_thread.shutdown()
        self.submit_thread.shutdown()

    async def encode(self, chat: Chat, thread: ThreadPoolExecutor) -> list[int]:
        prompt = await asyncio.wrap_future(thread.submit(self.template.encode, chat))
        if len(prompt) >= self.context_tokens:
            raise EarlyfillError(
                "too_long",
                f"With its history this message takes {len(prompt)} tokens, and the context "
                f"holds {self.context_tokens}. Shorten it, or start a new chat.",
            )
        return prompt

    def generation(
        self, prompt: list[int], sampling: Sampling, write: Callable[[str], None]
    ) -> Generation:
        temperature = self.temperature if sampling.temperature is None else sampling.temperature
        return Generation(
            tokens=list(prompt),
            max_tokens=min(sampling.max_tokens, self.context_tokens - len(prompt)),
            end_tokens=self.end_tokens,
            sampler=Sampler(temperature, sampling.top_p or self.top_p, sampling.seed),
            detokenizer=Detokenizer(self.template.decode, sampling.stop),
            write=write,
        )


class LocalSlot:
    def __init__(self, backend: LocalBackend, report: Callable[[Status], None]) -> None:
        self._backend = backend
        self._engine = backend.engine
        self._loop = asyncio.get_running_loop()
        self._sequence = self._engine.open(self._on_loop(report))

    async def prefill(self, chat: Chat, *, mid_word: bool) -> None:
        prompt = await self._backend.encode(chat, self._backend.typing_thread)
        length = self._backend.template.open_length(prompt) - mid_word
        self._engine.call(self._engine.speculate, self._sequence, Prefill(prompt[:length]))

    async def reply(
        self, chat: Chat, sampling: Sampling, write: Callable[[str], None], cancel: asyncio.Event
    ) -> Outcome:
        submitted = self._engine.clock()
        prompt = await self._backend.encode(chat, self._backend.submit_thread)
        results: asyncio.Queue[Outcome | EarlyfillError] = asyncio.Queue()
        generation = self._backend.generation(prompt, sampling, self._on_loop(write))
        submission = Submission(generation, submitted, self._on_loop(results.put_nowait))
        self._engine.call(self._engine.submit, self._sequence, submission)

        def stop(_: object) -> None:
            self._engine.call(self._engine.cancel, self._sequence, submission)

        cancelled = asyncio.ensure_future(cancel.wait())
        cancelled.add_done_callback(stop)
        try:
            result = await results.get()
        finally:
            cancelled.cancel()  # which also stops a reply that nobody awaits any more
        if isinstance(result, EarlyfillError):
            raise result
        return result

    def forget_unsent(self) -> None:
        self._engine.call(self._engine.forget_unsent, self._sequence)

    def close(self) -> None:
        self._engine.call(self._engine.reset, self._sequence)

    def _on_loop(self, callback: Callable[[_Value], None]) -> Callable[[_Value], None]:
        def relay(value: _Value) -> None:
            with suppress(RuntimeError):  # the loop has closed, and nobody is listening
                self._loop.call_soon_threadsafe(callback, value)

        return relay
