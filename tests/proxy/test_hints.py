import asyncio
import logging
import random

import pytest

from benchmarks import service
from benchmarks.service import reply_to
from earlyfill.proxy import channels, proxy
from earlyfill.wire.chat_completions import ChatCompletions
from tests.support.application import asking, in_front_of_a_service, said
from tests.support.servers import eventually, settled
from tests.support.typing import random_typing

SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"properties": {"a": {}, "b": {}}}}}
REORDERED = {"type": "json_schema", "json_schema": {"schema": {"properties": {"b": {}, "a": {}}}}}
SYSTEM = {"role": "system", "content": "Be brief."}
HINT = asking("hi", "Hello.", "why?", user="ann", temperature=1, response_format=SCHEMA)
HINT["messages"].insert(0, SYSTEM)


def changed(at, **fields):
    return {"messages": [m | fields if n == at else m for n, m in enumerate(HINT["messages"])]}


async def outcome(app, body):
    answer = await app.complete(body)
    assert said(answer) == reply_to(body)
    return answer.headers["x-earlyfill"]


async def test_a_draft_is_adopted_once(app):
    answer = await app.hint(HINT)
    assert (answer.status_code, answer.content) == (202, b"")
    await app.drafted("why?")
    assert sorted(await asyncio.gather(outcome(app, HINT), outcome(app, HINT))) == ["draft", "miss"]
    assert len(app.service.requests) == 2
    assert app.metric("completions_total", outcome="draft") == 1
    assert app.metric("saved_seconds_total") > 0


@pytest.mark.parametrize(
    "respelt",
    [
        changed(2, content=[{"type": "text", "text": "Hello."}], metadata=None, tool_calls=[]),
        changed(3, content=[{"text": "why?", "type": "text"}]),
        {"temperature": 1.0, "seed": None, "stream": False},
    ],
)
async def test_requests_are_compared_by_meaning(app, respelt):
    await app.hint(HINT)
    await app.drafted("why?")
    assert await outcome(app, dict(reversed((HINT | respelt).items()))) == "draft"


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"user": "bob"}, "user"),
        ({"user": None}, "user"),
        ({"model": "large", "temperature": 0}, "model"),
        ({"tools": [{"type": "function"}]}, "tools"),
        (changed(0, content="Be long."), "messages.system"),
        (changed(2, content="Hello. "), "messages.history"),
        (changed(2, name="other"), "messages.history"),
        (changed(3, content="why? "), "messages.last"),
        (changed(3, role="system"), "messages.last"),
        (changed(3, content=[{"type": "text", "text": "why?", "cache": 1}]), "messages.last"),
        (changed(3, content=[{"type": "text", "text": "why?"}, {"type": "file"}]), "messages.last"),
        ({"temperature": 0.5}, "temperature"),
        ({"temperature": True}, "temperature"),
        ({"response_format": REORDERED}, "response_format"),
        ({"my secret": 1}, "other"),
    ],
)
async def test_any_other_request_misses_and_the_metrics_name_the_field(app, change, field):
    await app.hint(HINT)
    await app.drafted("why?")
    assert await outcome(app, HINT | change) != "draft"
    assert app.service.requests[-1] == HINT | change
    assert app.metric("misses_total", field=field) == 1


async def test_a_hint_replaces_only_that_of_its_channel_and_user(app):
    app.service.flowing.clear()
    for text, channel, user in [("1?", "a", "ann"), ("2?", "b", "ann"), ("3?", "a", "bob")]:
        await app.hint(asking(text, user=user), channel)
        await app.drafted(text)
    await app.hint(asking("4?", user="ann"), "a")
    await app.drafted("4?")
    await eventually(lambda: (app.service.begun, app.service.in_flight) == (4, 3))
    app.service.flowing.set()
    sent = [("1?", "ann"), ("2?", "ann"), ("3?", "bob"), ("4?", "ann")]
    outcomes = [await outcome(app, asking(text, user=user)) for text, user in sent]
    assert outcomes == ["miss", "draft", "draft", "draft"]
    assert app.metric("extra_requests_total", kind="draft") == 1


@pytest.mark.parametrize("other", ["Write a title.", "How?"])
async def test_somebody_elses_completion_or_delete_leaves_a_draft_alone(app, other):
    greeting = {"role": "assistant", "content": "Hello."}
    mine, theirs = (
        {"messages": [greeting, *asking(t)["messages"]], "user": "ann"} for t in ("Why?", other)
    )
    await app.hint(mine)
    await app.drafted("Why?")
    await app.withdraw()
    assert [await outcome(app, each) for each in (theirs, mine)] == ["miss", "draft"]


async def test_delete_drops_a_draft(app):
    app.service.flowing.clear()
    for user in ("ann", "bob", "cy"):
        await app.hint(asking(f"{user}?", user=user), "box")
        await app.drafted(f"{user}?")
    await app.withdraw("another box")
    assert (await app.withdraw("box", user="ann")).status_code == 204
    await eventually(lambda: app.service.in_flight == 2)
    await app.withdraw("box")
    await eventually(lambda: not app.service.in_flight)
    assert not app.metric("channels")


