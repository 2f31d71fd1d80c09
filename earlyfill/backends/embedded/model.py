"""This module holds the loaded model, which all sessions of the embedded backend share."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from jinja2 import TemplateError
from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer

from ...core import Image, Piece, Request, Text
from ...engine.detokenizer import Decoder, Detokenizer
from ...engine.disk_cache import DiskKVCache
from ...engine.engine import Engine
from ...engine.grammar import Grammar
from ...engine.jobs import Generation
from ...engine.sampler import Sampler
from ...errors import EarlyfillError
from ...predictors.logits import LogitsPredictor
from ...text import CLOSE, OPEN
from .response import ResponseDecoder
from .template import Template

_Result = TypeVar("_Result")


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
    vocabulary: int
    sampler: Sampler  # with the model's own settings
    guess_endings: bool
    parallel_drafts: int
    # Two threads, so that a submit isn't tokenised behind somebody's unsent paste.
    _typing_thread: ThreadPoolExecutor = field(default_factory=_tokenizer_thread)
    _submit_thread: ThreadPoolExecutor = field(default_factory=_tokenizer_thread)

    async def encode(self, request: Request, urgent: bool) -> list[int]:
        if any(isinstance(part, Image) for message in request.messages for part in message.parts):
            raise EarlyfillError("bad_message", "The embedded engine takes no images.")
        if request.tools and request.response_format:
            problem = "The embedded engine takes tools or a response_format, but not both."
            raise EarlyfillError("bad_message", problem)
        prefix = request.reply_prefix.rstrip()  # a prompt that ends in a space harms the reply
        try:
            return await self._apart(
                urgent, partial(self.template.encode, request.messages, prefix, request.tools)
            )
        except (TemplateError, TypeError):  # its own words may quote a message
            problem = "The model's chat template refuses these messages. Check their roles."
            raise EarlyfillError("bad_message", problem) from None

    async def generation(
        self, request: Request, prompt: list[int], emit: Callable[[Piece], None], urgent: bool
    ) -> Generation:
        """Prepare the job that writes a request's reply. It may call `emit` on any thread."""
        make = partial(self._generation, request, prompt, emit)
        is_slow = request.response_format or self._is_marked(request)
        return await self._apart(urgent, make) if is_slow else make()

    def close(self) -> None:
        self.engine.shut_down()
        if self.disk_cache:
            self.disk_cache.close()
        self._typing_thread.shutdown()
        self._submit_thread.shutdown()

    def _generation(
        self, request: Request, prompt: list[int], emit: Callable[[Piece], None]
    ) -> Generation:
        sampling, room, template = (
            request.sampling,
            self.context_tokens - len(prompt),
            self.template,
        )
        asked = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": sampling.seed,
        }
        given: dict[str, Any] = {name: value for name, value in asked.items() if value is not None}
        begun, is_marked = request.reply_prefix, self._is_marked(request)
        is_thinking = template.opens_reasoning and not begun.strip()
        if is_thinking and not (is_marked and template.format.turn_start):
            emit(Text(begun := OPEN))  # the template has written this for the model
        decoder: Decoder
        if is_marked:
            decoder = ResponseDecoder(template, request, prompt, begun, emit)
        else:
            after = (
                prompt[-4:] if request.reply_prefix.rstrip() else []
            )  # for the next word's space
            decoder = Detokenizer(template.decode, sampling.stop, after, begun)
        grammar = None
        if schema := request.response_format:
            start = CLOSE if is_thinking else template.format.reply_start
            after = template.tokenizer.encode(start, add_special_tokens=False)
            grammar = Grammar(self._grammar_tokenizer, self.vocabulary, schema, after)
        return Generation(
            tokens=list(prompt),
            max_tokens=min(sampling.max_tokens or room, room),
            end_tokens=self.end_tokens,
            sampler=replace(self.sampler, **given),
            detokenizer=decoder,
            write=lambda text: emit(Text(text)),
            grammar=grammar,
        )

    def _is_marked(self, request: Request) -> bool:
        """Tell whether the reply may hold more than text and <think> tags."""
        return bool(request.tools) or self.template.format.marks_thinking

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        tokenizer, ends = self.template.tokenizer, sorted(self.end_tokens)
        return from_tokenizer(tokenizer, max(self.vocabulary, len(tokenizer)), ends)

    def _apart(self, urgent: bool, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        thread = self._submit_thread if urgent else self._typing_thread
        return asyncio.wrap_future(thread.submit(work))
