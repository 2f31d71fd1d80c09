"""A prefix is warmed when someone is about to write, and never so that it makes things worse."""

import asyncio
import random

import pytest
from starlette.responses import JSONResponse

from earlyfill.proxy import titles, tracker
from earlyfill.text import filler
from tests.support.application import application, asking, in_front_of_a_service, said
from tests.support.one_slot import in_front_of_one_slot, render
from tests.support.pauses import shorten_pauses
from tests.support.servers import eventually, serve, settled
from tests.support.visitor import visitor

SYSTEM, OTHER, FILE = (filler(500, random.Random(seed)) for seed in range(3))
TOOLS = [{"type": "function", "function": {"name": "look", "description": OTHER}}]
QUESTION = "Why do otters hold hands when they sleep?"
LITTLE = 130  # characters: a message, the template around it, and less than a block


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(tracker, "_SIGN_SECONDS", 0)
    shorten_pauses(monkeypatch)


@pytest.fixture
async def app():
    async with in_front_of_one_slot(mode="prefill", allow_origin=["*"]) as app:
        yield app


def chat(*texts, system=SYSTEM, **fields):
    body = asking(*texts, stream=True, **fields)
    return body | {"messages": [{"role": "system", "content": system}, *body["messages"]]}


async def answered(app, body):
    reply = said(await app.complete(body))
    await settled()
    return reply


async def focus(app, origin=None):
    """Return the work that an unproven page causes."""
    before = len(app.service.work)
    async with visitor(app, origin=origin) as page:
        await page.report("focus")
        await page.report("input", text="A secret?")
        await settled()
    assert "secret" not in str(app.service.requests)
    return app.service.work[before:]


async def computed_for(app, body):
    await app.complete(body)
    return next(each for each in reversed(app.service.work) if not each.is_warm_up).computed


@pytest.mark.parametrize(
    ("loss", "pieces"), [("unloaded", range(11, 25)), ("used by another client", [1])]
)
async def test_a_focus_warms_the_shared_start_in_pieces_unless_it_may_be_cached(app, loss, pieces):
    await answered(app, chat(QUESTION, user="bob", tools=TOOLS))
    app.service.unload() if loss == "unloaded" else app.service.run("small", "Something else")
    app.service.requests.clear()
    work = await focus(app)
    assert not any(each in str(app.service.requests) for each in ("bob", "otters"))
    assert len(work) in pieces
    answer = await app.complete(chat("And beavers?", user="ann", tools=TOOLS))
    assert answer.headers["x-earlyfill"] == "prefill"
    assert app.service.work[-1].computed < LITTLE


async def test_without_a_system_prompt_a_focus_still_loads_the_model(app):
    await answered(app, asking(QUESTION))
    app.service.unload()
    await focus(app)
    assert "small" in app.service.loaded


async def test_an_engine_that_cannot_render_gets_one_whole_warm_up(app):
    app.service.can_render = False
    await answered(app, chat(QUESTION))
    app.service.unload()
    await focus(app)
    assert await computed_for(app, chat("And beavers?")) < LITTLE


async def test_what_varies_at_the_end_of_the_system_prompt_is_left_out(app):
    for name in ("Bob", "Cy"):
        await answered(app, chat(QUESTION, system=f"{SYSTEM} You help {name}."))
    app.service.unload()
    assert (await focus(app))[-1].prompt == f"<system>{SYSTEM} You help"
    assert await computed_for(app, chat("Why?", system=f"{SYSTEM} You help Ann.")) < LITTLE


async def test_a_start_may_end_in_its_second_system_message(app):
    for name in ("Bob", "Cy"):
        body = chat(QUESTION, system=f"{OTHER} You help {name}.")
        body["messages"].insert(0, {"role": "system", "content": SYSTEM})
        await answered(app, body)
    app.service.unload()
    assert (await focus(app))[-1].prompt == f"<system>{SYSTEM}</><system>{OTHER} You help"


async def test_system_prompts_that_users_do_not_share_are_not_warmed(app):
    for name in ("Bob", "Cy"):
        await answered(app, chat(QUESTION, system=f"{name} is here. {SYSTEM}", user=name))
    app.service.unload()
    assert [each.prompt for each in await focus(app)] == ["<system></><user>.</><assistant>"]


async def test_each_origin_gets_the_start_of_its_own_application(app):
    async with visitor(app, origin="https://a.example", system=SYSTEM) as ann:
        await ann.say(QUESTION)
    await answered(app, chat("Fix the build.", system=OTHER))
    app.service.unload()
    assert SYSTEM in (await focus(app, "https://a.example"))[-1].prompt


