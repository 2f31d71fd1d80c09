"""A tracker counts the prompt tokens that one text box has had an engine compute early."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

from ...core import Messages, Request, Usage
from ...text import shared_length
from .cache import CHARS_PER_TOKEN
from .replica import Replica

_PROMPTS_KEPT, _CHARS_KEPT = 32, 2**20


class _Prompt(NamedTuple):
    history: int  # a hash, since it may be large
    text: str
    tokens: int
    is_open: bool = False


class UsageTracker:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._is_billed = replica, replica.profile.bills
        self._last_turn = 0, 0  # a hash of its messages, and its tokens with its reply's
        self._warmed: deque[_Prompt] = deque(maxlen=_PROMPTS_KEPT)
        self.speculated: int | None = 0  # None once the engine has left a part uncounted

    def without_speculation(self, chat: Messages) -> int:
        """Return the tokens of this prompt that would be cached anyway."""
        if hash(chat[:-2]) == self._last_turn[0]:
            return self._last_turn[1]
        system = chat[0].text if chat[0].role == "system" else None
        template = self._replica.template
        return template.tokens_before_text if system == template.system else 0

    def add_request(self, request: Request) -> None:
        """A service bills a prompt even if it is then aborted. An estimate stands until it ends."""
        if self._is_billed and self.speculated is not None:
            self.speculated += round(request.estimated_tokens)

    def add_aborted(self, new_chars: int) -> None:
        """An engine reports nothing of a request that was aborted, so this is an estimate."""
        if not self._is_billed and self.speculated is not None:
            self.speculated += new_chars // CHARS_PER_TOKEN

    def remove_request(self, request: Request) -> None:
        """It has become the real request, so its prompt would have been billed anyway."""
        if self._is_billed and self.speculated is not None:
            self.speculated = max(0, self.speculated - round(request.estimated_tokens))

    def add_speculation(
        self, request: Request, usage: Usage, is_open: bool, is_current: bool
    ) -> None:
        chat, estimate = request.messages, round(request.estimated_tokens)
        reused = self._reuse(chat, usage)
        if self._is_billed and self.speculated is not None:
            self.speculated += (usage.prompt_tokens or estimate) - (reused or 0) - estimate
        elif usage.prompt_tokens is None or reused is None or self.speculated is None:
            self.speculated = None
        else:
            self.speculated += usage.prompt_tokens - reused
        if usage.prompt_tokens and is_current:
            text = chat[-1].text
            self._warmed.append(_Prompt(hash(chat[:-1]), text, usage.prompt_tokens, is_open))
            while len(self._warmed) * len(text) > max(_CHARS_KEPT, len(text)):
                self._warmed.popleft()

    def forget_unsent(self) -> None:
        self._warmed.clear()

    def close_turn(self, request: Request, usage: Usage, was_prefilled: bool) -> Usage:
        """Complete the engine's figures for a reply with those of the speculation before it."""
        chat = request.messages
        useful = reused = usage.prompt_tokens if was_prefilled else self._reuse(chat, usage)
        if self._is_billed and usage.reused_tokens is None:  # so it has cached nothing
            useful = (usage.prompt_tokens or round(request.estimated_tokens)) * was_prefilled
        elif useful is not None:
            useful = max(0, useful - self.without_speculation(chat))
        speculated, wasted = self.speculated, None
        if speculated is not None and (useful is not None or not speculated):
            wasted = max(0, speculated - (useful or 0))
        if tokens := (usage.prompt_tokens or 0) + (usage.output_tokens or 0):
            self._last_turn = hash(chat), tokens
        self._warmed.clear()
        self.speculated = 0
        return replace(
            usage, reused_tokens=reused, speculative_tokens=speculated, wasted_tokens=wasted
        )

    def _reuse(self, chat: Messages, usage: Usage) -> int | None:
        """Cut the engine's figure to what our own prompts explain. More would tell of others'."""
        if usage.reused_tokens is None or self._replica.profile.salts_cache:
            return usage.reused_tokens
        history = hash(chat[:-1])
        alike = (each for each in self._warmed if each.history == history)
        explained = (self._surely_shared(chat[-1].text, each) for each in alike)
        return min(usage.reused_tokens, max([self.without_speculation(chat), *explained]))

    def _surely_shared(self, text: str, earlier: _Prompt) -> int:
        """Return a lower bound, since we have no tokenizer: a token is at least one byte."""
        if text == earlier.text:
            return earlier.tokens
        deleted = earlier.text[shared_length(earlier.text, text) :]
        suffix = 0 if earlier.is_open else self._replica.template.tokens_after_text
        return earlier.tokens - suffix - len(deleted.encode()) - 1  # the last may be rewritten
