import sqlite3
import time
from contextlib import closing

import pytest
import redis

from benchmarks.loopback import free_port
from earlyfill import Settings, SetupError, Usage
from earlyfill.chat.stores import open_store
from earlyfill.chat.stores.interface import Record, StaleRecordError, StoredTurn


def record(revision, *texts):
    stats = Usage(output_tokens=3)
    turns = [StoredTurn(id=t, text=t, reply="a\0'🙂", reason="stop", stats=stats) for t in texts]
    return Record("owner", revision, turns)


@pytest.fixture(params=["memory", "file", "redis"])
async def store(request, tmp_path):
    places = {"memory": "memory", "file": str(tmp_path / "new" / "chats.db")}
    place = places.get(request.param) or request.getfixturevalue("redis_url")
    store = open_store(Settings(store=place, retention_days=1))
    yield store
    await store.close()


async def test_turns_are_added_replaced_and_deleted(store):
    await store.save("other", record(1, "x"))
    for each in (
        record(1, "a"),
        record(2, "a", "b"),
        record(3, "a", "b", "c"),
        record(4, "a", "d"),
    ):
        await store.save("id", each)
        assert await store.load("id") == each
    await store.delete("id")
    assert await store.load("id") is None
    assert await store.load("other") == record(1, "x")


async def test_an_owners_conversations_are_listed_by_their_last_save(store):
    for id, each in (("a", ["a"]), ("b", ["b" * 200]), ("c", ["c"]), ("d", ["d"])):
        await store.save(id, record(1, *each))
    await store.save("a", record(2, "a", "more"))
    await store.save("theirs", Record("other", 1, record(1, "x").turns))
    await store.delete("d")
    listed = await store.list_conversations("owner", 9)
    assert [each[:2] for each in listed] == [("a", "a"), ("c", "c"), ("b", "b" * 100)]
    assert time.time() - 60 < listed[0].saved <= time.time()
    assert await store.list_conversations("owner", 2) == listed[:2]


async def test_a_stale_save_changes_nothing(store):
    await store.save("id", record(1, "a"))
    for id, stale in (("id", record(1, "b")), ("deleted", record(2, "a", "b"))):
        with pytest.raises(StaleRecordError):
            await store.save(id, stale)
    assert (await store.load("id"), await store.load("deleted")) == (record(1, "a"), None)


async def test_redis_is_told_when_to_expire_a_conversation(redis_url):
    store = open_store(Settings(store=redis_url, retention_days=1))
    await store.save("id", record(1, "a"))
    assert 86_000 < redis.from_url(redis_url).ttl("earlyfill:v1:id") <= 86_400
    await store.close()


def test_a_redis_that_is_down_is_reported_without_its_password():
    with pytest.raises(SetupError, match="Can't use the Redis") as refusal:
        open_store(Settings(store=f"redis://:hunter2@127.0.0.1:{free_port()}"))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("store", ["memory", "file"], indirect=True)
async def test_retention_counts_from_the_last_turn(store, monkeypatch):
    now = time.time()
    for id, each, days in (
        ("old", record(1, "a"), 0),
        ("used", record(1, "a"), 0),
        ("used", record(2, "a", "b"), 0.5),
    ):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86_400)
        await store.save(id, each)
    monkeypatch.setattr(time, "time", lambda: now + 1.1 * 86_400)
    assert [each.id for each in await store.list_conversations("owner", 9)] == ["used"]
    await store.expire()
    assert (await store.load("old"), await store.load("used")) == (None, record(2, "a", "b"))


async def test_the_default_is_a_private_file_from_which_deleted_text_is_gone(tmp_path, monkeypatch):
    monkeypatch.delenv("EARLYFILL_STORE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    store = open_store(Settings())
    await store.save("id", record(1, "regretted"))
    await store.delete("id")
    files = list(tmp_path.rglob("conversations.db*"))
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    assert not any(b"regretted" in path.read_bytes() for path in files)
    await store.close()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "not a database"),
        ("CREATE TABLE accounts (a)", "another program's"),
        (
            "CREATE TABLE t (a); PRAGMA application_id = 1699113324; PRAGMA user_version = 2",
            "newer",
        ),
    ],
)
def test_a_file_that_is_not_ours_is_refused_and_untouched(tmp_path, script, message):
    path = tmp_path / "file"
    if script:
        with closing(sqlite3.connect(path)) as db:
            db.executescript(script)
    else:
        path.write_text("my notes\n" * 100)
    before = path.read_bytes()
    with pytest.raises(SetupError, match=message):
        open_store(Settings(store=str(path)))
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("question", "title"), [("Who signed it?\nAnd when?", "Who signed it?"), (" ", "a.txt")]
)
def test_a_chat_that_begins_with_files_is_named_for_its_question(question, title):
    text = f"File: a.txt\n````\n```\n\nx\n````\n\nFile: b.txt\n```\ny\n```\n\n{question}"
    assert StoredTurn(id="1", text=text, reply="", reason="stop", stats=Usage()).title == title
