"""This module defines the engine's jobs. Each job says which tokens it wants in the cache."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from ..core import FinishReason
from .detokenizer import Decoder
from .grammar import Grammar
from .ngram import NgramProposal, propose
from .runners.interface import Logits
from .sampler import Sampler

_FEW_GUESSES, _MANY_GUESSES = 3, 7  # with the token before them, one tile of rows or two


@dataclass(eq=False)
class Prefill:
    """A prefill caches unsent text, and may also ask what the model expects after it."""

    tokens: list[int]
    needs_logits: bool = False
    logits: Logits | None = None


@dataclass(eq=False)
class Generation:
    """A generation is a prompt and the reply that grows on it. Until the submit, it is a draft."""

    needs_logits: ClassVar[bool] = True
    tokens: list[int]
    max_tokens: int
    end_tokens: Collection[int]
    sampler: Sampler
    detokenizer: Decoder
    write: Callable[[str], None]
    grammar: Grammar | None = None
    reason: FinishReason | None = None
    prompt_length: int = field(init=False)
    _text_chars: int = 0
    guessed_from_drafts: int = 0
    _last_guess_held: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def written_chars(self) -> int:
        return self._text_chars + self.detokenizer.chars_apart

    def guess(self, drafts: Sequence["Generation"], room: int, freely: bool) -> NgramProposal:
        count = _MANY_GUESSES if self._last_guess_held else _FEW_GUESSES
        count = min(count, room, self.max_tokens - self.output_length - 1)
        if not freely:
            return NgramProposal(self._continued_by(drafts)[:count], from_draft=True)
        # A draft starts at its prompt's last tokens, so that it also matches a reply's start.
        stale = [each.tokens[each.prompt_length - 4 :] for each in drafts if each is not self]
        return propose(self.tokens, stale, count)

    def advance(self, logits: Logits, guessed: NgramProposal) -> int:
        """Pick a token from each row while picks match the guesses. Return how many matched."""
        held = 0
        for row in logits:
            token = self._pick(row)
            if guessed.tokens[held : held + 1] != [token]:
                break
            self.guessed_from_drafts += guessed.from_draft
            if self.reason:
                break
            held += 1
        self._last_guess_held = 0 < held == len(guessed.tokens)
        return held

    def end(self, reason: FinishReason) -> None:
        self._emit(self.detokenizer.flush())
        self.reason = "stop" if self.detokenizer.stopped else reason
        if self.reason == "stop" and self.detokenizer.calls:
            self.reason = "tool_calls"

    def _continued_by(self, drafts: Sequence["Generation"]) -> list[int]:
        """Return the rest of the longest draft that began as this reply has."""
        written = self.tokens[self.prompt_length :]
        replies = (each.tokens[each.prompt_length :] for each in drafts if each is not self)
        alike = (each for each in replies if written and each[: len(written)] == written)
        return max(alike, key=len, default=[])[len(written) :]

    def _pick(self, logits: Logits) -> int:
        allowed = self.grammar.allowed() if self.grammar else None
        token = self.sampler.pick(logits, self.output_length, self.tokens, allowed)
        self.tokens.append(token)
        if token in self.end_tokens:
            self.end("stop")
            return token
        if self.grammar:
            self.grammar.advance(token)
        self._emit(self.detokenizer.push(token))
        if self.detokenizer.stopped or self.output_length == self.max_tokens:
            self.end("length")
        return token

    def _emit(self, text: str) -> None:
        if text:
            self._text_chars += len(text)
            self.write(text)


Job: TypeAlias = Prefill | Generation
