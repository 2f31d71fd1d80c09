"""Each application's side requests are known. The shapes are theirs, and the text is ours."""

import random

import pytest

from earlyfill.proxy.shapes import Shape, is_side
from earlyfill.text import filler
from earlyfill.wire import CHAT_COMPLETIONS, MESSAGES, OLLAMA_CHAT, RESPONSES
from earlyfill.wire.interface import Envelope

TASK = "Find out why the otters fail"


def text(opening, chars):
    return f"{opening} {filler(chars // 6, random.Random(opening))}"


def request(wire, *turns, tools=0, stream=True, **fields):
    """Each turn is a role and its content. A list is one of text parts."""
    spelt = [
        {"role": role, "content": [{"type": wire.text_type, "text": each} for each in content]}
        if isinstance(content, list)
        else {"role": role, "content": content}
        for role, content in turns
    ]
    listed = [{"type": "function", "name": f"tool{n}"} for n in range(tools)]
    body = {"model": "small", wire.turns_field: spelt, "stream": stream, **fields}
    return wire.read(body | ({"tools": listed} if tools else {}), Envelope(), 0)


def opencode(system="You are a coding tool.", *later, tools=10):
    turns = ("system", text(system, 9600)), ("user", TASK), *later
    return request(CHAT_COMPLETIONS, *turns, tools=tools)


def codex(*later, tools=7):
    context = ["# AGENTS.md instructions for /p", "<environment_context>/p</environment_context>"]
    start = ("developer", [text("You are an agent.", 17_000)]), ("developer", ["Skills", "Rules"])
    turns = *start, ("user", context), ("user", [TASK]), *later
    return request(RESPONSES, *turns, tools=tools, prompt_cache_key="session")


def claude_code(instructions="You work in a terminal.", tools=12):
    turns = ("user", ["<system-reminder>Notes</system-reminder>", TASK]), ("system", ["Folder: /p"])
    system = [{"type": "text", "text": each} for each in ("version=2", text(instructions, 7000))]
    return request(MESSAGES, *turns, tools=tools, system=system, metadata={"user_id": "device"})


def open_webui(*turns, wire=CHAT_COMPLETIONS, tools=36, stream=True):
    return request(wire, *(turns or [("user", TASK)]), tools=tools, stream=stream)


def webui_task(task, wire=CHAT_COMPLETIONS):
    asked = f"### Task:\n{text(task, 1400)}\n<chat_history>\nUSER: {TASK}\n</chat_history>"
    return open_webui(("user", asked), wire=wire, tools=0, stream=False)


REPLY = "assistant", "They are tired."
OPENCODE_TITLE = ("system", text("You write a title.", 2100)), ("user", "Name it:"), ("user", TASK)
CASES = {
    "opencode's title, before any chat": (None, request(CHAT_COMPLETIONS, *OPENCODE_TITLE), True),
    "opencode's title": (opencode(), request(CHAT_COMPLETIONS, *OPENCODE_TITLE), True),
    "opencode's subagent": (opencode(), opencode("You search files.", tools=4), False),
    "opencode's plan mode": (
        opencode(),
        opencode("You are a coding tool.", REPLY, ("user", "Plan"), tools=9),
        False,
    ),
    "Codex's title": (codex(), codex(("user", [f"Give this a title: {TASK}"]), tools=0), True),
    "Codex's next turn": (codex(), codex(REPLY, ("user", ["Go on."])), False),
    "Claude Code's probe": (
        claude_code(),
        request(MESSAGES, ("user", "quota"), stream=False),
        True,
    ),
    "Claude Code's title": (claude_code(), claude_code("Think of a title.", tools=0), True),
    "Claude Code's subagent": (claude_code(), claude_code("You explore.", tools=5), False),
    "Open WebUI's tags": (open_webui(), webui_task("Suggest tags."), True),
    "Open WebUI's follow-ups, without tools": (
        open_webui(tools=0),
        webui_task("Suggest questions."),
        True,
    ),
    "Open WebUI's title, on Ollama's API": (
        open_webui(wire=OLLAMA_CHAT),
        webui_task("Write a title.", OLLAMA_CHAT),
        True,
    ),
    "Open WebUI's next turn": (
        open_webui(),
        open_webui(("user", TASK), REPLY, ("user", "Why?")),
        False,
    ),
    "the same question from someone else": (open_webui(tools=0), open_webui(tools=0), False),
    "Ollama's preload": (open_webui(), request(OLLAMA_CHAT), True),
}


@pytest.mark.parametrize(("chat", "asked", "expected"), CASES.values(), ids=CASES)
def test_a_side_request_is_told_from_a_chats(chat, asked, expected):
    assert is_side(asked, [Shape.of(chat)] if chat else []) == expected
