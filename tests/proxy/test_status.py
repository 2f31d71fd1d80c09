"""The holdout gets no early work, and /status and the metrics tell the truth about the rest."""

import asyncio
import logging
import random
import re

import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route

from benchmarks.service import Service
from earlyfill.comparison import quantile
from tests.support.application import application, asking, in_front_of_a_service, said
from tests.support.one_slot import in_front_of_one_slot
from tests.support.servers import ask, eventually, serve_function, settled
from tests.support.visitor import visitor

SYSTEM = {"role": "system", "content": "Be kind to otters. " * 99}


async def status(app, **options):
    return re.sub(r"<[^>]+>", " ", (await app.http.get("/status", **options)).text)


async def test_a_conversation_is_held_out_whole_and_none_of_its_typing_is_sent():
    random.seed(0)
    async with in_front_of_a_service(holdout=0.5, draft_requests=9) as app:
        groups = {}
        for name in map(str, range(16)):
            turns, outcomes = [], set()
            for _ in range(3):
                turns.append(f"Question {len(turns)} of {name}?")
                await app.hint(body := asking(*turns, stream=True))
                await settled()
                outcomes.add(
                    (answer := await app.complete(body)).headers["x-earlyfill"] == "holdout"
                )
                turns.append(said(answer))
            (groups[name],) = outcomes
        early = {each.rstrip("?").split()[-1] for each in app.drafts()}
        assert 3 < sum(groups.values()) < 13
        assert early
        assert not any(groups[name] for name in early)


async def test_the_holdout_gets_no_prefix_warmed_either():
    async with in_front_of_one_slot(holdout=1) as app, visitor(app) as page:
        body = asking("Why?", stream=True)
        await app.complete(body | {"messages": [SYSTEM, *body["messages"]]})
        await app.complete(asking("Write a title for: Why?"))
        await page.report("focus")
        await asyncio.sleep(1)
        assert not any(each.is_warm_up for each in app.service.work)


async def test_our_own_chat_holds_out_by_conversation():
    async def agent(_):
        yield "Yes."

    async with application(serve_function(agent, holdout=0.5)) as app:
        modes = []
        for _ in range(40):
            async with app.server.connect() as chat:
                await ask(chat, "Why?")
            async with app.server.connect(session=chat.ready.session) as again:
                modes.append(chat.ready.mode)
                assert again.ready.mode == chat.ready.mode
        assert set(modes) == {"off", "draft"}
        assert f"Messages  {modes.count('draft')}  {modes.count('off')} " in await status(app)


async def test_a_wait_ends_at_the_first_text_and_not_at_the_headers():
    async with in_front_of_a_service(Service(0.3), holdout=1) as app:
        await app.complete(asking("Why?", stream=True))
        (wait,) = app.server.services.metrics.comparison.held_out.waits
    assert wait >= 0.29  # on any machine


@pytest.mark.parametrize(
    ("count", "saved", "verdict"),
    [
        (200, 0.6, r"saves (59\d|60\d) ms of the median"),
        (200, 0, "No saving can be told"),
        (200, -0.1, r"(9\d|10\d) ms longer with earlyfill"),
        (19, 0.6, "too few messages"),
    ],
)
async def test_the_page_says_what_the_waits_show(count, saved, verdict):
    rng = random.Random(1)
    async with in_front_of_a_service(holdout=0.5) as app:
        comparison = app.server.services.metrics.comparison
        for is_out in (False, True) * count:
            wait = rng.gauss(0.7, 0.02) - saved * (not is_out)
            comparison.add(wait, is_held_out=is_out, was_early=not is_out)
        assert re.search(verdict, await status(app))


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_an_interval_holds_the_true_difference_95_times_of_100(share):
    rng, held = random.Random(0), 0
    for _ in range(400):
        a, b = (sorted(rng.lognormvariate(0, 1) + each for _ in range(80)) for each in (3, 0))
        difference = quantile(a, share).minus(quantile(b, share))
        held += difference.low <= 3 <= difference.high
    assert 375 <= held < 400


async def test_only_typed_messages_miss_and_each_completion_is_logged_without_text(caplog):
    caplog.set_level(logging.INFO, "earlyfill")
    async with in_front_of_a_service(metrics_key="sesame") as app:
        await app.hint(asking("A stranger's first", "Yes.", "And?", stream=True), "theirs")
        await app.complete(body := asking("Why do otters hold hands?", stream=True))
        await app.complete(asking("Write a title for: Why do otters hold hands?"))
        body["messages"] += [{"role": "assistant", "content": ""}, {"role": "tool", "content": "."}]
        await app.complete(body)
        counts = [app.metric("completions_total", outcome=o) for o in ("miss", "side", "tool")]
        assert counts == [1, 1, 1]
        assert (await app.http.get("/status")).status_code == 401
        page = await status(app, auth=("anyone", "sesame"))
    assert "0 of 1 messages" in page
    assert "earlyfill saw no typing: 1 of 1 misses" in page
    logged = [vars(each) for each in caplog.records if each.message == "Finished a completion"]
    assert [each["kind"] for each in logged] == ["message", "side", "tool"]
    assert "otters" not in f"{logged} {page}"