async def test_a_hint_that_nothing_follows_is_dropped(app, monkeypatch):
    assert channels.HINT_SECONDS < 60
    monkeypatch.setattr(channels, "HINT_SECONDS", 0.5)
    await app.hint(HINT)
    await app.drafted("why?")
    await eventually(lambda: not app.metric("channels"))
    assert await outcome(app, HINT) == "miss"


@pytest.mark.parametrize(("mode", "fields"), [("off", {}), ("draft", {"store": True})])
async def test_a_hint_is_ignored_in_mode_off_and_if_the_engine_would_store_it(mode, fields):
    async with in_front_of_a_service(mode=mode) as app:
        assert (await app.hint(asking("secret?", **fields))).status_code == 202
        assert not app.metric("channels")
        await outcome(app, asking("why"))
    assert app.service.requests == [asking("why")]


async def test_a_warm_up_is_the_request_for_one_token():
    async with in_front_of_a_service(mode="prefill") as app:
        await app.hint(asking("x" * 2000 + ".", max_completion_tokens=99, top_k=3))
        await eventually(
            lambda: app.service.requests and not app.metric("queue_depth", kind="typing")
        )
        assert await outcome(app, asking("x" * 2000 + ". And?", top_k=3)) == "miss"
    warm_up, _ = app.service.requests
    assert (warm_up["max_completion_tokens"], warm_up["top_k"]) == (1, 3)
    assert not {"max_tokens", "seed", "temperature"} & warm_up.keys()
    assert app.metric("extra_requests_total", kind="warm_up") == 1


@pytest.mark.parametrize("mode", ["prefill", "draft"])
@pytest.mark.parametrize("user", ["ann", "bob"])
async def test_a_completion_never_waits_for_a_hints_request(mode, user):
    async with in_front_of_a_service(mode=mode, backend_slots=1) as app:
        app.service.flowing.clear()
        await app.hint(asking("x " * 200 + "first?", user="ann"))
        await eventually(lambda: app.service.in_flight)
        asked = asyncio.create_task(outcome(app, asking("second", user=user)))
        async with asyncio.timeout(5):  # the WebSocket chat would wait ten seconds for a warm-up
            await eventually(lambda: (app.service.begun, app.service.in_flight) == (2, 1))
        app.service.flowing.set()
        assert await asked == "miss"


async def test_a_draft_does_not_wait_for_a_services_warm_up(app):
    app.service.flowing.clear()
    await app.hint(asking("hi", "Hello. " * 3000, "wh"))
    await eventually(lambda: app.service.in_flight)
    await app.hint(asking("hi", "Hello. " * 3000, "why?"))
    await app.drafted("why?")
    assert [each.get("max_tokens") for each in app.service.requests] == [1, None]


async def test_a_short_prompt_gets_no_warm_up_from_a_service_that_will_get_its_draft(app):
    await app.hint(asking("hi", "Hello.", "wh"))
    await settled()
    await app.hint(asking("hi", "Hello.", "why?"))
    await app.drafted("why?")
    assert {each.get("max_tokens") for each in app.service.requests} == {None}


async def test_a_hinted_request_that_has_not_gone_out_is_sent_as_the_completion_spells_it():
    async with in_front_of_a_service(backend_slots=1) as app:
        app.service.flowing.clear()
        other = asyncio.create_task(outcome(app, asking("other")))
        await eventually(lambda: app.service.requests)
        await app.hint(asking("why?"))
        await eventually(lambda: app.metric("shed_total", reason="load"))
        asked = asyncio.create_task(outcome(app, asking("why?", seed=None)))
        await eventually(lambda: len(app.service.requests) == 2)
        app.service.flowing.set()
        assert await asyncio.gather(other, asked) == ["miss", "miss"]
    assert app.service.requests[1] == asking("why?", seed=None)
    assert app.metric("misses_total", field="not_drafted") == 1


async def test_the_log_says_once_when_the_slots_are_the_limit(caplog):
    async with in_front_of_a_service(backend_slots=1) as app:
        app.service.flowing.clear()
        for text in ("one?", "two?", "three?"):
            await app.hint(asking(text), text)
        await eventually(lambda: app.metric("shed_total", reason="load") > 2)
    assert caplog.text.count("raise --backend-slots") == 1


async def test_a_side_request_leaves_the_only_slot_free_for_drafts():
    async with in_front_of_a_service(backend_slots=1) as app:
        await outcome(app, asking("Write a title for this chat."))
        await app.hint(HINT)
        await app.drafted("why?")
    assert not app.metric("shed_total", reason="load")


