"""A signed-in user's conversations, on any device."""

import pytest

from earlyfill.chat.history import public_id
from tests.support.servers import SECRET, serve_function, token


async def echo(request):
    yield request.messages[-1].text


async def listed(wire):
    await wire.send("list", id="l")
    answer = await wire.receive()
    assert answer["id"] == "l"
    return answer.get("conversations", answer.get("code"))


async def test_a_user_lists_reopens_and_deletes_only_their_own():
    async with serve_function(echo, auth_secret=SECRET) as server:
        for text in ("first\nof two lines", "second"):
            async with server.raw(token=token()) as wire:
                await wire.turn("1", text)
                own_session = wire.ready["session"]
                assert (await listed(wire))[0]["session"] == own_session
        async with server.raw(token=token()) as wire:
            second, first = await listed(wire)
            ann = wire.ready["user"]
        assert (second["title"], first["title"]) == ("second", "first")

        for other in (token("bob"), token("ann", tenant="shop")):
            async with server.raw(token=other, session=first["session"]) as wire:
                assert (wire.ready["history"], await listed(wire)) == ([], [])
                assert wire.ready["user"] != ann

        async with (
            server.raw(token=token(), session=own_session) as old_device,
            server.raw(token=token(), session=second["session"]) as wire,
        ):
            assert wire.ready["session"] == second["session"]
            assert [turn["text"] for turn in wire.ready["history"]] == ["second"]
            assert (await old_device.receive())["code"] == "superseded"
            await wire.send("delete")
            await wire.until("ready")
            assert await listed(wire) == [first]


@pytest.mark.parametrize("settings", [{}, {"auth_secret": SECRET, "list_conversations": False}])
async def test_without_a_list_the_id_in_a_log_opens_nothing(settings):
    async with serve_function(echo, **settings) as server:
        async with server.raw(token=token()) as wire:
            await wire.turn("1", "secret")
            id = public_id(wire.ready["session"])
        async with server.raw(token=token(), session=f"@{id}") as wire:
            assert (wire.ready["history"], wire.ready["can_list"]) == ([], False)
            assert await listed(wire) == "forbidden"


async def test_a_store_that_fails_to_list_leaves_the_chat_working():
    async with (
        serve_function(echo, auth_secret=SECRET) as server,
        server.raw(token=token()) as wire,
    ):
        server.services.store.list_conversations = None
        assert await listed(wire) == "backend_error"
        assert (await wire.turn("1", "on"))["text"] == "on"
