"""This module reads a reply's thinking and tool calls from its tokens, as they are picked."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from ...core import Piece, Reasoning, Request, ToolCall
from ...stop_filter import StopFilter
from .formats import REASONING_FIELDS
from .template import Template
from .tools import as_dicts


class ResponseDecoder:
    """This `Decoder` returns the reply's text, and gives its thinking and tool calls to `emit`."""

    def __init__(
        self,
        template: Template,
        request: Request,
        prompt: Sequence[int],
        begun: str,
        emit: Callable[[Piece], None],
    ) -> None:
        self.chars_apart = self.calls = 0
        self._template, self._tools, self._emit = template, as_dicts(request.tools), emit
        self._filter = StopFilter(request.sampling.stop, begun)
        self._parser = self._new_parser(prompt if template.format.turn_start else [])
        self._call_text = ""  # of the call that is being written
        # So a drafted call has the id that it would have had without a draft.
        self._id = hashlib.sha256(repr((prompt, request.sampling.seed)).encode()).hexdigest()[:20]
        if request.reply_prefix.strip() and not template.format.turn_start:
            self._parser.feed(template.tokenizer.encode("a", add_special_tokens=False))

    @property
    def stopped(self) -> bool:
        return self._filter.stopped

    def push(self, token: int) -> str:
        if token in self._template.meaningless:
            return ""
        return self._filter.push(self._read(lambda: self._parser.feed([token])))

    def flush(self) -> str:
        return (
            self._filter.push(self._read(lambda: self._parser.finalize()[1])) + self._filter.flush()
        )

    def _new_parser(self, prompt: Sequence[int]) -> ResponseParser:
        template = self._template.format.template(with_tools=bool(self._tools))
        tools: Any = self._tools
        return ResponseParser(
            template, list(prompt), tools=tools, tokenizer=self._template.tokenizer
        )

    def _read(self, parse: Callable[[], list[dict[str, Any]]]) -> str:
        try:
            return "".join(map(self._text_in, parse()))
        except (ValueError, RecursionError):  # a call that is malformed or cut short is only text
            self._parser, text, self._call_text = self._new_parser([]), self._call_text, ""
            return text

    def _text_in(self, event: dict[str, Any]) -> str:
        field, text = event["field"], event.get("text", "")
        if field == "content":
            return str(text)
        self.chars_apart += len(text)
        if field in REASONING_FIELDS and text:
            self._emit(Reasoning(text))
        elif field == "tool_calls" and event["type"] == "region_close":
            for name, arguments in list(_calls_in(event["value"])):
                self.calls += 1
                self._emit(ToolCall(f"call_{self._id}{self.calls}", name, arguments))
            self._call_text = ""
        elif field == "tool_calls":
            self._call_text += text
        return ""


def _calls_in(value: Any) -> Iterator[tuple[str, str]]:
    """Yield each call's name and JSON arguments. A model may write one call or a list of them."""
    for each in value if isinstance(value, list) else [value]:
        match each.get("function", each) if isinstance(each, dict) else None:
            case {"name": str(name), **rest} if isinstance(rest.get("arguments", {}), dict):
                yield name, json.dumps(rest.get("arguments", {}), ensure_ascii=False)
            case _:
                raise ValueError("not a call")
