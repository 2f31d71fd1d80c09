"""A loaded model: what all sessions of the embedded backend share."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from jinja2 import TemplateError

from ...core import Request
from ...engine.detokenizer import Detokenizer
from ...engine.disk_cache import DiskKVCache
from ...engine.engine import Engine
from ...engine.jobs import Generation
from ...engine.sampler import Sampler
from ...errors import EarlyfillError
from ...predictors.logits import LogitsPredictor
from .template import Template


def _tokenizer_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="earlyfill-tokenizer")


@dataclass
class Model:
    engine: Engine
    template: Template
    predictor: LogitsPredictor
    disk_cache: DiskKVCache | None
    context_tokens: int
    end_tokens: Collection[int]
    temperature: float
    top_p: float
    guess_endings: bool
    parallel_drafts: int
    # Two threads, so that a submit isn't tokenised behind somebody's unsent paste.
    _typing_thread: ThreadPoolExecutor = field(default_factory=_tokenizer_thread)
    _submit_thread: ThreadPoolExecutor = field(default_factory=_tokenizer_thread)

    async def encode(self, request: Request, urgent: bool) -> list[int]:
        thread = self._submit_thread if urgent else self._typing_thread
        prefix = request.reply_prefix.rstrip()  # a prompt that ends in a space harms the reply
        try:
            return await asyncio.wrap_future(
                thread.submit(self.template.encode, request.messages, prefix)
            )
        except TemplateError:  # its own words may quote a message
            problem = "The model's chat template refuses these messages. Check their roles."
            raise EarlyfillError("bad_message", problem) from None

    def generation(
        self, request: Request, prompt: list[int], begun: str, write: Callable[[str], None]
    ) -> Generation:
        """`begun` is the start of the reply, which the prompt ends with."""
        sampling, room = request.sampling, self.context_tokens - len(prompt)
        temperature = self.temperature if sampling.temperature is None else sampling.temperature
        after = prompt[-4:] if request.reply_prefix.rstrip() else []  # for the next word's space
        return Generation(
            tokens=list(prompt),
            max_tokens=min(sampling.max_tokens or room, room),
            end_tokens=self.end_tokens,
            sampler=Sampler(temperature, sampling.top_p or self.top_p, sampling.seed or 0),
            detokenizer=Detokenizer(self.template.decode, sampling.stop, after, begun),
            write=write,
        )

    def close(self) -> None:
        self.engine.shut_down()
        if self.disk_cache:
            self.disk_cache.close()
        self._typing_thread.shutdown()
        self._submit_thread.shutdown()
