"""Warming changes nothing by looking, checks its effect, and stops where it has none."""

import asyncio
import functools
import json
import random

import pytest

from benchmarks.sessions import Session
from earlyfill.proxy.proxy import Post
from earlyfill.wire import CHAT_COMPLETIONS
from earlyfill.wire.interface import Envelope
from tests.support.simulation import ENGINES, Stage, on_a_fake_clock

LITTLE = 60  # tokens: a question, and the template around it


def simulated(test):
    return functools.wraps(test)(lambda **arguments: on_a_fake_clock(test(**arguments)))


@pytest.fixture(autouse=True)
def _own_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def session_on(stage, seconds=10):
    return Session(stage.through, random.Random(0), seconds)


async def computed_after_typing(stage, session, front, chat, text=None):
    await session.type(front, chat, text := text or session.question(), session.typing_seconds)
    before = stage.engine.computed
    await session.ask(front, chat, text)
    return stage.engine.computed - before


def withdraw(stage):
    stage.proxy.withdraw(Post(CHAT_COMPLETIONS, "", {}, Envelope()))


@pytest.mark.parametrize("model", [None, "small"])
@pytest.mark.parametrize("engine", ENGINES)
@simulated
async def test_starting_and_idling_change_nothing_in_the_engine(engine, model):
    stage = Stage(engine, "plain")
    stage.engine.sleep()
    async with stage.through(model=model):
        await asyncio.sleep(600)
    assert (stage.engine.is_sleeping, stage.engine.requests) == (True, [])
    assert not {"/api/chat", "/api/generate"} & set(stage.paths)


@pytest.mark.parametrize("engine", ENGINES[2:])
@simulated
async def test_an_unload_just_after_a_reply_is_not_undone(engine):
    session = session_on(stage := Stage(engine, "plain"))
    async with stage.through() as front:
        await session.ask(front, session.chat(), "Why do otters hold hands?")
        await session.ask(front, [], "Write a title: Why do otters hold hands?", stream=False)
        await asyncio.sleep(0.6)
        await stage.ollama.unload()
        await asyncio.sleep(600)
    assert await stage.answer("/api/ps", {}) == {"models": []}


@pytest.mark.parametrize("engine", ENGINES[:2])
@simulated
async def test_a_sleeping_llama_server_is_known_to_have_lost_its_cache(engine):
    session = session_on(stage := Stage(engine, "plain"))
    async with stage.through(is_launch=True) as front:
        await session.ask(front, chat := session.chat(), session.question())
        await asyncio.sleep(60)
        stage.engine.sleep()
        assert await computed_after_typing(stage, session, front, chat) < LITTLE