async def test_unproven_pages_cause_work_at_a_bounded_rate(app, monkeypatch):
    await answered(app, chat(QUESTION))
    monkeypatch.setattr(tracker, "_SIGN_SECONDS", 3600)
    app.service.unload()
    assert await focus(app)
    app.service.unload()
    assert not await focus(app)


async def test_a_reopened_chat_has_its_history_warmed_at_the_focus(app):
    turns = [FILE, await answered(app, chat(FILE, user="ann"))]
    await answered(app, chat(QUESTION, user="bob"))
    app.service.unload()
    async with visitor(app, "ann", system=SYSTEM) as ann:
        await ann.report("focus")
        await ann.open(*turns)
        await settled()
        assert await computed_for(app, ann.request("Why?")) < LITTLE


@pytest.mark.parametrize(
    "side",
    [
        asking(f"Write a title for this chat: {QUESTION} {FILE}"),
        asking(f"Suggest follow-ups. {FILE}"),
        chat(f"Give tags for: {QUESTION}", system=OTHER),
        chat(QUESTION, system="You write titles."),
    ],
    ids=["quotes", "not streamed", "its own system prompt", "the bare text"],
)
async def test_a_chat_is_warmed_again_after_a_side_request(app, side):
    reply = said(await app.complete(chat(QUESTION, tools=TOOLS)))
    await answered(app, side)
    assert await computed_for(app, chat(QUESTION, reply, "Why?", tools=TOOLS)) < LITTLE


async def test_a_title_lets_the_message_that_it_quotes_go_first(app):
    await answered(app, chat("An earlier chat"))
    async with visitor(app, system=SYSTEM) as ann:
        await ann.press_send(QUESTION)
        title = asyncio.create_task(app.complete(asking(f"Write a title for: {QUESTION}")))
        await eventually(lambda: app.server.services.replies.running)
        await ann.complete(QUESTION)
        await title
    *_, message, side = (each for each in app.service.work if not each.is_warm_up)
    assert (message.computed < LITTLE, "title" in side.prompt) == (True, True)


async def test_a_reply_is_warmed_without_the_thinking_that_the_next_turn_will_lack(app):
    async def answer(body):
        if body.get("_debug_render_only"):
            return await usual(body)
        app.service.run("small", render(body), f"<think>Hm.</think>{OTHER}")
        message = {"reasoning": "Hm.", "content": OTHER}
        return JSONResponse({"choices": [{"message": message, "finish_reason": "stop"}]})

    usual, app.service.answer = app.service.answer, answer
    await answered(app, chat(QUESTION) | {"stream": False})
    assert app.service.cached.endswith(f"<assistant>{OTHER}</><user>")


async def test_a_preload_or_a_message_without_text_leaves_the_chat_to_be_warmed(app, caplog):
    reply = await answered(app, chat(""))
    await app.http.post("/api/chat", json={"model": "small", "messages": []})
    await answered(app, asking("Write a title."))
    assert await computed_for(app, chat("", reply, "Why?")) < LITTLE
    assert "Error" not in caplog.text


async def test_a_typists_pieces_grow_until_a_stranger_has_had_to_wait_for_one(app):
    async def largest_piece(system):
        app.service.unload()
        app.service.work.clear()
        await app.hint(chat("", system=system))
        await settled()
        await app.withdraw()
        return max(each.computed for each in app.service.work)

    assert await largest_piece(SYSTEM) > 1000
    app.service.computing.clear()
    await app.hint(chat("", system=OTHER))
    await eventually(lambda: OTHER[:99] in app.service.cached)
    await app.complete(asking(QUESTION, user="bob"))
    app.service.computing.set()
    await app.withdraw()
    assert await largest_piece(FILE) < 600


async def test_a_file_that_a_hint_has_is_warmed_before_the_question(app):
    await app.hint(chat("", system=FILE))
    await settled()
    assert await computed_for(app, chat(QUESTION, system=FILE)) < LITTLE


async def test_a_cached_history_is_never_cut_back(app):
    reply = await answered(app, chat(FILE))
    assert not await focus(app)
    await app.hint(chat(FILE, reply, "Why?"))
    await settled()
    assert all(each.prompt.count(FILE) for each in app.service.work)


async def test_no_warm_up_displaces_a_chat_that_someone_has_just_used(app):
    await answered(app, chat(QUESTION, user="ann"))
    reply = await answered(app, chat(FILE, system=OTHER, user="bob"))
    await answered(app, chat(FILE, reply, "Go on.", system=OTHER, user="bob"))
    before = len(app.service.work)
    await app.hint(chat(QUESTION, "They drift.", "Why?", user="ann"))
    await eventually(lambda: app.metric("shed_total", reason="load"))
    assert app.service.work[before:] == []