@pytest.mark.parametrize(
    ("mode", "fields", "reason"),
    [("draft", {"store": True}, "not_safe"), ("prefill", {}, "mode"), ("off", {}, "mode")],
)
async def test_a_miss_is_not_blamed_on_a_hint_that_was_right(mode, fields, reason):
    async with in_front_of_a_service(mode=mode) as app:
        await app.hint(body := asking("Why?", **fields))
        await app.complete(body)
        assert app.metric("misses_total", field=reason) == 1


async def test_a_page_that_is_not_tied_yet_has_reasons_of_its_own():
    async with in_front_of_a_service() as app, visitor(app) as page:
        for text in ("hi", "Why do otters hold hands?"):
            await page.say(text)
        await eventually(lambda: app.metric("misses_total", field="unproved"))
        assert app.metric("misses_total", field="new_chat") == 1


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_a_draft_that_is_adopted_before_its_first_token_wastes_nothing(is_streamed):
    async with in_front_of_a_service(Service(0.5)) as app:
        await app.hint(body := asking("Why do otters hold hands?", stream=is_streamed))
        await app.drafted("Why do otters hold hands?")
        assert (await app.complete(body)).headers["x-earlyfill"] == "draft"
        await settled()
        assert app.metric("speculative_tokens_total", outcome="wasted") == 0


class Failing(Service):
    async def answer(self, body):
        return JSONResponse({"error": {"message": "no"}}, 500)


async def figures(app):
    return (await app.http.get("/status.json")).json()


async def test_a_fresh_server_and_a_failing_service_are_not_said_to_work():
    async with in_front_of_a_service(Failing(), metrics_key="sesame") as app:
        assert (await app.http.get("/status.json")).status_code == 401
        app.http.auth = "anyone", "sesame"
        assert "too early to say" in await status(app)
        for text in ("Why do otters float?", "Why do beavers build?"):
            await app.hint(body := asking(text))
            await settled()
            await app.complete(body)
        assert "No. Each of the last 2 messages has failed, with status 500" in await status(app)
        assert ((await figures(app))["is_working"], (await figures(app))["misses"]) == (False, [])


async def test_a_draft_that_missed_on_a_service_with_no_cache_is_no_gain_and_its_cost_shows():
    async with in_front_of_a_service(draft_requests=9) as app:
        for animals, passage, fields in (("otters", "", {"top_p": 0.5}), ("bees", "Facts. ", {})):
            typed = f"Why do {animals} dance? {'Tell me. ' * 40}Really?"
            await app.hint(asking(typed))
            await settled()
            answer = await app.complete(asking(passage + typed) | fields)
            assert answer.headers["x-earlyfill"] == "miss"
        told, page = await figures(app), await status(app)
        early = [each for each in app.service.requests if each.get("store") is False]
    assert told["verdict"].startswith("No. 0 of 2 messages")
    assert {each["field"] for each in told["misses"]} == {"top_p", "messages.last"}
    assert ("the field top_p" in page, "wasn't the text" in page, "`" in page) == (
        True,
        True,
        False,
    )
    assert told["cost"]["extra_requests"] == len(early) > 1
    assert told["cost"]["unused_tokens"] >= len(early) * len(typed.split())


async def test_conversations_that_open_alike_keep_their_group():
    random.seed(1)
    async with in_front_of_a_service(holdout=0.5) as app:

        async def is_held_out(*texts):
            await app.hint(asking(*texts[:-1], texts[-1][:1]))
            await app.hint(body := asking(*texts))
            return (await app.complete(body)).headers["x-earlyfill"] == "holdout"

        openings = [f"Hello {n % 4}" for n in range(20)]
        first = [await is_held_out(each) for each in openings]
        assert [
            await is_held_out(each, "Yes.", f"And {n}?") for n, each in enumerate(openings)
        ] == first


async def test_a_conversation_that_the_service_keeps_keeps_its_group():
    class Keeping(Service):
        def routes(self):
            async def respond(_):
                self.begun += 1
                return JSONResponse({"id": f"r{self.begun}", "status": "completed", "output": []})

            return [*super().routes(), Route("/v1/responses", respond, methods=["POST"])]

    random.seed(0)
    async with in_front_of_a_service(Keeping(), holdout=0.5) as app:
        groups = []
        for n in range(12):
            outcomes, last = set(), {}
            for turn in range(3):
                answer = await app.http.post("/v1/responses", json={"input": f"{n} {turn}"} | last)
                outcomes.add(answer.headers["x-earlyfill"] == "holdout")
                last = {"previous_response_id": answer.json()["id"]}
            groups.append(outcomes)
    assert {frozenset(each) for each in groups} == {frozenset([True]), frozenset([False])}
