"""This module turns a chat into token ids with the model's own template."""

from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

from jinja2 import TemplateError

from ...core import Message, Messages, Request, Role, Tool
from ...text import CLOSE, OPEN, shared_length
from .formats import reply_format
from .tools import as_dicts, in_words, message_as_dict


class Template:
    """Threads may share a template, since only the first call changes the tokenizer's state."""

    def __init__(self, tokenizer: Any, system: str | None) -> None:
        self.tokenizer, self._system = tokenizer, system
        self.format = reply_format(tokenizer)
        self.is_dated = "strftime_now" in str(tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder.items()
        self._unspoken = {
            id for id, each in added if each.special and str(each) not in (OPEN, CLOSE)
        }
        marks = str(self.format.fields).replace("\\", "")
        # Special tokens that are no part of the reply, and mark none either.
        self.meaningless = {
            id for id, each in added if id in self._unspoken and str(each) not in marks
        }
        self._has_system_role = self._shows("system", "user")
        self._takes_lone_system = self._shows("system")
        self._takes_later_system = self._shows("system", "system", "user", "system")
        self._sample = ""
        self.refresh()
        self.opens_reasoning = self.decode(self.turn_suffix).rstrip().endswith(OPEN)

    def refresh(self) -> bool:
        """Find what the template puts around a first message, if that has changed since."""
        chats = [Request.asking(text, self._system).messages for text in ("a", "7")]
        sample = self.tokenizer.apply_chat_template(self._as_dicts(chats[0]), tokenize=False)
        if sample == self._sample:
            return False
        self._sample, (one, other) = sample, map(self.encode, chats)
        # What two different first messages have in common comes from the template.
        self.system_prefix = one[: shared_length(one, other)]
        self.turn_suffix = one[len(one) - shared_length(one[::-1], other[::-1]) :]
        return True

    def encode(self, chat: Messages, prefix: str = "", tools: Sequence[Tool] = ()) -> list[int]:
        """Return the prompt, up to the first token to pick. Typed control tokens stay text."""
        if not self.format.renders_tools:
            chat, tools = in_words(chat, tools), ()
        if prefix:
            chat = (*chat, Message("assistant", prefix))
        tokens: list[int] = self.tokenizer.apply_chat_template(
            self._as_dicts(chat),
            tools=as_dicts(tools) or None,
            add_generation_prompt=not prefix,
            continue_final_message=bool(prefix),
            sanitize_control_tokens=True,
            return_dict=False,
            tokenizer_kwargs={"verbose": False},  # no warning about length: the caller checks it
        )
        return tokens

    def open_length(self, prompt: Sequence[int]) -> int:
        """Return how many tokens of a prompt come before those that close the user's turn."""
        return len(prompt) - shared_length(prompt[::-1], self.turn_suffix[::-1])

    def decode(self, tokens: Sequence[int]) -> str:
        spoken = [token for token in tokens if token not in self._unspoken]
        text: str = self.tokenizer.decode(spoken, clean_up_tokenization_spaces=False)
        return text

    def _shows(self, *roles: str) -> bool:
        """Tell whether these roles all render. A template may refuse or drop a system message."""
        messages = [{"role": role, "content": f"Zq{at}"} for at, role in enumerate(roles)]
        try:
            prompt = self.tokenizer.apply_chat_template(messages, tokenize=False)
        except TemplateError:
            return False
        return all(each["content"] in prompt for each in messages)

    def _as_dicts(self, chat: Messages) -> list[dict[str, Any]]:
        """Convert a chat. A system message that the template can't place joins the user's text."""
        opening = list(takewhile(lambda each: each.role == "system", chat))
        is_alone = len(opening) == len(chat)
        has_place = self._has_system_role and (self._takes_lone_system or not is_alone)
        if has_place and self._takes_later_system:
            return list(map(message_as_dict, chat))
        placed = [_joined("system", opening)] if has_place and opening else []
        rest = chat[len(opening) :] if placed else chat
        for is_asking, messages in groupby(rest, lambda each: each.role in ("system", "user")):
            run = list(messages)
            has_system = is_asking and any(each.role == "system" for each in run)
            placed += [_joined("user", run)] if has_system else run
        return list(map(message_as_dict, placed))


def _joined(role: Role, messages: Sequence[Message]) -> Message:
    texts = [each.text for each in messages if each.text or each.role == "user"]
    return Message(role, "\n\n".join(texts))
