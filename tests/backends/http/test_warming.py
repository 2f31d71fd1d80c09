import asyncio
import subprocess
import sys

import pytest
from click.testing import CliRunner

from earlyfill.cli import main
from tests.support.servers import SECRET, ask, eventually, serve, settled, token


def in_front_of(engine, backend="sglang", **settings):
    return serve("stand-in", backend=backend, backend_url=[engine.url], max_tokens=60, **settings)


async def test_a_paste_is_warmed_in_pieces_with_one_request_in_flight(engine):
    engine.context = 4096
    async with in_front_of(engine) as server, server.connect(mode="prefill") as chat:
        engine.requests.clear()
        for length in range(1600, 1620):
            await chat.input("x" * length + ".")
        await eventually(lambda: chat.status.prefilled_chars == 1620)
        done = await ask(chat, "x" * 1619 + ".")
    *warm_ups, _ = engine.requests
    assert 2 < len(warm_ups) < 10
    assert len(engine.texts()[0]) < 500
    assert engine.most_in_flight == 1
    assert {each["max_tokens"] for each in warm_ups} == {1}
    assert done.stats.reused_tokens == done.stats.prompt_tokens - 1


async def test_a_warm_up_that_fills_no_block_is_skipped(engine):
    engine.block = 64
    async with in_front_of(engine) as server, server.connect(mode="prefill") as chat:
        engine.requests.clear()
        await chat.input("Too short to help.")
        await (await chat._socket.ping())
        await settled()
        await chat.input("x" * 300 + ".")
        await eventually(lambda: chat.status.prefilled_chars)
    assert all(text.startswith("x") for text in engine.texts())


async def test_a_stale_draft_is_aborted_and_none_of_it_is_sent(engine):
    async with in_front_of(engine) as server, server.connect() as chat:
        expected = (await ask(chat, "2+20?")).text
        await chat.delete()
        engine.flowing.clear()
        await chat.input("2+2?")
        await eventually(lambda: "2+2?" in engine.texts())
        draft = engine.requests[-1]
        reply = await chat.submit("2+20?")
        await eventually(lambda: engine.aborted == [draft["rid"]])
        engine.flowing.set()
        assert (await reply.done()).text == expected


async def test_a_disconnect_aborts_the_draft(engine):
    async with in_front_of(engine) as server:
        engine.flowing.clear()
        async with server.connect() as chat:
            await chat.input("why?")
            await eventually(lambda: engine.in_flight)
        await eventually(lambda: not engine.in_flight)


async def test_nobody_speculates_when_typists_outnumber_the_slots(engine):
    async with (
        in_front_of(engine, "llama-server", backend_slots=1) as server,
        server.connect() as one,
        server.connect() as two,
    ):
        engine.flowing.clear()
        await one.input("first?")
        await eventually(lambda: engine.in_flight)
        await two.input("second?")
        await eventually(lambda: server.metric("shed_total", reason="load"))
        assert "second?" not in engine.texts()
        reply = await two.submit("second?")
        await eventually(lambda: server.metric("shed_total", reason="submit"))
        engine.flowing.set()
        await reply.done()
        assert (await ask(one, "first?")).stats.adoption == "none"


async def test_a_conversation_that_was_left_frees_its_slot_at_once(engine):
    async with in_front_of(engine, "llama-server", backend_slots=1) as server:
        async with server.connect() as chat:
            await ask(chat, "first?")
        await eventually(lambda: not server.metric("connections"))
        async with server.connect() as chat:
            await chat.input("second?")
            await eventually(lambda: chat.status.drafted_tokens)
    assert not server.metric("shed_total", reason="load")


async def test_each_conversation_keeps_a_slot_of_its_own(engine):
    async with (
        in_front_of(engine, "llama-server") as server,
        server.connect(mode="prefill") as one,
        server.connect(mode="prefill") as two,
    ):
        engine.requests.clear()
        for chat, text in ((one, "first?"), (two, "second?")):
            await chat.input(text)
            await eventually(lambda chat=chat: chat.status.prefilled_chars)
        await ask(two, "second?")
        await ask(one, "first?")
    assert [each["id_slot"] for each in engine.requests] in ([0, 1, 1, 0], [1, 0, 0, 1])


@pytest.mark.parametrize(
    "typed", [None, "my pin is ", "my pin is 99999999999999999999 ", "my pin?"]
)
async def test_reuse_never_tells_of_another_users_text(engine, typed):
    async def reuse(guess):
        async with server.connect(mode="prefill") as chat:
            if typed:
                await chat.input(typed)
                await eventually(lambda: chat.status.prefilled_chars)
            stats = (await ask(chat, f"my pin is {guess} ")).stats
            await chat.delete()
            return stats.reused_tokens, stats.speculative_tokens, stats.wasted_tokens

    async with in_front_of(engine, "llama-server", system="Be brief.") as server:
        await reuse("1234")
        right, wrong = await reuse("1234"), await reuse("5678")
    assert right == wrong
    assert right[0] > len("Be brief.")


