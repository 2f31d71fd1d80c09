"""Turns a chat into token ids with the model's own template."""

from collections.abc import Sequence
from typing import Any

from ..text import shared_length
from .chat import Chat, build_chat


class Template:
    """Safe to share between threads: after the first call, none changes the tokenizer's state."""

    def __init__(self, tokenizer: Any, system: str | None) -> None:
        self._tokenizer = tokenizer
        one, other = (self.encode(build_chat(system, (), text)) for text in ("a", "7"))
        # What two different first messages have in common comes from the template.
        self.opening = one[: shared_length(one, other)]
        self.closing = one[len(one) - shared_length(one[::-1], other[::-1]) :]

    def encode(self, chat: Chat) -> list[int]:
        """The whole prompt, up to the reply's first token. Typed control tokens stay text."""
        tokens: list[int] = self._tokenizer.apply_chat_template(
            [message._asdict() for message in chat],
            add_generation_prompt=True,
            sanitize_control_tokens=True,
            return_dict=False,
            tokenizer_kwargs={"verbose": False},  # no warning about length: the caller checks it
        )
        return tokens

    def open_length(self, prompt: Sequence[int]) -> int:
        """How much of a prompt comes before the tokens that close the user's turn."""
        return len(prompt) - shared_length(prompt[::-1], self.closing[::-1])

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
