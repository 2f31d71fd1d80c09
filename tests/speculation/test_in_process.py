"""`earlyfill.Speculator`, as an application with its own server uses it."""

import asyncio
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import pytest

from benchmarks.clock import run_on_fake_clock
from earlyfill import EarlyfillError, Ending, Finish, Settings, Speculator, Text
from tests.support.servers import eventually
from tests.support.stand_in import stand_in

HISTORY = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Hello."}]
EVENTS = [{"step": 1}, "<think>", "a", None, b"bytes", Text("b"), Finish("length"), object()]


def in_process(agent, scenario, **settings):
    async def run():
        async with Speculator(Settings(**{"mode": "draft", **settings}), backend=agent) as ours:
            return await scenario(ours)

    return run_on_fake_clock(run())


async def agent(request):
    await asyncio.sleep(1)
    await request.submitted()
    request.state.append([each.text for each in request.messages])
    for event in EVENTS:
        yield event


@pytest.mark.parametrize(
    ("sent", "history", "wait"), [("Why?", HISTORY, 0), ("How?", HISTORY, 1), ("Why?", [], 1)]
)
def test_events_come_untouched_and_the_side_effect_runs_once(sent, history, wait):
    async def scenario(speculator):
        box, now = speculator.box(state=effects), asyncio.get_running_loop().time
        for text in ("Who?", "Wh", "Why?"):
            box.update(text, history=HISTORY)
            await asyncio.sleep(1.8)
        clicked = now()
        return [(now() - clicked, each) async for each in box.submit(sent, history=history)]

    effects = []
    waits, events = zip(*in_process(agent, scenario), strict=True)
    assert all(a is b for a, b in zip(events, EVENTS, strict=True))
    assert waits[0] == pytest.approx(wait)
    assert effects == [[*(each["content"] for each in history), sent]]


@pytest.mark.parametrize("ending", ["clear", "empty", "close", "exit", "a minute"])
def test_a_draft_that_is_never_sent_is_cancelled(ending):
    states = []

    async def waiting(request):
        states.append("running")
        try:
            await request.submitted()
            yield "Done."
        finally:
            states.append("stopped")

    async def scenario():
        async with Speculator(Settings(mode="draft"), backend=waiting) as speculator:
            (box := speculator.box()).update("Why?")
            await asyncio.sleep(61 if ending == "a minute" else 1)
            endings = {"clear": box.clear, "close": box.close, "empty": lambda: box.update("")}
            endings.get(ending, str)()
            await asyncio.sleep(0.01)
            assert (states == ["running"]) == (ending == "exit")
        await asyncio.sleep(0.01)

    run_on_fake_clock(scenario())
    assert states == ["running", "stopped"]


def test_the_agents_own_exception_reaches_the_caller():
    async def failing(request):
        yield "One"
        await request.submitted()
        raise KeyError("order")

    async def scenario(speculator):
        (box := speculator.box()).update("Why?")
        await asyncio.sleep(1)
        async with aclosing(box.submit("Why?")) as events:
            assert await anext(events) == "One"
            with pytest.raises(KeyError, match="order"):
                await anext(events)

    in_process(failing, scenario)


def test_an_agent_sees_no_unsent_text_until_a_mode_is_set():
    async def scenario():
        async with Speculator(backend=recording) as speculator:
            (box := speculator.box()).update("Secret?")
            await asyncio.sleep(5)
            return [each async for each in box.submit("Why?")]

    async def recording(request):
        seen.append(request.messages[-1].text)
        yield "Yes."

    seen = []
    assert (run_on_fake_clock(scenario()), seen) == (["Yes."], ["Why?"])


def test_a_history_of_another_shape_is_refused_with_advice():
    with pytest.raises(EarlyfillError, match="role"):
        Speculator(backend=agent).box().update("Why?", history=["hi"])


async def test_without_a_function_the_settings_name_an_engine():
    async with stand_in() as engine:
        settings = Settings(backend="sglang", backend_url=[engine.url], system="Be brief.")
        async with Speculator(settings) as speculator:
            (box := speculator.box()).update("The capital of France?", history=HISTORY)
            await eventually(lambda: "The capital of France?" in engine.texts())
            *texts, finish = [
                e async for e in box.submit("The capital of France?", history=HISTORY)
            ]
    assert "".join(each.text for each in texts).startswith("Paris")
    assert (finish.usage.adoption, len(engine.requests[-1]["messages"])) == ("whole", 4)


async def test_typing_during_a_reply_of_the_embedded_engine_does_not_disturb_it(tiny, reference):
    async with Speculator(Settings(model=tiny, max_tokens=12, device="cpu")) as speculator:
        box, reply = speculator.box(), ""
        async for event in box.submit("what is?"):
            reply += getattr(event, "text", "")
            box.update(f"why {reply}?")
            box.clear()
    assert reply == reference.reply("what is?", max_tokens=12)


def test_it_imports_no_torch_and_writes_no_file(tmp_path):
    script = """
import asyncio, sys, earlyfill
async def agent(request):
    yield 1
async def main():
    async with earlyfill.Speculator(backend=agent) as speculator:
        assert [each async for each in speculator.box().submit("why")] == [1]
asyncio.run(main())
assert not {"torch", "transformers", "numba"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_livekit_agent_drafts_from_partial_transcripts():
    script = Path(__file__).parents[2] / "examples" / "livekit" / "voice_agent.py"
    ended = subprocess.run([sys.executable, script], check=True, capture_output=True, text=True)
    first, second, asked = ended.stdout.splitlines()
    assert first.startswith("Question 1 was: what is the capital of france (")
    assert second.startswith("Question 2 was: and of spain (")
    assert (asked.count("capital of france'"), asked.count("of spain'")) == (1, 1)


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_on_a_busy_loop_only_pauses_are_planned_for_and_clicks_still_wait_nothing(
    share, monkeypatch
):
    async def predictor(_request, typing):
        asked.append(typing.text)
        return [Ending("", 0.5)] * typing.text.endswith("sky")

    async def typist(speculator):
        box, now = speculator.box(state=[]), asyncio.get_running_loop().time
        for length in range(1, len(text) + 1):
            await asyncio.sleep(0.16)
            box.update(text[:length])
        await asyncio.sleep(1.8)
        clicked = now()
        return min([now() - clicked async for _ in box.submit(text)])

    async def scenario():
        monkeypatch.setattr("time.thread_time", lambda: share * asyncio.get_running_loop().time())
        async with Speculator(Settings(mode="draft"), backend=agent, predictor=predictor) as ours:
            return await asyncio.gather(*(typist(ours) for _ in range(40)))

    asked, text = [], "tell me about the colour of the sky"
    assert run_on_fake_clock(scenario()) == [0] * 40
    assert (len(asked) < 40 * len(text) / 4) == (share > 0.5)


def test_a_slow_reader_is_no_silent_agent_and_a_closed_box_runs_nothing():
    async def talkative(request):
        runs.append(request.messages[-1].text)
        for _ in range(5):
            yield "x" * 40_000

    async def scenario(speculator):
        box, count = speculator.box(), 0
        async for _ in box.submit("Why?"):
            count += await asyncio.sleep(5, 1)
        box.close()
        box.update("How?")
        return await asyncio.sleep(5, count)

    runs = []
    assert (in_process(talkative, scenario, backend_timeout=1), runs) == (5, ["Why?"])
