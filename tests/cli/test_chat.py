import asyncio
import os
import socket
import subprocess
import sys

import pexpect
import pytest

from earlyfill.chat.editor import Editor


class Terminal:
    def __init__(self, *flags):
        arguments = ["-m", "earlyfill", "chat", *flags]
        environment = os.environ | {"TERM": "xterm"}
        self.process = pexpect.spawn(
            sys.executable, arguments, env=environment, encoding="utf-8", dimensions=(40, 160)
        )
        self.type = self.process.send

    async def sees(self, pattern):
        """Returns what came before it."""
        while await asyncio.to_thread(self.process.expect, [pattern, r"\x1b\[6n"], timeout=120):
            self.process.send("\x1b[1;1R")  # the toolbar needs to know where the cursor is
        return self.process.before

    async def exit_status(self):
        await self.sees(pexpect.EOF)
        self.process.close()
        return self.process.exitstatus


@pytest.fixture
async def terminal(server):
    terminal = Terminal(f"--url={server.http}")
    await terminal.sees("sees your typing")
    yield terminal
    terminal.process.close(force=True)


@pytest.fixture
def boxes(monkeypatch):
    """What the server has seen in the box."""
    boxes, edit = [], Editor.edit

    def watched(box, *change):
        edit(box, *change)
        boxes.append(box.text)

    monkeypatch.setattr(Editor, "edit", watched)
    return boxes


async def test_it_streams_keys_shows_the_wait_and_races(terminal, boxes):
    terminal.type("what is")
    await terminal.sees("is")
    terminal.type(" the universe")
    await terminal.sees("universe")
    terminal.type("\r")
    await terminal.sees(r"First text after [\d.]+ ms: queue")
    assert "what is" in boxes
    terminal.type("/race\r")
    await terminal.sees("your typing in each mode")
    await terminal.sees("draft")
    terminal.type("/quit\r")
    assert await terminal.exit_status() == 0


async def test_a_reply_can_be_stopped_and_cannot_drive_the_terminal(terminal, puppet):
    puppet.say("safe\x1b]0;title\x07 text", end=False)
    terminal.type("why\r")
    await terminal.sees(r"safe\]0;title text")
    terminal.type("\x03")
    await terminal.sees("Stopped")


async def test_private_typing_stays_in_the_terminal(terminal, boxes, puppet):
    terminal.type("/private\r")
    await terminal.sees("stays here")
    terminal.type("secret")
    await terminal.sees("secret")
    puppet.say("Because")
    terminal.type("\r")
    await terminal.sees("Because")
    assert not any("secret" in box for box in boxes)


async def test_a_refused_message_returns_to_the_prompt(terminal):
    terminal.type("\x1b[200~" + "x" * 1000 + "END\x1b[201~\r")
    await terminal.sees("Shorten the message")
    await terminal.sees("END")


async def test_without_a_url_it_starts_a_server(tiny):
    terminal = Terminal(f"--model={tiny}")
    await terminal.sees("sees your typing")
    terminal.type("\x04")
    assert await terminal.exit_status() == 0


async def test_a_server_that_is_down_gives_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        terminal = Terminal(f"--url=127.0.0.1:{unused.getsockname()[1]}")
        assert "Traceback" not in await terminal.sees("Can't reach earlyfill")
    assert await terminal.exit_status() == 1


def test_it_needs_a_terminal():
    command = [sys.executable, "-m", "earlyfill", "chat"]
    result = subprocess.run(command, input="hi", capture_output=True, text=True, check=False)
    assert "needs a terminal" in result.stderr
