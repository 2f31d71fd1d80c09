import pytest

from earlyfill import EarlyfillError, Message, Request, Text, ToolCall
from earlyfill.core import Image, Sampling, Tool
from tests.support.boxes import box_on, type_in
from tests.support.servers import ask, eventually, serve

DELTAS = [
    {"index": 0, "id": "a", "function": {"name": "look_up", "arguments": ""}},
    {"index": 0, "function": {"arguments": '{"order": '}},
    {"index": 1, "id": "b", "function": {"name": "weather", "arguments": "{}"}},
    {"index": 0, "id": None, "function": {"name": None, "arguments": "12}"}},
]


@pytest.fixture
async def server(engine):
    async with serve("stand-in", backend="sglang", backend_url=[engine.url]) as served:
        engine.tool_deltas = DELTAS
        yield served


async def test_tools_and_images_reach_the_engine_and_its_calls_are_drafted(server, engine):
    messages = (
        Message("assistant", [ToolCall("0", "weather", "{}")]),
        Message("tool", "Sunny", tool_call_id="0"),
        Message("user", [Image("data:image/png;base64,AA=="), Text("And order 12?")]),
    )
    request = Request(messages, Sampling(9), (Tool("look_up", "Finds it."),))
    with box_on(server) as box:
        type_in(box, request)
        await eventually(lambda: engine.requests)
        *calls, finish = [each async for each in box.commit(request)]
    assert calls == [ToolCall("a", "look_up", '{"order": 12}'), ToolCall("b", "weather", "{}")]
    assert (finish.reason, finish.usage.adoption) == ("tool_calls", "whole")
    (body,) = [each for each in engine.requests if "tools" in each]
    function = {"name": "look_up", "description": "Finds it.", "parameters": {"type": "object"}}
    assert body["tools"] == [{"type": "function", "function": function}]
    call = {"id": "0", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    assert body["messages"] == [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Sunny", "tool_call_id": "0"},
        {"role": "user", "content": [image, {"type": "text", "text": "And order 12?"}]},
    ]


async def test_in_the_chat_a_tool_call_is_an_error_and_not_an_empty_turn(server):
    async with server.connect() as chat:
        with pytest.raises(EarlyfillError, match="call to a tool"):
            await ask(chat, "And order 12?")
    async with server.connect(session=chat.ready.session) as again:
        assert again.ready.history == []
