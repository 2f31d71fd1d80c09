"""Counts the prompt tokens that one conversation has had an engine compute early."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

from ...core import Messages, Request, Usage
from ...text import shared_length
from .replica import Replica

_PROMPTS_KEPT = 32


class _Prompt(NamedTuple):
    chat: Messages
    tokens: int
    is_open: bool = False


class UsageTracker:
    def __init__(self, replica: Replica, system: str | None) -> None:
        self._replica, self._system = replica, system
        self._is_billed = replica.dialect.is_service
        self._last_turn: _Prompt | None = None  # whose tokens include its reply's
        self._warmed: deque[_Prompt] = deque(maxlen=_PROMPTS_KEPT)
        self.speculated: int | None = 0  # None once the engine has left a part uncounted

    def without_speculation(self, chat: Messages) -> int:
        """The tokens of this prompt that would be cached anyway."""
        if self._last_turn and chat[:-2] == self._last_turn.chat:
            return self._last_turn.tokens
        system = chat[0].text if chat[0].role == "system" else None
        return self._replica.system_prefix_tokens if system == self._system else 0

    def add_request(self, request: Request) -> None:
        """A service bills a prompt even if it is then aborted. An estimate stands until it ends."""
        if self._is_billed and self.speculated is not None:
            self.speculated += round(request.estimated_tokens)

    def add_speculation(self, request: Request, usage: Usage, is_open: bool) -> None:
        chat, estimate = request.messages, round(request.estimated_tokens)
        reused = self._reuse(chat, usage)
        if self._is_billed and self.speculated is not None:
            self.speculated += (usage.prompt_tokens or estimate) - (reused or 0) - estimate
        elif usage.prompt_tokens is None or reused is None or self.speculated is None:
            self.speculated = None
        else:
            self.speculated += usage.prompt_tokens - reused
        if usage.prompt_tokens:
            self._warmed.append(_Prompt(chat, usage.prompt_tokens, is_open))

    def forget_unsent(self) -> None:
        self._warmed.clear()

    def close_turn(self, request: Request, usage: Usage, was_prefilled: bool) -> Usage:
        """The engine's figures for a reply, with those of the speculation before it."""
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
            self._last_turn = _Prompt(chat, tokens)
        self._warmed.clear()
        self.speculated = 0
        return replace(
            usage, reused_tokens=reused, speculative_tokens=speculated, wasted_tokens=wasted
        )

    def _reuse(self, chat: Messages, usage: Usage) -> int | None:
        """The engine's figure, cut to what our own prompts explain. More would tell of others'."""
        if usage.reused_tokens is None or self._replica.dialect.salts_cache:
            return usage.reused_tokens
        explained = (self._surely_shared(chat, each) for each in self._warmed)
        return min(usage.reused_tokens, max([self.without_speculation(chat), *explained]))

    def _surely_shared(self, chat: Messages, earlier: _Prompt) -> int:
        """A lower bound, since we have no tokenizer: a token is at least one byte."""
        if chat == earlier.chat:
            return earlier.tokens
        if chat[:-1] != earlier.chat[:-1]:
            return 0
        before = earlier.chat[-1].text
        deleted = before[shared_length(before, chat[-1].text) :]
        suffix = 0 if earlier.is_open else self._replica.turn_suffix_tokens
        return earlier.tokens - suffix - len(deleted.encode()) - 1  # the last may be rewritten
