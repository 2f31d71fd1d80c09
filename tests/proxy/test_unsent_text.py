"""Unsent text causes no action, is stored nowhere, and can't be read back by another caller."""

import gc
import hashlib
import json

import pytest
from starlette.responses import StreamingResponse

from earlyfill.wire.interface import WireRequest
from tests.support.application import application, asking, chunks_of, in_front_of_a_service
from tests.support.scripted import refuses, says, scripted
from tests.support.servers import ask, eventually, serve, settled
from tests.support.stand_in import stand_in

FUNCTION = {"type": "function", "function": {"name": "f"}}
ACTING = [
    {"web_search_options": {}},
    {"tools": [FUNCTION, {"type": "mcp"}]},
    {"tools": [{"type": "code_interpreter"}]},
    {"tools": [{"type": "never_heard_of"}]},
    {"tools": [{"google_search": {}}]},
    {"plugins": [{"id": "web"}]},
    {"store": True},
]
HISTORY = "what is the universe?", "the universe is"
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.mark.parametrize("fields", [*ACTING, {"model": "gpt-4o-search-preview"}])
async def test_a_request_that_makes_the_service_act_is_only_relayed(app, fields):
    await app.hint(body := asking("x " * 200 + "secret?", **fields), "acting")
    await app.hint(asking("harmless?", tools=[FUNCTION]), "harmless")
    await app.drafted("harmless?")
    await app.complete(body)
    assert app.service.requests[1:] == [body]


@pytest.mark.parametrize("options", ACTING)
async def test_options_that_make_the_service_act_stop_all_early_requests(options):
    async with (
        in_front_of_a_service(backend_options=options, model="small") as app,
        app.server.connect() as chat,
    ):
        await app.hint(asking("x " * 200 + "secret?"))
        await chat.input("x " * 200 + "secret?")
        await eventually(lambda: app.metric("drafts_total", outcome="failed"))
        await ask(chat, "why")
    (request,) = app.service.requests
    assert request.items() >= options.items()


@pytest.mark.parametrize("mode", ["prefill", "draft"])
@pytest.mark.parametrize("options", [{}, {"store": None}])
async def test_a_service_is_told_not_to_store_an_early_request(mode, options):
    async with (
        in_front_of_a_service(mode=mode, backend_options=options, model="small") as app,
        app.server.connect() as chat,
    ):
        await app.hint(asking("x " * 200 + "secret?", store=None))
        await chat.input("y " * 200 + "secret?")
        await eventually(lambda: len(app.service.requests) == 2)
        await app.complete(asking("why"))
    assert [each.get("store") for each in app.service.requests] == [False, False, None]


@pytest.mark.parametrize(
    ("words", "is_dropped"),
    [('Unknown name "store": Cannot find field.', True), ("store must be true", False)],
)
async def test_that_field_is_left_out_only_for_a_service_that_does_not_know_it(words, is_dropped):
    async with scripted() as service, application(service.serve(api=True, mode="draft")) as app:
        service.answer = lambda body: refuses(words) if "store" in body else says()
        await app.hint(asking("why?", stream=True))
        await eventually(lambda: service.requests)
        await settled()
    assert any("store" not in each for each in service.requests) == is_dropped


@pytest.mark.parametrize("mode", [{}, {"mode": "draft"}], ids=["by default", "when asked"])
@pytest.mark.parametrize("model", ["big:cloud", "big:120b-Cloud", "copy", "small"])
async def test_ollamas_cloud_models_get_unsent_text_only_when_asked(model, mode):
    def chat_answer(body):
        service.requests.append(body)
        return StreamingResponse(iter([json.dumps({"message": {"content": "4"}, "done": True})]))

    listed = [{"name": "small:latest"}, {"name": "copy:latest", "remote_host": "ollama.com"}]
    async with scripted() as service:
        service.routes |= {"/api/tags": {"models": listed}, "/api/chat": chat_answer}
        service.routes["/api/ps"] = {"models": listed[:1]}
        async with (
            application(service.serve("ollama", model, api=True, backend_slots=2, **mode)) as app,
            app.server.connect() as chat,
        ):
            await app.hint(asking("hinted?", model=model, stream=True))
            await chat.input("typed?")
            if mode or model == "small":
                await eventually(
                    lambda: all(t in str(service.requests) for t in ("hinted", "typed"))
                )
            await settled()
    assert bool(service.requests) == bool(mode or model == "small")


async def probe(app, hints, guess, victim, prober):
    """Return what a caller learns from sending a guess while someone else has typed the hints."""
    for text in hints:
        await app.hint(asking(*HISTORY, text, max_tokens=2, **victim))
        await settled()
    answer = await app.complete(asking(*HISTORY, guess, max_tokens=2, **USAGE, **prober))
    await app.withdraw(**victim)
    usage = chunks_of(answer)[-1]["usage"]
    uncached = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return answer.headers["x-earlyfill"], uncached


CALLERS = [
    ({}, {}),
    ({"safety_identifier": "ann"}, {"safety_identifier": "bob"}),
    ({"prompt_cache_key": "ann"}, {"prompt_cache_key": "bob"}),
]
SECRETS = [["my pin is 1234 5678."], ["my pin is 1234 5678.", "my pin is"]]