@pytest.mark.parametrize("backend", ["sglang", "vllm"])
async def test_each_user_has_a_cache_salt(engine, backend):
    async with in_front_of(
        engine, backend, auth_secret=SECRET, backend_options={"top_k": 5}
    ) as server:
        for user in ("ann", "ann", "bob"):
            async with server.connect(token=token(user)) as chat:
                await ask(chat, "why")
    ann, again, bob = (each["cache_salt"] for each in engine.requests[-3:])
    assert ann == again != bob
    assert engine.requests[-1]["top_k"] == 5


async def test_a_hosted_service_gets_no_typing_unless_the_operator_says_so(engine):
    async with in_front_of(engine, "openai") as server, server.raw(mode="draft") as wire:
        await wire.send("input", text="secret?")
        await wire.turn("1", "why")
    assert (wire.ready["mode"], engine.texts()) == ("off", ["why"])


@pytest.mark.parametrize(
    ("caches", "status", "said"),
    [(True, 0, "shortens the wait"), (False, 1, "--disable-radix-cache")],
)
async def test_the_doctor_tells_whether_warming_helps(engine, caches, status, said):
    engine.caches, engine.context = caches, 4096
    flags = ["doctor", "--backend=sglang", f"--backend-url={engine.url}"]
    result = await asyncio.to_thread(CliRunner().invoke, main, flags)
    assert result.exit_code == status
    assert said in result.stdout
    assert "Identical replies aren't promised" in result.stdout


def test_torch_is_never_imported():
    script = """
import sys, earlyfill, earlyfill.cli
earlyfill.create_app(earlyfill.Settings(backend="vllm", backend_url=["http://127.0.0.1:9"]))
assert not {"torch", "transformers", "numba"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)


async def test_an_engines_reasoning_is_drafted_and_kept_apart(engine):
    async with in_front_of(engine) as server, server.connect() as chat:
        engine.thought = "Let me think"
        await chat.input("why?")
        await eventually(lambda: chat.status.drafted_tokens)
        reply = await chat.submit("why?")
        done = await reply.done()
    assert (reply.reasoning, done.text[:5], done.stats.adoption) == (
        "Let me think",
        "Reply",
        "whole",
    )


async def test_old_turns_leave_when_the_engine_refuses_the_prompt(engine):
    async with in_front_of(engine, system="Stay.") as server, server.connect(mode="off") as chat:
        dropped = [(await ask(chat, str(n) * 150)).stats.dropped_turns for n in range(6)]
    assert dropped == [0, 0, 0, 0, 2, 2]
    assert [each["content"][0] for each in engine.requests[-1]["messages"]] == list("S2R3R4R5")


async def test_a_finished_draft_outlasts_the_loss_of_its_slot(engine):
    async with (
        in_front_of(engine, "llama-server", backend_slots=1) as server,
        server.connect() as one,
        server.connect(mode="off") as two,
    ):
        await one.input("first?")
        await eventually(lambda: one.status.prefilled_tokens)
        await ask(two, "second?")
        assert (await ask(one, "first?")).stats.adoption == "whole"


async def test_a_draft_that_failed_is_tried_again_during_the_pause(engine):
    async with in_front_of(engine) as server, server.connect() as chat:
        engine.fault = 500
        await chat.input("why?")
        await eventually(lambda: "why?" in engine.texts())
        engine.fault = None
        await eventually(lambda: chat.status.drafted_tokens)
        assert (await ask(chat, "why?")).stats.adoption == "whole"


async def test_a_corrected_question_is_drafted_after_a_long_draft(engine):
    async with in_front_of(engine) as server, server.connect() as chat:
        await chat.input("Capital of Frnace?")
        await eventually(lambda: chat.status.drafted_tokens == 60)
        await chat.input("Capital of France?")
        await eventually(lambda: chat.status.rolled_back_tokens and chat.status.drafted_tokens)
        assert (await ask(chat, "Capital of France?")).stats.adoption == "whole"


async def test_a_cancelled_reply_has_its_timings(engine):
    async with in_front_of(engine) as server, server.connect(mode="off") as chat:
        engine.flowing.clear()
        reply = await chat.submit("why")
        await eventually(lambda: engine.in_flight)
        await chat.cancel(reply.id)
        assert (await reply.done()).stats.queue_ms > 0


@pytest.mark.parametrize("default", [None, 5])
@pytest.mark.parametrize("sign", [1, -1])
async def test_on_sglang_a_draft_outranks_nobody_and_a_reply_can_pre_empt_it(engine, default, sign):
    def rank(body):
        """As SGLang's scheduler has it."""
        priority = body.get("priority", default)
        return -sys.maxsize if priority is None else sign * priority

    engine.settings = {"default_priority_value": default}
    engine.settings["schedule_low_priority_values_first"] = sign < 0
    async with in_front_of(engine) as server, server.connect() as chat:
        await chat.input("why?")
        await eventually(lambda: chat.status.drafted_tokens)
        draft = engine.requests[-1]
        await ask(chat, "other")
    assert rank(draft) <= rank({})
    assert rank(engine.requests[-1]) - rank(draft) > 10
