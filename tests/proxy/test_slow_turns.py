"""Each slow turn is given its true cause, on real engines. Here a turn is slow after a moment."""

import asyncio
import json
import logging
import random
from contextlib import ExitStack, asynccontextmanager

import pytest

from benchmarks.cache_models import write_model
from benchmarks.llama_server import TOOLS_TEMPLATE, start_llama_server
from benchmarks.loopback import free_port
from benchmarks.ollama import start_ollama
from benchmarks.service import Service
from earlyfill.backends.fingerprint import Fingerprint
from earlyfill.backends.http.held import Early, Held, Lease
from earlyfill.backends.http.savings import carry_over
from earlyfill.backends.interface import EngineWork
from earlyfill.core import Usage
from earlyfill.proxy import explainer
from earlyfill.proxy.causes import Earlier, Evidence, cause_of
from earlyfill.proxy.outline import Outline
from earlyfill.text import filler
from earlyfill.wire import CHAT_COMPLETIONS, MESSAGES
from earlyfill.wire.interface import Envelope
from tests.support.application import application, asking, in_front_of_a_service, said
from tests.support.programs import find_program
from tests.support.servers import eventually, serve, settled


def text(words, seed):
    return filler(words, random.Random(seed))


LINES = [text(100, n) for n in range(12)]


def chat(*texts, lines=LINES, tool="Look.", **fields):
    tools = [
        {"name": name, "description": f"{about} {text(99, name)}"}
        for name, about in (("read", "Read."), ("look", tool))
    ]
    body = asking(
        *texts,
        **{"stream": True, "max_tokens": 2, "stream_options": {"include_usage": True}, **fields},
    )
    body["messages"].insert(0, {"role": "system", "content": "\n".join(lines)})
    return body | {"tools": [{"type": "function", "function": each} for each in tools]}


@pytest.fixture(autouse=True)
def _every_turn_is_slow(monkeypatch):
    monkeypatch.setattr(explainer, "SLOW_SECONDS", 0)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {kind: write_model(kind, folder, layers=6, heads=2) for kind in ("plain", "hybrid")}


async def last_turn(app):
    return (await app.http.get("/status.json")).json()["slow_turns"][-1]


async def cause(app, body):
    said(await app.complete(body))
    turn = await last_turn(app)
    return turn["cause"], turn["where"]


@asynccontextmanager
async def in_front_of_llama(gguf, *flags, **settings):
    find_program("llama-server")
    port, flags = free_port(), ("-t", "1", "-c", "8192", "-np", "1", "--cache-ram", "0", *flags)
    with ExitStack() as stack:

        def restart():
            stack.close()
            stack.enter_context(
                start_llama_server(gguf, "--chat-template", TOOLS_TEMPLATE, *flags, port=port)
            )

        restart()
        settings |= {"backend": "llama-server", "backend_url": [f"http://127.0.0.1:{port}"]}
        async with application(serve(None, api=True, **settings)) as app:
            app.restart = restart
            yield app


async def test_each_cause_is_named_on_llama_server(models, caplog):
    caplog.set_level(logging.INFO, "earlyfill")
    async with in_front_of_llama(models["plain"], mode="off") as app:
        turns = ["Why do otters float?", " the the", text(400, "paste")]
        assert await cause(app, chat(turns[0])) == ("new_text", None)
        assert await cause(app, chat(*turns)) == ("new_text", None)
        lines = [*LINES[:2], "It is noon.", *LINES[3:]]
        turns += [" the the", "And?"]
        assert await cause(app, chat(*turns, lines=lines)) == ("system_changed", "line 3 of 12")
        turn = await last_turn(app)
        assert turn["prompt_tokens"] - 260 < turn["computed_tokens"] < turn["prompt_tokens"] - 190
        turns += [" the the", "So?"]
        options = {"lines": lines, "tool": "Only look."}
        assert await cause(app, chat(*turns, **options)) == ("tools_changed", "the tool look")
        turns = [turns[0], "Shortened.", *turns[2:], " the the", "Yes?"]
        assert await cause(app, chat(*turns, **options)) == ("history_changed", "message 2 of 9")
        await app.complete(asking("Write a title.", max_tokens=2))
        turns += [" the the", "No?"]
        assert await cause(app, chat(*turns, **options)) == ("displaced", None)
        await asyncio.to_thread(app.restart)
        turns += [" the the", "Well?"]
        assert await cause(app, chat(*turns, **options)) == ("unloaded", None)
        long = asyncio.create_task(app.complete(asking(text(4000, "long"), max_tokens=2)))
        await eventually(lambda: app.metric("queue_depth", kind="reply"))
        await asyncio.sleep(0.4)  # or a short request overtakes it while the engine tokenizes
        assert await cause(app, asking("Hi", max_tokens=2, stream=True)) == ("queued", None)
        await long
        shown = "".join(
            [(await app.http.get(each)).text for each in ("/status", "/status.json", "/metrics")]
        )
        assert app.metric("slow_turns_total", cause="system_changed") == 1
    assert "computed again, because the system prompt changed at line 3 of 12. Move" in caplog.text
    assert not any(each in shown + caplog.text for each in ("otters", "noon", LINES[0][:20]))