async def test_a_service_without_a_cache_shows_its_waste(app):
    for text in ("Why is the sky red?", "Why is the sky blue?"):
        await app.hint(asking(text))
        await app.drafted(text)
        await eventually(lambda: not app.metric("queue_depth", kind="typing"))
    await outcome(app, asking("Why is the sky blue?"))
    assert app.metric("speculative_tokens_total", outcome="wasted") >= 9
    assert app.metric("speculative_tokens_total", outcome="useful") >= 9


@pytest.mark.parametrize("seed", range(3))
async def test_no_reply_is_for_other_text_or_another_user_and_none_is_logged(seed, caplog):
    async def typist(rng, user):
        history = []
        for _ in range(4):
            channel = rng.choice([None, "a", "b"])
            boxes = [box + rng.choice(["", "?"]) for box in random_typing(rng)]
            boxes = rng.choice([boxes, ["2+2?", "2+20?"]])
            for box in boxes:
                await app.hint(asking(*history, f"unsent {box}", user=user), channel)
                await app.hint(asking(*history, box, user=user), channel)
                await asyncio.sleep(rng.choice([0, 0.01, 0.1]))
            if rng.random() < 0.2:
                await app.withdraw(channel)
            text = rng.choice([boxes[0], boxes[-1], boxes[-1]])
            body = asking(*history, text, user=user, stream=rng.random() < 0.1)
            await outcome(app, body)
            history = rng.choice([[], [*history, text, reply_to(body)]])

    caplog.set_level(logging.DEBUG, "earlyfill")
    users = ["ann", "ann", "bob", "cy", None, None]
    async with in_front_of_a_service(draft_requests=50) as app:
        rngs = (random.Random(f"{seed} {n}") for n in range(len(users)))
        await asyncio.gather(*map(typist, rngs, users))
        assert app.metric("completions_total", outcome="draft")
        assert "unsent" not in caplog.text + (await app.http.get("/metrics")).text


async def test_a_miss_whose_first_bytes_hold_no_text_does_not_make_the_engine_seem_fast(app):
    app.service.flowing.clear()
    await app.hint(asking("wh"), "box")
    asked = app.complete(asking("why", stream=True), headers={"X-Earlyfill-Channel": "box"})
    asking_task = asyncio.create_task(asked)
    await eventually(lambda: app.service.in_flight)
    await asyncio.sleep(0.2)
    app.service.flowing.set()
    await asking_task
    assert min(app.server.services.speculator.budget.first_texts) >= 0.2


@pytest.mark.parametrize("stated", [{}, {"stream": False}])
async def test_an_application_that_hints_in_another_form_misses_only_once(app, stated):
    outcomes = []
    for text in ("one?", "two?", "three?"):
        await app.hint(asking(text, **stated))
        await app.drafted(text)
        outcomes.append(await outcome(app, asking(text, stream=True)))
        await outcome(app, asking("Write a title."))
    assert [each == "draft" for each in outcomes] == [False, True, True]
    assert app.metric("misses_total", field="stream") == 1


async def test_a_hint_without_a_form_gets_that_of_the_last_completion(app):
    form = {"stream": True, "stream_options": {"include_usage": True}}
    await outcome(app, asking("one?", **form))
    await app.hint(asking("two?"))
    await app.drafted("two?")
    assert await outcome(app, asking("two?", **form)) == "draft"


async def test_a_history_with_a_photo_is_hinted_and_read_only_once(app, monkeypatch):
    photo, reads = {"type": "image_url", "image_url": {"url": "A" * 1_200_000}}, []
    read = ChatCompletions.read
    monkeypatch.setattr(ChatCompletions, "read", lambda *a: reads.append(1) or read(*a))
    for text in ("w", "wh", "why?"):
        assert (await app.hint(asking([photo], "A cat.", text))).status_code == 202
    await app.drafted("why?")
    assert (len(reads), await outcome(app, asking([photo], "A cat.", "why?"))) == (1, "draft")


async def test_people_who_are_only_present_take_no_slot():
    async with in_front_of_a_service(backend_slots=4) as app:
        for user in map(str, range(100)):
            await app.hint(asking("I was wondering, ", user=user))
        await app.hint(asking("why?"))
        await app.drafted("why?")
        assert await outcome(app, asking("why?")) == "draft"


async def test_an_adopted_drafts_first_text_goes_out_before_the_rest(app, monkeypatch):
    monkeypatch.setattr(proxy, "_PAINT_SECONDS", 3600)
    monkeypatch.setattr(service, "_WORD_SECONDS", 0.01)
    app.service._seconds, body = 0.01, asking("Why?", stream=True)
    await app.hint(body)
    await app.drafted("Why?")
    await eventually(lambda: not app.metric("queue_depth", kind="typing"))
    async with app.http.stream("POST", "/v1/chat/completions", json=body) as answer:
        lines = answer.aiter_lines()
        assert await anext(line async for line in lines if '"This ' in line)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(line async for line in lines if "[DONE]" in line), 0.2)
