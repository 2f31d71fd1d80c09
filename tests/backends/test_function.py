"""A host's own async generator as the backend, over real sockets."""

import asyncio
import subprocess
import sys

import httpx
import pytest

from earlyfill import (
    EarlyfillError,
    Finish,
    Options,
    Reasoning,
    Request,
    Settings,
    SetupError,
    Text,
    ToolCall,
    Usage,
    create_app,
)
from tests.support.servers import SECRET, ask, eventually, serve, serve_function, token


class Shop:
    """Looks up, waits for the submit, and refunds."""

    def __init__(self):
        self.requests, self.refunded, self.cancelled = [], [], []
        self.paying = asyncio.Event()
        self.paying.set()

    @property
    def looked_up(self):
        return [request.messages[-1].text for request in self.requests]

    async def __call__(self, request):
        text = request.messages[-1].text
        self.requests.append(request)
        try:
            await request.submitted()
            await self.paying.wait()
        except asyncio.CancelledError:
            self.cancelled.append(text)
            raise
        self.refunded.append(text)
        yield f"Refunded {text}"


@pytest.fixture
def shop():
    return Shop()


async def test_it_starts_during_typing_ends_at_an_edit_and_is_not_run_again(shop):
    async with serve_function(shop) as server, server.connect() as chat:
        for count, text in enumerate(["order 12?", "order 12345?"], 1):
            await chat.input(text)
            await eventually(lambda count=count: len(shop.requests) == count)
        await eventually(lambda: shop.cancelled == ["order 12?"])
        assert (shop.refunded, server.metric("queue_depth", kind="draft")) == ([], 1)
        done = await ask(chat, "order 12345?")
    assert (done.text, done.stats.adoption) == ("Refunded order 12345?", "whole")
    assert (shop.looked_up, shop.refunded) == (["order 12?", "order 12345?"], ["order 12345?"])
    assert [server.metric("drafts_total", outcome=o) for o in ("adopted", "discarded")] == [1, 1]


@pytest.mark.parametrize(("settings", "mode"), [({}, "off"), ({"mode": "prefill"}, "prefill")])
async def test_without_mode_draft_only_sent_messages_reach_it(shop, settings, mode):
    async with (
        serve("agent", hooks={"backend": shop}, **settings) as server,
        server.raw(mode="draft") as wire,
        httpx.AsyncClient(trust_env=False) as http,
    ):
        assert (await http.get(f"{server.http}/healthz")).status_code == 200
        await wire.send("input", text="secret?")
        await asyncio.sleep(0.1)
        await wire.turn("1", "why")
    assert (wire.ready["mode"], shop.looked_up) == (mode, ["why"])


async def test_the_mode_may_come_from_the_environment(shop, monkeypatch):
    monkeypatch.setenv("EARLYFILL_MODE", "draft")
    async with serve("agent", hooks={"backend": shop}) as server, server.connect() as chat:
        assert chat.ready.mode == "draft"


async def test_the_request_has_the_user_the_history_and_the_options(shop):
    async with (
        serve_function(shop, auth_secret=SECRET, system="Be kind.") as server,
        server.connect(token=token("ann", tenant="a"), options=Options(max_tokens=7)) as chat,
    ):
        await ask(chat, "one")
        await ask(chat, "two")
    first, request = shop.requests
    assert (request.user.id, request.user.tenant, request.sampling.max_tokens) == ("ann", "a", 7)
    assert first.conversation == request.conversation != chat.ready.session
    assert [(each.role, each.text) for each in request.messages] == [
        ("system", "Be kind."),
        ("user", "one"),
        ("assistant", "Refunded one"),
        ("user", "two"),
    ]


async def test_a_request_that_a_test_builds_counts_as_submitted(shop):
    assert [each async for each in shop(Request.asking("one"))] == ["Refunded one"]


