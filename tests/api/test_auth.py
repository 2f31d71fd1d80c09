import time

import httpx
import pytest
import websockets

from earlyfill import EarlyfillError, Settings, create_app
from tests.support.servers import SECRET, ask, serve, token


@pytest.fixture
async def server(tiny):
    async with serve(tiny, max_tokens=8, auth_secret=SECRET, metrics_key="key") as served:
        yield served


async def test_bad_tokens_are_refused_and_closed(server):
    for bad in (
        None,
        "",
        "a.b.c",
        "🙂",
        token(secret="another secret of thirty-two bytes"),
        token(secret=None, algorithm="none"),
        token(exp=1),
        token(exp=None),
        token(exp=float("inf")),
        token(exp=[]),
        token(sub=None),
        token(sub=""),
        token(tenant=["a"]),
        token(system="\ud800"),
    ):
        async with server.raw(token=bad) as wire:
            assert wire.ready["code"] == "unauthorized", bad
            with pytest.raises(websockets.ConnectionClosed):
                await wire.receive()


async def test_a_conversation_belongs_to_its_user(server):
    async with server.connect(token=token("ann", tenant="a")) as ann:
        await ask(ann, "why")
        for other in (token("bob", tenant="a"), token("ann", tenant="b"), token("ann"), token(7)):
            async with server.connect(token=other, session=ann.ready.session) as stranger:
                assert stranger.ready.history == []
                assert stranger.ready.session != ann.ready.session
        await ask(ann, "she was not superseded")
    async with server.connect(token=token("ann", tenant="a"), session=ann.ready.session) as again:
        assert len(again.ready.history) == 2


async def test_ownership_outlasts_a_restart_and_the_secret(tiny, tmp_path):
    store = str(tmp_path / "chats.db")
    async with (
        serve(tiny, store=store, auth_secret=SECRET, max_tokens=2) as server,
        server.connect(token=token()) as chat,
    ):
        await ask(chat, "why")
    for secret, user, turns in ((SECRET, "ann", 1), (SECRET, "bob", 0), (None, "ann", 0)):
        async with (
            serve(tiny, store=store, auth_secret=secret) as server,
            server.connect(token=token(user), session=chat.ready.session) as later,
        ):
            assert len(later.ready.history) == turns


async def test_the_next_message_after_expiry_is_refused(server, monkeypatch):
    async with server.connect(token=token()) as chat:
        await ask(chat, "why")
        later = time.time() + 601
        monkeypatch.setattr(time, "time", lambda: later)
        with pytest.raises(EarlyfillError, match="expired"):
            await ask(chat, "why")


async def test_users_share_no_cache_and_may_have_their_own_system_prompt(server, reference):
    reused = []
    for user, system in (("ann", None), ("bob", None), ("cy", "be the user")):
        async with server.connect(token=token(user, system=system)) as chat:
            done = await ask(chat, "what is the universe")
            assert done.text == reference.reply("what is the universe", system=system, max_tokens=8)
            reused.append(done.stats.reused_tokens)
    assert reused[0] == reused[1] > reused[2]


async def test_the_metrics_key_guards_the_metrics(server):
    async with httpx.AsyncClient(trust_env=False) as http:
        for given, status in ((b"", 401), (b"Bearer k\xe9y", 401), (b"Bearer key", 200)):
            answer = await http.get(f"{server.http}/metrics", headers={"Authorization": given})
            assert answer.status_code == status


@pytest.mark.parametrize(
    ("host", "secret", "warns"),
    [("0.0.0.0", None, True), ("0.0.0.0", SECRET, False), ("::1", None, False)],
)
def test_listening_beyond_loopback_without_a_secret_warns(tiny, caplog, host, secret, warns):
    create_app(Settings(model=tiny, host=host, auth_secret=secret))
    assert ("EARLYFILL_AUTH_SECRET" in caplog.text) == warns
