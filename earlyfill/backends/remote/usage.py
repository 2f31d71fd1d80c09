"""What one conversation has had an engine compute."""

from collections import deque
from typing import NamedTuple

from ...core.request import Chat, Message
from ...protocol import Stats
from ...text import shared_length
from .dialects.interface import End
from .replica import Replica

_PROMPTS_KEPT = 32


class _Prompt(NamedTuple):
    chat: Chat
    tokens: int
    is_open: bool = False


class UsageTracker:
    def __init__(self, replica: Replica, system: str | None) -> None:
        self._replica = replica
        self._system = system
        self._last_turn: _Prompt | None = None  # with its reply
        self._warmed: deque[_Prompt] = deque(maxlen=_PROMPTS_KEPT)
        self._speculated: int | None = 0  # None once the engine has left a part uncounted

    def _reuse(self, chat: Chat, end: End) -> int | None:
        """The engine's figure, cut to what our own prompts explain. More would tell of others'."""
        if end.reused_tokens is None or self._replica.dialect.salts_cache:
            return end.reused_tokens
        explained = (self._surely_shared(chat, each) for each in self._warmed)
        return min(end.reused_tokens, max([self.without_speculation(chat), *explained]))

    def _surely_shared(self, chat: Chat, earlier: _Prompt) -> int:
        """A lower bound, since we have no tokenizer: a token is at least one byte."""
        if chat == earlier.chat:
            return earlier.tokens
        if chat[:-1] != earlier.chat[:-1]:
            return 0
        before = earlier.chat[-1].content
        deleted = before[shared_length(before, chat[-1].content) :]
        closing = 0 if earlier.is_open else self._replica.closing_tokens
        return earlier.tokens - closing - len(deleted.encode()) - 1  # the last may be rewritten

    def without_speculation(self, chat: Chat) -> int:
        if self._last_turn and chat[: len(self._last_turn.chat)] == self._last_turn.chat:
            return self._last_turn.tokens
        system = chat[0].content if chat[0].role == "system" else None
        return self._replica.opening_tokens if system == self._system else 0

    def add_speculation(self, chat: Chat, end: End) -> None:
        reused = self._reuse(chat, end)
        if end.prompt_tokens is None or reused is None or self._speculated is None:
            self._speculated = None
        else:
            self._speculated += end.prompt_tokens - reused
        if end.prompt_tokens:
            self._warmed.append(_Prompt(chat, end.prompt_tokens, end.left_open))

    def add_drafted(self, tokens: int) -> None:
        if self._speculated is not None:
            self._speculated += tokens

    def forget_unsent(self) -> None:
        self._warmed.clear()

    def close_turn(self, chat: Chat, reply: str, end: End, drafted: int) -> Stats:
        """The turn's token counts. `drafted` of its reply were at hand at the submit."""
        if drafted:
            self.add_speculation(chat, end)
            self.add_drafted(drafted)
        reused = end.prompt_tokens if drafted else self._reuse(chat, end)
        speculated, wasted = self._speculated, None
        if speculated is not None and (reused is not None or not speculated):
            useful = max(0, (reused or 0) - self.without_speculation(chat)) + drafted
            wasted = max(0, speculated - useful)
        if tokens := (end.prompt_tokens or 0) + (end.output_tokens or 0):
            self._last_turn = _Prompt((*chat, Message("assistant", reply)), tokens)
        self._warmed.clear()
        self._speculated = 0
        return Stats(
            prompt_tokens=end.prompt_tokens,
            reused_tokens=reused,
            drafted_tokens=drafted,
            output_tokens=end.output_tokens,
            speculative_tokens=speculated,
            wasted_tokens=wasted,
        )