@pytest.mark.parametrize("backend", ["local", "llama-server", "vllm"])
@pytest.mark.parametrize("hints", SECRETS, ids=["typed", "deleted"])
@pytest.mark.parametrize("callers", CALLERS, ids=lambda pair: next(iter(pair[0]), "nobody"))
async def test_a_right_guess_at_unsent_text_looks_like_a_wrong_one(tiny, backend, hints, callers):
    seen = []
    for guess in ("my pin is 1234 0", "my pin is 9999 0"):
        async with stand_in() as engine:
            remote = {"backend_url": [engine.url], "backend_slots": 1} if backend != "local" else {}
            serving = serve(tiny, api=True, backend=backend, mode="prefill", **remote)
            async with application(serving) as app:
                seen.append(await probe(app, hints, guess, *callers))
    assert seen[0] == seen[1]
    assert seen[0][0] == "miss"


async def test_a_draft_for_a_guess_tells_nothing_either():
    seen = []
    for guess in ("my pin is 1234 0?", "my pin is 9999 0?"):
        async with (
            stand_in() as engine,
            application(serve(None, api=True, backend="vllm", backend_url=[engine.url])) as app,
        ):
            await app.hint(asking(*HISTORY, SECRETS[0][0], max_tokens=2), "victim")
            await settled()
            seen.append(await probe(app, [guess], guess, USAGE, {}))
    assert seen[0] == seen[1]
    assert seen[0][0] == "draft"


async def test_a_salt_is_keyed_with_the_servers_secret_and_follows_any_name_for_a_user():
    salts = []
    for key in ("one", "one", "two"):
        async with stand_in() as engine:
            serving = serve(None, api=True, backend="vllm", backend_url=[engine.url], api_key=key)
            async with application(serving) as app:
                app.http.headers["Authorization"] = f"Bearer {key}"
                for name in ("user", "safety_identifier", "prompt_cache_key"):
                    for user in ("ann", "bob"):
                        await app.complete(asking("why", max_tokens=1, **{name: user}))
        salts.append([each["cache_salt"] for each in engine.requests[-6:]])
    assert salts[0] == salts[1]
    assert len({*salts[0], *salts[2], hashlib.sha256(b"api:ann").hexdigest()}) == 13


@pytest.mark.parametrize("backend", ["vllm", "llama-server"])
async def test_a_hint_that_was_sent_costs_later_callers_nothing(backend):
    async with (
        stand_in() as engine,
        application(serve(None, api=True, backend=backend, backend_url=[engine.url])) as app,
    ):
        await probe(app, ["why?"], "why?", USAGE, {})
        engine.requests.clear()
        for text in "abc":
            await app.complete(asking(text, max_tokens=2))
    assert engine.texts() == list("abc")


async def test_the_warm_up_that_hides_unsent_text_neither_acts_nor_is_stored():
    async with stand_in() as engine:
        settings = {"backend": "llama-server", "backend_url": [engine.url], "backend_slots": 1}
        async with application(serve(None, api=True, **settings)) as app:
            await probe(app, ["secret"], "other", {}, {"store": True, "tools": [{"type": "mcp"}]})
    warm_up, sent = engine.requests[-2:]
    assert [len({"store", "tools"} & each.keys()) for each in (warm_up, sent)] == [0, 2]


async def test_a_hint_with_a_cache_key_is_withdrawn_as_any_other_and_deleted_text_goes(app):
    def is_kept():
        gc.collect()
        return any(
            type(each) is WireRequest and "xylo" in str(each.body) for each in gc.get_objects()
        )

    for text in ("xylophone", "", "hello"):
        await app.hint(asking(text, prompt_cache_key="shop"))
    assert not is_kept()
    await app.withdraw()
    assert not app.metric("channels")


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
async def test_each_chat_that_names_nobody_has_a_salt_of_its_own(backend):
    async with (
        stand_in() as engine,
        application(serve(None, api=True, backend=backend, backend_url=[engine.url])) as app,
    ):
        engine.requests.clear()
        for turns in (["why"], ["why"], ["how"], ["how", "R", "and then"]):
            await app.complete(asking(*turns, max_tokens=2))
    salts = [each["cache_salt"] for each in engine.requests]
    assert (len(set(salts)), salts[2]) == (3, salts[3])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_guess_that_earlyfill_cannot_read_tells_nothing_either(encoding):
    seen = []
    for guess in ("my pin is 1234 0", "my pin is 9999 0"):
        async with stand_in() as engine:
            remote = {"backend": "llama-server", "backend_url": [engine.url], "mode": "prefill"}
            async with application(serve(None, api=True, **remote)) as app:
                await app.hint(asking(*HISTORY, SECRETS[0][0]))
                await settled()
                data = json.dumps(asking(*HISTORY, guess, max_tokens=2, **USAGE)).encode(encoding)
                answer = await app.http.post("/v1/chat/completions", content=data)
        seen.append(chunks_of(answer)[-1]["usage"])
    assert seen[0] == seen[1]