async def test_no_early_request_unloads_another_model(app):
    await answered(app, chat(QUESTION))
    app.service.run("large", "Someone else's chat")
    await app.hint(chat("Why?"))
    assert not await focus(app)
    assert [*app.service.loaded] == ["large"]


async def test_no_early_request_reloads_a_model_that_has_another_context(app):
    await answered(app, chat(QUESTION))
    app.service.context = 32_768
    app.service.run("small", "Someone else's chat")
    assert not await focus(app)


async def test_with_nobody_there_the_model_is_not_loaded_again(app, monkeypatch):
    monkeypatch.setattr(tracker, "_IDLE_SECONDS", 0.1)
    app.service.flowing.clear()
    asked = asyncio.create_task(app.complete(chat(QUESTION)))
    await eventually(lambda: app.service.in_flight)
    app.service.unload()  # as with a keep_alive of 0
    app.service.flowing.set()
    await asked
    await settled()
    assert not app.service.loaded


async def test_a_message_ends_the_warm_up_at_the_piece_in_flight(app):
    await answered(app, chat(QUESTION))
    app.service.unload()
    app.service.work.clear()
    app.service.computing.clear()
    async with visitor(app) as page:
        await page.report("focus")
        await eventually(lambda: app.service.work)
        await app.complete(chat(FILE, system=OTHER))
    app.service.computing.set()
    await settled()
    assert [SYSTEM[:99] in each.prompt for each in app.service.work].count(True) == 1


async def test_in_mode_off_nothing_is_warmed_or_remembered():
    async with in_front_of_one_slot(mode="off") as app:
        await answered(app, chat(QUESTION))
        app.service.unload()
        await focus(app)
        assert (len(app.service.requests), app.metric("known_chat_bytes")) == (1, 0)


@pytest.mark.parametrize(("cap", "warm_ups"), [(0, 0), (3, 3)])
async def test_on_a_service_that_bills_a_start_is_paid_from_the_budget(monkeypatch, cap, warm_ups):
    monkeypatch.setattr("earlyfill.proxy.idle._SPARE_SECONDS", 0.1)
    async with in_front_of_a_service(draft_requests=cap) as app:
        await answered(app, chat(QUESTION, system=SYSTEM + OTHER))
        assert len(app.service.requests) == 1
        async with visitor(app) as page:
            for _ in range(6):
                await page.report("focus")
                await settled()
                await eventually(lambda: not app.server.proxy._channels.idle._spare)
        assert len(app.service.requests) == 1 + warm_ups


async def test_on_the_embedded_engine_a_new_chat_gets_the_warmed_start(tiny):
    system = "Be kind to otters. " * 8

    async def cached_tokens():
        body = chat("Why?", system=system, max_tokens=3) | {"stream": False}
        return (await app.complete(body)).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    async with application(serve(tiny, api=True)) as app, visitor(app) as page:
        await app.complete(chat(QUESTION, system=system, max_tokens=3))
        await settled()
        await eventually(lambda: not app.metric("queue_depth", kind="typing"))
        early = app.metric("computed_tokens_total", kind="typing")
        await page.report("focus")
        await eventually(lambda: app.metric("computed_tokens_total", kind="typing") > early + 20)
        assert await cached_tokens() > 20


async def test_a_title_that_the_application_waits_for_is_held_only_once(app, monkeypatch):
    monkeypatch.setattr(titles, "_FOLLOWING_SECONDS", 60)
    await answered(app, chat("An earlier chat"))
    async with visitor(app, system=SYSTEM) as ann:
        for seconds in (0.5, 3600):
            monkeypatch.setattr(titles, "_FIRST_HOLD_SECONDS", seconds)
            await ann.open()
            await ann.press_send(text := f"{QUESTION} {seconds}")
            assert said(await app.complete(asking(f"Write a title for: {text}")))
            await ann.complete(text)


async def test_a_long_first_message_without_a_system_prompt_keeps_its_slot(app):
    await answered(app, chat(QUESTION))
    reply = await answered(app, asking(FILE, stream=True))
    assert await computed_for(app, asking(FILE, reply, "Why?", stream=True)) < LITTLE


async def test_an_engine_that_unloads_after_each_request_is_not_warmed_without_end(app):
    await answered(app, chat(QUESTION))
    run = app.service.run
    app.service.run = lambda *args, **fields: (run(*args, **fields), app.service.unload())
    app.service.unload()
    assert len(await focus(app)) <= 2