async def test_a_submit_that_is_refused_has_no_side_effect(shop):
    async def check_submit(_event):
        return "Not today."

    async with (
        serve_function(shop, {"check_submit": check_submit}) as server,
        server.connect() as chat,
    ):
        await chat.input("order 12?")
        await eventually(lambda: shop.requests)
        with pytest.raises(EarlyfillError, match="Not today"):
            await ask(chat, "order 12?")
        await eventually(lambda: shop.cancelled)
    assert shop.refunded == []


async def test_typed_events_and_strings_may_be_mixed():
    async def agent(_request):
        yield Reasoning("Hm.")
        yield ToolCall("1", "look_up", "{}")  # which it has run itself
        yield Text("It is ")
        yield ""
        yield "here \ud83d"
        yield Finish("length", Usage(prompt_tokens=9, output_tokens=3))

    async with serve_function(agent) as server, server.connect() as chat:
        reply = await chat.submit("why")
        done = await reply.done()
    assert (reply.reasoning, done.text, done.reason) == ("Hm.", "It is here ?", "length")
    assert (done.stats.prompt_tokens, done.stats.output_tokens) == (9, 3)


async def fails_by(kind, request):
    if kind == "endless":
        while True:
            yield "x" * 5000
    elif kind == "endless and empty":
        while True:
            yield ""
    elif kind == "hang":
        await asyncio.Event().wait()
    elif kind == "deaf hang":
        with pytest.raises(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.sleep(3)
    elif kind in ("not text", "bad finish"):
        yield Finish("done") if kind == "bad finish" else {"text": "x"}
    else:
        raise {
            "error": ValueError(request.messages[-1].text),
            "exit": SystemExit(1),
            "cancelled": asyncio.CancelledError(),
            "too long": EarlyfillError("too_long", request.messages[-1].text),
        }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        *("error", "exit", "cancelled", "too long", "not text", "bad finish"),
        *("hang", "deaf hang", "endless", "endless and empty"),
    ],
)
async def test_a_fault_is_that_users_backend_error_and_nobody_else_notices(kind, caplog):
    caplog.set_level("DEBUG", "earlyfill")
    calls = []

    async def agent(request):
        calls.append(text := request.messages[-1].text)
        if text == "fine?":
            yield "Fine."
            return
        async for item in fails_by(kind, request):
            yield item

    async with (
        serve_function(agent, backend_timeout=0.5) as server,
        server.connect() as unlucky,
        server.connect() as other,
    ):
        await ask(unlucky, "fine?")
        await unlucky.input("my secret?")
        await eventually(lambda: "my secret?" in calls)
        failing = await unlucky.submit("broken")
        await other.input("fine?")
        await eventually(lambda: other.status.drafted_tokens)
        assert (await ask(other, "fine?")).stats.adoption == "whole"
        with pytest.raises(EarlyfillError) as failure:
            await failing.done()
        assert (await ask(unlucky, "fine?")).text == "Fine."
    assert (failure.value.code, calls.count("broken")) == ("backend_error", 1)
    assert "broken" not in failure.value.message
    assert "The backend function" in caplog.text
    assert "secret" not in caplog.text


async def test_a_draft_that_failed_is_run_again_at_the_submit_but_a_reply_never_is():
    runs, sending = [], False

    async def agent(request):
        runs.append("started")
        yield "Half"
        if sending:
            await request.submitted()
            runs.append("refunded")
        raise ConnectionError

    async with serve_function(agent) as server, server.connect() as chat:
        await chat.input("why?")
        await eventually(lambda: runs)
        await asyncio.sleep(0.1)
        runs, sending = [], True
        with pytest.raises(EarlyfillError):
            await ask(chat, "why?")
    assert runs == ["started", "refunded"]
    assert server.metric("drafts_total", outcome="failed")


async def test_a_tools_own_timeout_around_the_wait_does_not_change_the_reply():
    ended = asyncio.Event()

    async def agent(request):
        try:
            await asyncio.wait_for(request.submitted(), 0.2)
            yield "Refunded."
        except TimeoutError:
            yield "Sorry, the tool timed out."
        finally:
            ended.set()

    async with serve_function(agent) as server, server.connect() as chat:
        await chat.input("why?")
        await ended.wait()
        assert (await ask(chat, "why?")).text == "Refunded."


