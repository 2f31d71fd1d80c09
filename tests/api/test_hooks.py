import asyncio

import pytest
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route

from earlyfill import EarlyfillError, Settings, User, create_app
from tests.support.servers import SECRET, Served, ask, eventually, serve, site, token


class Documents:
    """The context depends on the first word."""

    def __init__(self):
        self.asked = []

    async def __call__(self, event):
        self.asked.append(event["text"])
        return f"the universe is {event['text'].split()[0]} " * 10

    def prompt(self, text):
        return f"the universe is {text.split()[0]} " * 10 + f"\n\n{text}"


async def test_context_is_prefilled_drafted_on_and_kept_in_later_turns(tiny, reference):
    documents = Documents()
    async with serve(tiny, hooks={"context": documents}, max_tokens=8) as server:
        async with server.connect() as chat:
            await chat.input("what is?")
            await eventually(lambda: chat.status.drafted_tokens)
            first = await ask(chat, "what is?")
            assert (documents.asked, first.stats.adoption) == (["what is?"], "whole")

            await chat.input("user?")
            await eventually(lambda: chat.status.drafted_tokens)
            second = await ask(chat, "why?")
        async with server.connect(session=chat.ready.session) as again:
            assert [turn.text for turn in again.ready.history] == ["what is?", "why?"]
    prompts = documents.prompt("what is?"), first.text, documents.prompt("why?")
    assert first.text == reference.reply(prompts[0], max_tokens=8)
    assert second.text == reference.reply(*prompts, max_tokens=8)


async def test_the_work_is_kept_if_the_final_text_retrieves_the_same(tiny):
    documents = Documents()
    async with (
        serve(tiny, hooks={"context": documents}, max_tokens=2) as server,
        server.connect(mode="prefill") as chat,
    ):
        await chat.input("what is ")
        await eventually(lambda: chat.status.prefilled_chars)
        stats = (await ask(chat, "what is the")).stats
    assert documents.asked == ["what is ", "what is the"]
    assert stats.prompt_tokens - stats.reused_tokens < 20 < stats.speculative_tokens


@pytest.mark.parametrize(
    "fault", ["status", "hang", "too much", "too many tokens", "not JSON", "not text"]
)
async def test_a_faulty_hook_fails_the_submit_and_nothing_before_it(tiny, fault, caplog):
    calls = []

    async def hook(request):
        calls.append(text := (await request.json())["text"])
        if text == "fine":
            return JSONResponse({"context": ""})
        await asyncio.sleep(60 if fault == "hang" else 0)
        answers = {"too much": "x" * 500_000, "too many tokens": "x" * 5000}
        if fault in ("status", "not JSON"):
            return Response(text, 500 if fault == "status" else 200)
        return JSONResponse({"context": answers.get(fault, 7)})

    async with (
        site(Route("/", hook, methods=["POST"])) as url,
        serve(tiny, context_url=url, hook_timeout=1, max_tokens=2) as server,
        server.raw() as wire,
    ):
        await wire.send("input", text="secret?")
        await eventually(lambda: calls)
        await wire.send("submit", id="1", text="why")
        error = await wire.receive()
        assert (error["code"], error["id"]) == ("context_error", "1")
        await wire.turn("1", "fine")
    assert "secret" not in caplog.text


async def test_urls_get_the_key_and_the_documented_fields_and_delay_no_reply(tiny):
    received = []

    async def hook(request):
        received.append((request.headers["authorization"], await request.json()))
        await asyncio.sleep(60 if request.url.path == "/turn" else 0)
        return JSONResponse({"context": "the"})

    async with site(Route("/{any}", hook, methods=["POST"])) as url:
        urls = {"context_url": f"{url}/context", "turn_url": f"{url}/turn", "hook_key": "key"}
        async with (
            serve(tiny, auth_secret=SECRET, max_tokens=2, hook_timeout=2, **urls) as server,
            server.connect(token=token(tenant="t")) as chat,
        ):
            first = await ask(chat, "what", id="1")
            await eventually(lambda: len(received) == 2)
            await ask(chat, "why")
    (_, turn), (_, context) = received[1:3]
    who = {"conversation": turn["conversation"], "user": "ann", "tenant": "t"}
    told = {"id": "1", "text": "what", "reply": first.text, "reason": first.reason}
    assert turn == who | told | {"stats": first.stats.model_dump()}
    assert context == who | {"history": [told], "text": "why"}
    assert {key for key, _ in received} == {"Bearer key"}
    assert turn["conversation"] != chat.ready.session


async def test_a_mounted_app_runs_its_hooks_and_none_for_a_draft(tiny, reference):
    checked, turns = [], []

    async def authenticate(socket, _token):
        name = socket.cookies.get("name")
        assert name != "crash"
        return User(name) if name else None

    async def system_prompt(user):
        return f"be {user.id}"

    async def check_submit(event):
        checked.append(event["text"])
        return "Not that." if "user" in event["text"] else None

    async def on_turn(event):
        turns.append(event["text"])

    hooks = {each.__name__: each for each in (authenticate, system_prompt, check_submit, on_turn)}
    app = create_app(Settings(model=tiny, max_tokens=6), **hooks)
    async with site(Mount("/deep/chat", app)) as url:
        server = Served(f"{url}/deep/chat")
        for cookie, code in (("a=b", "unauthorized"), ("name=crash", "backend_error")):
            with pytest.raises(EarlyfillError) as refusal:
                await server.connect(additional_headers={"Cookie": cookie}).__aenter__()
            assert refusal.value.code == code
        async with server.connect(additional_headers={"Cookie": "name=ann"}) as chat:
            await chat.input("the user?")
            await eventually(lambda: chat.status.drafted_tokens)
            assert checked == turns == []
            refused = await chat.submit("the user?")
            with pytest.raises(EarlyfillError, match="Not that"):
                await anext(aiter(refused))
            assert (await ask(chat, "why")).text == reference.reply(
                "why", system="be ann", max_tokens=6
            )
    assert (checked, turns) == (["the user?", "why"], ["why"])
