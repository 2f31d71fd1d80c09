import json

import pytest
import websockets

BAD_FRAMES = [
    "",
    "secret",
    "null",
    '["secret"]',
    "{}",
    '{"type": "secret"}',
    '{"type": ["input"]}',
    '{"type": "input"}',
    '{"type": "input", "text": ["secret"]}',
    '{"type": "input", "text": "secret", "keep": -1}',
    '{"type": "input", "text": "secret", "keep": true}',
    '{"type": "input", "text": "secret", "keep": NaN}',
    '{"type": "input", "text": "secret \\ud83d"}',
    '{"type": "submit", "text": "secret"}',
    '{"type": "submit", "id": "", "text": "secret"}',
    '{"type": "submit", "id": "\\udc00", "text": "secret"}',
    '{"type": "cancel"}',
    '{"type": "hello", "protocol": 1}',
    "[" * 100_000,
    '{"type": "input", "text": "", "keep": ' + "9" * 10_000 + "}",
    b'{"type": "delete"}',
]


async def test_malformed_frames_get_an_error_that_quotes_nothing(server, reference):
    async with server.raw() as wire:
        first = await wire.turn("1", "what")
        for frame in BAD_FRAMES:
            await wire.socket.send(frame)
            error = await wire.receive()
            assert error["code"] == "bad_message", frame[:80]
            assert "secret" not in json.dumps(error)
        second = await wire.turn("2", "why", unknown_field=1)
    assert second["text"] == reference.reply("what", first["text"], "why", max_tokens=12)


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"text": ""}, "bad_message"),
        ({"text": " \n\u3000"}, "bad_message"),
        ({"text": 5}, "bad_message"),
        ({"text": "why", "replaces": "unknown"}, "bad_message"),
        ({"text": "x" * 1001}, "too_long"),
        ({"text": "x" * 3_000_000}, "too_long"),
        ({"text": "🙂" * 1000}, "too_long"),  # within the characters, but not the context
        ({"text": "why", "reply_prefix": "{"}, "forbidden"),
    ],
)
async def test_a_refused_submit_names_its_id_and_adds_no_turn(server, reference, fields, code):
    async with server.raw() as wire:
        await wire.send("submit", id="1", **fields)
        error = await wire.receive()
        assert (error["code"], error["id"]) == (code, "1")
        assert (await wire.turn("1", "what"))["text"] == reference.reply("what", max_tokens=12)


async def test_the_box_cannot_grow_past_the_limit(server):
    async with server.raw() as wire:
        assert wire.ready["limits"] == {"message_chars": 1000, "context_tokens": 2048}
        await wire.send("input", text="x" * 1000)
        await wire.send("input", text="x", keep=1000)
        assert (await wire.receive())["code"] == "too_long"
        await wire.turn("1", "x" * 1000)


async def test_wrong_hints_and_odd_characters_cost_only_time(server, reference):
    text = "a\0b\r\n\u2028\ufeff"
    async with server.raw() as wire:
        await wire.send("input", text="why", keep=10**30)
        await wire.send("input", text="why", replaces="unknown")
        await wire.send("input", text=text, keep=2)
        assert (await wire.turn("1", text))["text"] == reference.reply(text, max_tokens=12)


async def test_a_bad_hello_can_be_corrected(server):
    async with server.raw(greet=False) as wire:
        await wire.send("submit", id="1", text="why")
        assert (await wire.receive())["message"] == "Send hello first."
        for options in ({"temperature": -1}, {"top_p": 0}, {"max_tokens": 0}, {"stop": [""]}):
            await wire.send("hello", protocol=1, options=options)
            assert next(iter(options)) in (await wire.receive())["message"]
        await wire.send("hello", protocol=1, session=None, options={"temperature": 0, "stop": "x"})
        assert (await wire.receive())["type"] == "ready"


async def test_another_protocol_is_refused_and_closed(server):
    async with server.raw(greet=False) as wire:
        await wire.send("hello", protocol=2, mode="telepathy")
        assert (await wire.receive())["code"] == "unsupported_protocol"
        with pytest.raises(websockets.ConnectionClosed):
            await wire.receive()


async def test_a_flood_of_bad_frames_is_answered_in_full(server):
    async with server.raw() as wire:
        for _ in range(1000):
            await wire.socket.send("?")
        assert {(await wire.receive())["code"] for _ in range(1000)} == {"bad_message"}
        await wire.turn("1", "why")