@pytest.mark.parametrize("words", [30, 400])
@pytest.mark.parametrize("engine", ENGINES[:2])
@simulated
async def test_a_withdrawn_hint_costs_one_later_request_and_stays_hidden(engine, words):
    async def uncached(guess):
        body = {"model": "small", "messages": [*chat, {"role": "user", "content": guess}]}
        answer = await front.http.post("/v1/chat/completions", json=body | {"max_tokens": 2})
        return json.loads(answer.content)["timings"]["prompt_n"]

    session = session_on(stage := Stage(engine, "plain"))
    async with stage.through(mode="prefill") as front:
        chat, secret = session.chat(share=0.1), f"my pin is {session.text(words)}"
        await session.type(front, chat, secret, 5)
        withdraw(stage)
        before = len(stage.engine.requests)
        for number in range(20):
            await uncached(f"Question {number}")
        assert len(stage.engine.requests) - before == 21
        half = len(secret) // 2
        assert await uncached(secret[:half]) >= min(half // 10, await uncached("my pin is 1"))
        assert (await uncached(f"{secret} or so") == 1) == (words == 400)


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
@pytest.mark.parametrize("engine", ENGINES)
@simulated
async def test_each_paste_in_a_run_of_new_chats_is_warmed(engine, kind):
    session = session_on(stage := Stage(engine, kind), seconds=3)
    async with stage.through() as front:
        for _ in range(4):
            computed = await computed_after_typing(stage, session, front, [], session.text(400))
            assert computed < LITTLE or (engine, kind) == ("Ollama 0.24", "hybrid")


@pytest.mark.parametrize("token", ["<|startoftext|>", "<|unheard_of|>"])
@simulated
async def test_a_second_leading_token_is_avoided_or_else_noticed(token, caplog):
    session = session_on(stage := Stage("current Ollama", "plain", leading_token=token))
    async with stage.through(mode="prefill") as front:
        computed = [
            await computed_after_typing(stage, session, front, session.chat()) for _ in range(3)
        ]
    assert computed[-1] < LITTLE
    is_known = token == "<|startoftext|>"
    assert (computed[0] < LITTLE, "a rendered prefix" in caplog.text) == (is_known, not is_known)


@pytest.mark.parametrize("engine", ["llama-server -np 1", "Ollama 0.24"])
@simulated
async def test_an_engine_that_reuses_nothing_soon_gets_no_warm_ups(engine, caplog):
    session = session_on(stage := Stage(engine, "plain"), seconds=20)
    (slot,), session.sends_hints = stage.engine.slots, False
    usual = slot.roll_back
    slot.roll_back = lambda prompt: usual(prompt if prompt[-2] != "assistant" else ["other"] * 2)
    async with stage.through(is_launch=True) as front:
        await session.ask(front, chat := session.chat(), session.question())
        requests = []
        for _ in range(6):
            await session.ask(front, [], "Write a title.", stream=False)
            before = len(stage.engine.requests)
            await session.say(front, chat)
            requests.append(len(stage.engine.requests) - before)
    assert (requests[0] > 1, requests[-1]) == (True, 1)
    assert "since the next request computed it again" in caplog.text


@pytest.mark.parametrize("delay", [1.5, 5, 14])
@simulated
async def test_a_title_is_held_for_a_message_that_comes_late(delay):
    session, computed = session_on(stage := Stage("Ollama 0.24", "plain", 0.001)), []
    start = session.chat()
    for _ in range(3):
        await stage.ollama.unload()
        async with stage.through(is_launch=True) as front, asyncio.TaskGroup() as tasks:
            await session.type(front, start, "", 10)
            before = stage.engine.computed
            tasks.create_task(
                session.ask(front, [{"role": "system", "content": "Write a title."}], "Hi")
            )
            await asyncio.sleep(delay)
            await session.ask(front, start[:], session.question())
            computed.append(stage.engine.computed - before)
    assert max(computed[1:]) < 2 * LITTLE


@simulated
async def test_a_program_that_waits_for_its_title_is_held_up_once_and_briefly():
    session, waits = session_on(stage := Stage("Ollama 0.24", "plain")), []
    start = session.chat()
    for _ in range(4):
        async with stage.through(is_launch=True) as front:
            await session.type(front, start, "", 10)
            waits.append(
                await session.ask(front, [{"role": "system", "content": "Write a title."}], "Hi")
            )
            await session.ask(front, start[:], session.question())
    assert [round(each) for each in waits[1:]] == [2, 0, 0]


@pytest.mark.parametrize("kind", ["plain", "hybrid", "window"])
@pytest.mark.parametrize("engine", ENGINES)
@simulated
async def test_a_launch_says_why_it_leaves_the_last_session_alone(engine, kind):
    session = session_on(stage := Stage(engine, kind))
    async with stage.through(is_launch=True) as front:
        await session.ask(front, chat := session.chat(), session.text(500))
    async with stage.through(is_launch=True) as front:
        await session.say(front, chat)
    assert len(stage.engine.requests) == 2
    assert "since the engine still had it" in stage.launch.summary()


@pytest.mark.parametrize("kind", ["hybrid", "window"])
@pytest.mark.parametrize("engine", [*ENGINES[:2], "current Ollama"])
@simulated
async def test_a_new_chat_is_warmed_where_the_last_one_left_no_checkpoint(engine, kind):
    session = session_on(stage := Stage(engine, kind))
    async with stage.through() as front:
        start = session.chat()
        await session.ask(front, start[:], session.text(1800))
        assert await computed_after_typing(stage, session, front, start) < LITTLE


@pytest.mark.parametrize("opened", ["a new chat", "an edit"])
@pytest.mark.parametrize("kind", ["plain", "hybrid", "window"])
@pytest.mark.parametrize("engine", ENGINES)
@simulated
async def test_a_box_that_is_opened_and_left_costs_the_chat_nothing(engine, kind, opened):
    async def last_turn(way):
        session = Session(way, random.Random(0), 2)
        async with way() as front:
            chat = session.chat()
            for text in (session.question(), session.question(), session.text(1200)):
                await session.ask(front, chat, text)
            await session.type(
                front,
                *((chat[:3], chat[3]["content"]) if opened == "an edit" else (chat[:1], "")),
                3,
            )
            return await session.ask(front, chat, session.question())

    alone, through = [
        await last_turn(getattr(Stage(engine, kind), way)) for way in ("directly", "through")
    ]
    assert through <= alone + 0.1


@pytest.mark.parametrize("engine", ENGINES)
@simulated
async def test_a_clock_at_the_start_of_the_system_prompt_soon_stops_the_warm_ups(engine):
    session, computed = session_on(stage := Stage(engine, "plain")), []
    text = session.text(2000)
    async with stage.through() as front:
        for minute in range(4):
            hinted, sent = (
                [{"role": "system", "content": f"12:0{minute}:{s} {text}"}] for s in (10, 20)
            )
            before = stage.engine.computed
            await session.type(front, hinted, question := session.question(), 10)
            await session.ask(front, sent, question)
            withdraw(stage)
            computed.append(stage.engine.computed - before)
    assert computed[0] > 4000 > 2100 > computed[-1]


@pytest.mark.parametrize("engine", ENGINES)
@simulated
async def test_a_restart_in_front_of_a_warm_engine_pauses_nothing(engine, caplog):
    session = session_on(stage := Stage(engine, "plain"))
    chat = session.chat()
    for _ in range(3):
        async with stage.through() as front:
            for _ in range(3):
                await session.say(front, chat)
    assert max(session.waits) < 0.3
    assert "WARNING" not in caplog.text


@simulated
async def test_an_answer_of_an_unknown_shape_is_not_asked_for_without_end():
    async def answer(path, body):
        return {"timings": {}} if path == "/completion" else await usual(path, body)

    session = session_on(stage := Stage("llama-server", "plain"))
    usual, stage.engine.answer = stage.engine.answer, answer
    async with stage.through() as front:
        await session.type(front, [], session.text(400), 1)
        await asyncio.sleep(45)
    assert 0 < stage.paths.count("/completion") < 3