async def test_a_hybrid_that_cannot_go_back_has_no_checkpoint(models):
    async with in_front_of_llama(models["hybrid"], "--ctx-checkpoints", "0", mode="off") as app:
        await cause(app, chat("Why?"))
        assert await cause(app, chat("How?")) == ("no_checkpoint", None)


async def test_causes_are_named_on_an_ollama_that_counts_nothing(models):
    find_program("ollama")
    with start_ollama(OLLAMA_CONTEXT_LENGTH="4096") as ollama:
        ollama.add("small", models["plain"])
        serving = serve(None, api=True, backend="ollama", backend_url=[ollama.url], mode="off")
        async with application(serving) as app:

            async def next_cause(**options):
                turns.extend([" the the", "And?"])
                return (await cause(app, chat(*turns, **options) | {"tools": None}))[0]

            turns, lines = ["Why?"], ["It is noon.", *LINES]
            assert await next_cause() == "new_text"
            assert await next_cause() == "unknown"
            assert await next_cause(lines=lines) == "system_changed"
            await app.complete(asking("Write a title.", max_tokens=2))
            assert await next_cause(lines=lines) == "displaced"
            await asyncio.to_thread(ollama.unload, "small")
            assert await next_cause(lines=lines) == "unloaded"
            turn = await last_turn(app)
    assert (turn["computed_tokens"], "keep_alive" in turn["cure"]) == (None, True)


async def test_a_slow_service_is_no_known_cause_and_a_quick_turn_is_not_listed(monkeypatch):
    async with in_front_of_a_service(Service(0.1)) as app:
        assert await cause(app, asking("Why?", stream=True)) == ("unknown", None)
        monkeypatch.setattr(explainer, "SLOW_SECONDS", 60)
        await app.complete(asking("How?"))
        await settled()
        assert len((await app.http.get("/status.json")).json()["slow_turns"]) == 1


def outline(body, wire=CHAT_COMPLETIONS):
    return Outline.of(wire.read(json.loads(json.dumps(body)), Envelope(), 0))


def judged(before, after, **seen):
    ours, theirs = outline(after), outline(before)
    earlier = Earlier(theirs, 0, ours.goes_on_from(theirs), True)
    return cause_of(
        Evidence(ours, earlier, EngineWork(), 99, 9, 0, None, None, None)._replace(**seen)
    )


def test_what_the_evidence_leaves_open_is_unknown():
    first, long = chat("Why?"), [text(900, n) for n in range(4)]
    counts = {"prompt_tokens": 1500, "computed_tokens": 1500}
    for before, after, seen in (
        (first, chat("How?"), counts | {"has_slots": False}),
        (first, chat("How?"), {"prefill": 0.1}),
        (first, chat(long[0]), {"reply_tokens": 900}),
        (first, chat(long[0]), {"is_whole": False}),
        (chat(*long[:3]), chat(*long, "So?", lines=["Plan."], tool="Other."), {}),
    ):
        assert judged(before, after, **seen) == ("unknown", None)
    one, other = (chat("Hi", lines=each) | {"tools": None} for each in (LINES[:6], LINES[6:]))
    assert judged(one, other)[0] == "new_text"


@pytest.mark.parametrize(("seconds", "saved"), [(0.1, 40), (40, 0), (0, 0)])
def test_with_no_count_only_a_short_time_shows_a_saving(seconds, saved):
    def held(*texts, **fields):
        request = CHAT_COMPLETIONS.read(chat(*texts), Envelope(), 0)
        return Held(Fingerprint.of(request), "sent", Lease(), 0, **fields)

    warmed, sent = held("", seconds=40, early=Early(0, 1500, 40)), held("Why?")
    carry_over(warmed, sent, Usage(), seconds, is_early=False)
    assert sent.early.seconds == pytest.approx(saved, abs=0.1)


def test_a_history_changes_if_it_is_trimmed_or_loses_its_thinking():
    turns = [text(300, n) for n in range(7)]
    assert judged(chat(*turns[:5]), chat(*turns[2:6], "So?")) == (
        "history_changed",
        "message 1 of 5",
    )
    thinking = chat(*turns[:5])
    thinking["messages"][2]["reasoning_content"] = "Hm."
    assert judged(thinking, chat(*turns[:6], "So?")) == ("history_changed", "message 2 of 7")


def test_another_chat_or_a_subagent_is_no_change():
    parent = chat("Why?", "So.", "And?")
    assert judged(parent, chat("How?", lines=["It is noon.", *LINES]))[0] == "new_text"
    assert (
        judged(parent, chat("Why?", "So.", "Sum up.", lines=[text(900, "other")], tool="Other."))[0]
        == "new_text"
    )


def test_a_mark_for_a_services_cache_is_no_change():
    def body(*marked):
        blocks = [{"type": "tool_result", "content": "Found."}, {"type": "text", "text": "Why?"}]
        turns = [
            {
                "role": "user",
                "content": [
                    each | ({"cache_control": {"type": "ephemeral"}} if at in marked else {})
                ],
            }
            for at, each in enumerate(blocks)
        ]
        return {"system": "Help.", "messages": turns}

    assert outline(body(0), MESSAGES) == outline(body(1), MESSAGES)
