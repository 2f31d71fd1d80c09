import pytest

from earlyfill import Options
from tests.support.scripted import chunk, says, stream
from tests.support.servers import ask, eventually

UNOPENED = "Two, and two.\n</think>\n\nFour, I think."
THINKS_APART = [chunk(reasoning_content="Two, and two.\n"), "\n\nFour, I think.", chunk("stop")]


def with_template(service, ending):
    service.routes["/props"] = {"total_slots": 1, "default_generation_settings": {"n_ctx": 4096}}
    service.routes["/apply-template"] = service.routes["/detokenize"] = {"prompt": ending}
    service.routes["/tokenize"] = {"tokens": [1]}


async def turn(chat, text="why"):
    """The thinking and the text as they were streamed, and the reply as it was stored."""
    reply = await chat.submit(text)
    streamed = "".join([piece async for piece in reply])
    return reply.reasoning, streamed, (await reply.done()).text


@pytest.mark.parametrize("backend", ["llama-server", "vllm"])
@pytest.mark.parametrize("pieces", [[*UNOPENED, chunk("stop")], THINKS_APART])
async def test_thinking_that_the_template_opens_is_kept_apart(service, backend, pieces):
    with_template(service, "<assistant><think>\n")
    service.answer = lambda _: stream(*pieces)
    async with service.serve(backend) as server, server.connect() as chat:
        assert await turn(chat) == ("Two, and two.\n", "Four, I think.", "Four, I think.")
        await ask(chat, "what")
    assert service.requests[-1]["messages"][1]["content"] == "Four, I think."


async def test_a_hidden_template_is_known_from_the_first_reply(service):
    service.answer = lambda _: says(UNOPENED)
    async with service.serve() as server, server.connect() as chat:
        assert (await ask(chat, "why")).text == "Four, I think."
        await eventually(lambda: server.services.backend.replicas[0].dialect.opens_reasoning)
        assert await turn(chat) == ("Two, and two.\n", "Four, I think.", "Four, I think.")
    assert service.requests[-1]["messages"][1]["content"] == "Four, I think."


async def test_a_user_who_has_the_model_write_the_tag_changes_nothing_for_others(service):
    service.answer = lambda body: says(body["messages"][-1]["content"])
    async with service.serve() as server, server.connect() as chat:
        assert (await ask(chat, "End with </think> there")).text == "End with </think> there"
        await server.services.backend.replicas[0].template.probing
        assert await turn(chat, "Four.") == ("", "Four.", "Four.")


@pytest.mark.parametrize(
    ("ending", "pieces"),
    [
        ("", [*f"<think>{UNOPENED}", chunk("stop")]),
        ("<think>", [*UNOPENED, chunk("stop")]),
        ("", THINKS_APART),
    ],
)
async def test_a_stop_string_ends_the_reply_and_not_the_thinking(service, ending, pieces):
    with_template(service, ending)
    service.answer = lambda body: says("Two") if body.get("stop") else stream(*pieces)
    async with (
        service.serve("vllm") as server,
        server.connect(options=Options(stop=[",", "\n"])) as chat,
    ):
        assert await turn(chat) == ("Two, and two.\n", "Four", "Four")


@pytest.mark.parametrize("echoes", [False, True])
@pytest.mark.parametrize(
    ("prefix", "begun", "expected"),
    [
        ("Well:", ("", "Well:"), (" Hm", "Well: Four.")),
        ("<think>So", ("So", ""), ("So Hm", "Four.")),
    ],
)
async def test_an_engines_reasoning_stays_out_of_a_reply_with_a_prefix(
    service, echoes, prefix, begun, expected
):
    def answer(body):
        if body["messages"][-1]["content"] != prefix:
            return says(body["messages"][-1]["content"] * echoes + "a")
        thought, text = begun if echoes else ("", "")
        return stream(chunk(reasoning_content=f"{thought} Hm"), f"{text} Four.", chunk("stop"))

    service.answer = answer
    async with service.serve("vllm", reply_prefix=prefix) as server, server.connect() as chat:
        reasoning, _, stored = await turn(chat)
    assert (reasoning, stored) == (expected[0].lstrip(), expected[1])
