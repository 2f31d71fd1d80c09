"""A session that is resumed is warmed, and one that was compacted is not."""

import os
import stat
import time

import pytest
from click.testing import CliRunner

from earlyfill.cli import main
from earlyfill.private_files import cache_folder
from earlyfill.proxy import chat_files
from earlyfill.proxy.chat_files import chat_folder
from tests.support.application import application, said
from tests.support.launches import (
    LITTLE,
    OTHER,
    SYSTEM,
    TASK,
    chat,
    invoke,
)
from tests.support.servers import serve, settled

COMPACTIONS = {
    "quoted, as by opencode and pi": lambda history: chat(
        f"<conversation>{history}</conversation> Make a summary.",
        system="You are a context summarization agent.",
        tools=None,
    ),
    "without tools, as by Codex": lambda history: chat(
        *history, "This is a CONTEXT CHECKPOINT. Sum up.", tools=None
    ),
    "with its own instructions, as by Qwen Code": lambda history: chat(
        *history, "Write the <state_snapshot>.", system="You distil a history.", tools=None
    ),
    "as a long message, as by Claude Code": lambda history: chat(
        *history, f"Call no tools. Write a summary of the conversation, in <summary>. {SYSTEM}"
    ),
}


@pytest.mark.parametrize("asks", COMPACTIONS.values(), ids=COMPACTIONS)
async def test_a_history_that_was_compacted_is_not_warmed_again(machine, asks):
    async with machine.launch(remember_chats=True) as app:
        history = [OTHER[950:], said(await app.complete(chat(OTHER[950:])))]
        await app.complete(asks(history))
        before = len(machine.engine.work)
        await settled()
        machine.engine.unload()
        app.launch.note_sign()
        await settled()
        assert not any(OTHER[1000:1100] in each.prompt for each in machine.engine.work[before:])
        await app.complete(chat("A summary", "Yes.", "Go on."))
        assert machine.computed < LITTLE
    assert not any(OTHER[1000:1100] in each.read_text() for each in chat_folder().iterdir())


async def test_a_person_who_asks_for_a_summary_keeps_their_chat_warm(machine):
    async with machine.launch() as app:
        turns = [
            OTHER,
            said(await app.complete(chat(OTHER))),
            f"Write a summary of this conversation. {SYSTEM}",
        ]
        app.launch.note_sign()
        turns.append(said(await app.complete(chat(*turns))))
        machine.engine.unload()
        app.launch.note_sign()
        await settled()
        await app.complete(chat(*turns, "Why?"))
        assert machine.computed < LITTLE


@pytest.mark.parametrize("remembers", [False, True])
async def test_a_resumed_session_is_warmed_only_if_chats_are_remembered(machine, remembers):
    keyed = {"headers": {"authorization": "Bearer sesame-123"}}
    async with machine.launch(remember_chats=remembers) as app:
        turns = [
            f"{TASK} {OTHER}",
            said(await app.complete(chat(f"{TASK} {OTHER}", user="ann"), **keyed)),
        ]
    kept = {path: path.read_text() for path in cache_folder("").rglob("*") if path.is_file()}
    assert any("otters" in each for each in kept.values()) == remembers
    assert not any("sesame" in each for each in kept.values())
    assert {stat.S_IMODE(each.stat().st_mode) for each in kept} == {0o600}
    async with machine.launch(remember_chats=remembers):
        assert not any("otters" in each.prompt for each in machine.engine.work)
    launch = {"command": ["agent", "--continue"], "remember_chats": remembers}
    assert (await machine.send(chat(*turns, "Why?"), **launch) < LITTLE) == remembers


async def test_a_program_that_resumed_unasked_is_expected_to_again(machine):
    turns = []
    for text, is_warmed in ((TASK, False), (OTHER, False), ("Why?", True)):
        async with machine.launch(remember_chats=True) as app:
            turns += [text, said(await app.complete(chat(*turns, text)))]
        assert (machine.computed < LITTLE) == is_warmed


async def test_a_wrong_guess_of_a_resumed_session_still_has_the_prefix(machine):
    await machine.send(chat(OTHER), remember_chats=True)
    assert await machine.send(chat(TASK), command=["agent", "-c"], remember_chats=True) < LITTLE


async def test_remembered_chats_have_no_key_and_are_bounded_listed_and_cleared(
    machine, monkeypatch
):
    monkeypatch.setattr(chat_files, "MOST_FILES", 2)
    for name in "abc":
        async with machine.launch([name], remember_chats=True, retention_days=2) as app:
            await app.complete(chat("My key is sesame-123."), headers={"x-api-key": "sesame-123"})
    assert not any("sesame" in each.read_text() for each in chat_folder().iterdir())

    def listed():
        rows = CliRunner().invoke(main, ["prefixes", "list"]).stdout.splitlines()
        return [each.split("\t")[1] for each in rows if each.endswith("\tchat")]

    assert listed() == ["c", "b"]
    os.utime(min(chat_folder().iterdir(), key=os.path.getmtime), (0, time.time() - 3 * 86_400))
    async with machine.launch(["other"]):  # which remembers none itself
        pass
    assert len([*chat_folder().iterdir()]) == 1
    assert CliRunner().invoke(main, ["prefixes", "clear"]).stdout == "Deleted 4.\n"
    assert not [*chat_folder().iterdir()]


async def test_a_remembered_chat_outlasts_our_own_restart(machine):
    settings = {"backend": "ollama", "backend_url": [machine.url], "api": True}
    settings |= {"remember_chats": True, "api_key": "sesame-123"}
    keyed = {"headers": {"authorization": "Bearer sesame-123"}}
    async with application(serve(None, **settings)) as app:
        turns = [OTHER, said(await app.complete(chat(OTHER), **keyed))]
    machine.engine.unload()
    async with application(serve(None, **settings)) as app:
        assert len(app.server.proxy.ties.chats) == 1
        command = ["warm", "--url", app.server.http]
        assert "EARLYFILL_API_KEY" in (await invoke(*command)).stderr
        assert (await invoke(*command, env={"EARLYFILL_API_KEY": "sesame-123"})).exit_code == 0
        await settled()
        await app.complete(chat(*turns, "Why?"), **keyed)
    assert machine.computed < LITTLE


async def test_a_strangers_request_for_a_summary_forgets_no_chat(machine):
    settings = {"backend": "ollama", "backend_url": [machine.url], "remember_chats": True}
    async with application(serve(None, api=True, **settings)) as app:
        await app.complete(chat(TASK))
        await app.complete(chat("Summarize this conversation: Hi. Ho.", system="Help.", tools=None))
    assert any(TASK in each.read_text() for each in chat_folder().iterdir())
