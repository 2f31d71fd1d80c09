import asyncio
import json
import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest
from click.testing import CliRunner

from earlyfill.cli import main
from tests.support.servers import SECRET, ask, serve_function, token

TEXT = 'Zoë said "hi"\n\u2028🙂\x1b[31m'


async def echo(request):
    yield request.messages[-1].text.upper()


async def lines(*arguments):
    result = await asyncio.to_thread(CliRunner().invoke, main, ["conversations", *arguments])
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout_bytes.splitlines()]


@pytest.mark.parametrize("kind", ["file", "redis"])
async def test_a_running_servers_conversations_are_listed_and_exported(kind, tmp_path, request):
    place = request.getfixturevalue("redis_url") if kind == "redis" else str(tmp_path / "a #?.db")
    store = f"--store={place}"
    async with serve_function(echo, store=place, auth_secret=SECRET) as server:
        async with server.connect(token=token("ann", tenant="shop")) as chat:
            await ask(chat, TEXT)
            await ask(chat, "more")
            await chat.input("never sent")
            async with server.connect(token=token("bob")) as other:
                await ask(other, "other")
            anns, bobs = await lines("list", store)
            everything = await lines("export", store)
        assert await lines("export", store, bobs["conversation"]) == everything[1:]
        assert await lines("export", store, "--user=ann") == everything[:1]
    assert (anns["user"], anns["tenant"], anns["turn_count"]) == ("ann", "shop", 2)
    assert (bobs["title"], bobs["version"]) == ("other", 1)
    assert datetime.fromisoformat(anns["updated"]) < datetime.fromisoformat(bobs["updated"])
    turns = [(turn["text"], turn["reply"]) for turn in everything[0]["turns"]]
    assert turns == [(TEXT, TEXT.upper()), ("more", "MORE")]
    assert "never sent" not in str(everything).lower()
    assert chat.ready.session not in str(everything)


async def test_a_released_store_is_exported_and_left_as_it_was(tmp_path, monkeypatch):
    with closing(sqlite3.connect(path := tmp_path / "old.db")) as db:
        db.executescript((Path(__file__).parents[1] / "released/conversations.sql").read_text())
        (stored,) = db.execute("SELECT count(*) FROM turns").fetchone()
    before = path.read_bytes()
    monkeypatch.setenv("EARLYFILL_STORE", str(path))
    assert sum(len(each["turns"]) for each in await lines("export")) == stored > 0
    monkeypatch.setenv("EARLYFILL_RETENTION_DAYS", "0.0001")
    assert await lines("export") == []
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["list", "--store=missing.db"], "Can't open the store missing.db"),
        (["list", "--store=notes.txt"], "not a database"),
        (["list", "--store=memory"], "Only its own server"),
        (["export", "--store=chats.db", "abc"], "no conversation abc"),
    ],
)
async def test_what_cannot_be_read_gives_one_line(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("Some notes.\n" * 50)
    async with serve_function(echo, store="chats.db"):
        result = await asyncio.to_thread(CliRunner().invoke, main, ["conversations", *arguments])
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in line
    assert not (tmp_path / "missing.db").exists()