async def test_a_draft_for_other_text_ends_at_the_submit_and_not_after_its_hooks(shop):
    async def check_submit(_event):
        await eventually(lambda: shop.cancelled == ["secret?"])

    async with (
        serve_function(shop, {"check_submit": check_submit}) as server,
        server.connect() as chat,
    ):
        await chat.input("secret?")
        await eventually(lambda: shop.requests)
        assert (await ask(chat, "why")).text == "Refunded why"


async def test_the_wait_for_the_submit_is_no_hang(shop):
    async with serve_function(shop, backend_timeout=0.2) as server, server.connect() as chat:
        await chat.input("why?")
        await asyncio.sleep(0.5)
        assert (await ask(chat, "why?")).stats.adoption == "whole"


async def test_no_trick_gets_past_the_wait_for_text_that_is_never_sent():
    outcomes = []

    async def wait(request):
        try:
            await request.submitted()
            outcomes.append("sent")
        except asyncio.CancelledError:
            outcomes.append("cancelled")

    async def agent(request):
        if request.messages[-1].text == "unsent?":
            outcomes.append(asyncio.create_task(wait(request)))
            await wait(request)
            await wait(request)
        yield "Done."

    async with serve_function(agent) as server, server.connect() as chat:
        await chat.input("unsent?")
        await eventually(lambda: outcomes)
        await ask(chat, "sent")
        await eventually(lambda: len(outcomes) == 4)
    assert outcomes[1:] == ["cancelled"] * 3


async def test_a_stop_ends_the_reply_at_once_and_leaves_the_side_effect_whole(shop):
    shop.paying.clear()
    async with (
        serve_function(shop, user_connections=2) as server,
        server.connect(mode="off") as chat,
    ):
        for text in ("one", "two"):
            reply = await chat.submit(text)
            await chat.cancel(reply.id)
            assert (await reply.done()).reason == "cancelled"
        with pytest.raises(EarlyfillError, match="stopped replies"):
            await ask(chat, "one too many")
        shop.paying.set()
        await eventually(lambda: shop.refunded == ["one", "two"])
        assert (await ask(chat, "three")).text == "Refunded three"


async def test_a_stop_cancels_a_function_that_has_begun_to_write():
    closed = asyncio.Event()

    async def agent(request):
        try:
            await request.submitted()
            yield "Once"
            await asyncio.Event().wait()
        finally:
            closed.set()

    async with serve_function(agent) as server, server.connect() as chat:
        reply = await chat.submit("why")
        await anext(aiter(reply))
        await chat.cancel(reply.id)
        done = await reply.done()
        await asyncio.wait_for(closed.wait(), 30)
    assert (done.text, done.reason) == ("Once", "cancelled")


async def test_drafts_use_only_free_slots_and_a_submit_always_runs(shop):
    async with (
        serve_function(shop, backend_slots=1) as server,
        server.connect() as one,
        server.connect() as two,
    ):
        for text in ("first?", "first again?"):
            await one.input(text)
            await eventually(lambda text=text: text in shop.looked_up)
        await two.input("second?")
        await eventually(lambda: server.metric("shed_total", reason="load"))
        assert "second?" not in shop.looked_up
        assert (await ask(two, "second?")).stats.adoption == "none"


async def coroutine(_request):
    return "Hello"


def generator(_request):
    yield "Hello"


@pytest.mark.parametrize(
    ("backend", "settings", "message"),
    [
        (coroutine, {}, "async def, with yield"),
        (generator, {}, "async def, with yield"),
        ("ollama", {}, "async def, with yield"),
        (Shop(), {"backend": "ollama"}, "not both"),
    ],
)
def test_what_is_no_backend_is_refused_at_start_up(backend, settings, message):
    with pytest.raises(SetupError, match=message):
        create_app(Settings(**settings), backend=backend)


def test_torch_is_never_imported():
    script = """
import sys, earlyfill
async def agent(request): yield "Hello"
earlyfill.create_app(backend=agent)
assert not {"torch", "transformers", "numba"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)
