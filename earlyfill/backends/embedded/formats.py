"""This module describes how each family of models marks its thinking and its calls to tools.

Each format is a response template, for transformers' parser.
"""

from typing import Any, NamedTuple

from ...text import OPEN

REASONING_FIELDS = ("reasoning_content", "thinking")
_NAMED_CALL = {"function": {"name": "{name}", "arguments": "{content}"}}


class ReplyFormat(NamedTuple):
    fields: dict[str, Any]
    turn_start: dict[str, Any] | None = None  # if the prompt's end tells what the reply starts with
    renders_tools: bool = True  # whether the chat template does
    marks_thinking: bool = False  # by other means than <think>
    reply_start: str = ""  # what the model always writes before the reply itself

    def template(self, with_tools: bool) -> dict[str, Any]:
        fields = {k: v for k, v in self.fields.items() if with_tools or k != "tool_calls"}
        return {"fields": fields, **(self.turn_start or {"start_anchor_pattern": r"\Z"})}


def _tagged(**call: Any) -> dict[str, Any]:
    return {"content": {}, "tool_calls": {"repeats": True, **call}}


_JSON_CALLS = _tagged(open_pattern=r"\n*<tool_call>", close="</tool_call>", content="json")
_XML_CALLS = _tagged(
    open_pattern=r"\n*<tool_call>\s*<function=(?P<name>[^>]+)>",
    close_pattern=r"</function>\s*</tool_call>",
    content="xml-inline",
    content_args={"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
    transform=_NAMED_CALL,
)
_GEMMA = ReplyFormat(
    {"thinking": {"open": "<|channel>thought\n", "close": "<channel|>"}}
    | _tagged(
        open_pattern=r"<\|tool_call>call:(?P<name>[\w.-]+)",
        close="<tool_call|>",
        content="json",
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        transform=_NAMED_CALL,
    ),
    {"start_anchor": ["<|turn>model\n", "<tool_response|>"]},
    marks_thinking=True,
)
_HARMONY_REPLY = "<|channel|>final<|message|>"
_HARMONY = ReplyFormat(
    {
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {
            "open": [_HARMONY_REPLY, "<|channel|>commentary<|message|>"],
            "close": "<|end|>",
        },
        "tool_calls": {
            "open_pattern": r" to=functions\.(?P<name>[\w.-]+).*?<\|message\|>",
            "close": "<|call|>",
            "repeats": True,
            "content": "json",
            "transform": _NAMED_CALL,
        },
    },
    {"start_anchor": "<|start|>assistant"},
    marks_thinking=True,
    reply_start=_HARMONY_REPLY,
)


def reply_format(tokenizer: Any) -> ReplyFormat:
    """Recognise the reply's format by the chat template, since a GGUF file has nothing else."""
    template = str(tokenizer.chat_template)
    if "<|channel|>" in template:
        return _HARMONY
    if own := getattr(tokenizer, "response_template", None):
        fields = own["fields"]
        thinking = [str(fields[name]) for name in REASONING_FIELDS if name in fields]
        if "tool_calls" in fields or any(OPEN not in each for each in thinking):
            start = {name: value for name, value in own.items() if name.startswith("start_anchor")}
            is_marked = any(OPEN not in each for each in thinking)
            return ReplyFormat(fields, start, marks_thinking=is_marked)
    if "<|channel>" in template:
        return _GEMMA
    if "<function=" in template and "<tool_call>" in template:
        return ReplyFormat(_XML_CALLS)
    return ReplyFormat(
        _JSON_CALLS, renders_tools="<tool_call>" in template and "<arg_key>" not in template
    )
