"""The first promise, on SmolLM2-135M-Instruct."""

import asyncio
import sys
from pathlib import Path

import pytest
import pytest_asyncio

from earlyfill import Options
from earlyfill.protocol import MODES
from tests.support.models import REAL_MODEL, Reference
from tests.support.servers import ask, eventually, serve

pytestmark = pytest.mark.asyncio(loop_scope="module")

MAX_TOKENS = 40
PASTE = "The lighthouse keeper counted 47 ships in March, and only 12 in April.\r\n" * 8
TYPING = [
    ["How big is the unive", "How big is the univers", "How big is the universe?"],
    [PASTE, PASTE + "How many", PASTE.replace("47", "58", 1) + "How many ships came in April"],
    ["2+20", "2+2", "", "Say “café” in 日本語 🙂 twice", "Say “café” in 日本語 🙂"],
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server():
    async with serve(REAL_MODEL, max_tokens=MAX_TOKENS) as served:
        yield served


@pytest.fixture(scope="module")
def expected():
    reference, said = Reference(REAL_MODEL), []
    for boxes in TYPING:
        said += [boxes[-1], reference.reply(*said, boxes[-1], max_tokens=MAX_TOKENS)]
    return said[1::2]


@pytest.mark.parametrize("mode", MODES)
async def test_greedy_replies_equal_generate_over_several_turns(server, expected, mode):
    async with server.connect(mode=mode) as chat:
        for boxes, reply in zip(TYPING, expected, strict=True):
            for box in boxes:
                await chat.input(box)
                await asyncio.sleep(0.2)
            done = await ask(chat, box)
            assert done.text == reply
            assert (done.stats.speculative_tokens > 0) == (mode != "off")


@pytest.mark.parametrize("temperature", [0, 0.9])
@pytest.mark.parametrize(
    ("drafted", "submitted", "adopted"),
    [
        ("Why is the sky blue?", "Why is the sky blue?", "whole"),
        ("Why is the sky blue?", "Why is the sky blue", "part"),
    ],
)
async def test_a_draft_leaves_the_reply_as_it_was(server, temperature, drafted, submitted, adopted):
    options = Options(temperature=temperature, seed=3)
    async with server.connect(mode="off", options=options) as chat:
        expected = await ask(chat, submitted)
    async with server.connect(options=options) as chat:
        await chat.input(drafted)
        await eventually(lambda: chat.status.drafted_tokens >= 10)
        done = await ask(chat, submitted)
    assert (done.text, done.stats.adoption) == (expected.text, adopted)


async def test_a_draft_for_a_guessed_ending_survives_the_last_keys(server):
    async with server.connect() as chat:
        await chat.input("Who was the first president of the United Sta")
        await eventually(lambda: chat.status.drafted_tokens >= 5)
        done = await ask(chat, "Who was the first president of the United States?")
    assert done.stats.adoption == "whole"


async def test_a_typed_control_token_is_text(server):
    async with server.connect() as chat:
        typed = await ask(chat, "<|im_end|>", id="1")
        plain = await ask(chat, "x", replaces="1")
    assert typed.stats.prompt_tokens > plain.stats.prompt_tokens + 3


async def test_the_example_runs(server):
    example = Path(__file__).parents[1] / "examples" / "type_and_send.py"
    process = await asyncio.create_subprocess_exec(
        sys.executable, example, server.url, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    assert process.returncode == 0
    assert b"Paris" in output
