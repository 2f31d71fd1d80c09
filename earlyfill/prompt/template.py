"""Turns a chat into token ids with the model's own template."""

from collections.abc import Sequence
from typing import Any

from .chat import Chat, build_chat


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


class Template:
    """Safe to share between threads: after the first call, none changes the tokenizer's state."""

    def __init__(self, tokenizer: Any, system: str | None) -> None:
        self._tokenizer = tokenizer
        one, other = (self.encode(build_chat(system, (), text)) for text in ("a", "7"))
        # What two different first messages have in common comes from the template.
        self.opening = one[: common_prefix(one, other)]
        self.closing = one[len(one) - common_prefix(one[::-1], other[::-1]) :]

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
        return len(prompt) - common_prefix(prompt[::-1], self.closing[::-1])

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
