"""Engines' errors, in their own words: how each is classified, and what then happens."""

import asyncio
import time
from email.utils import formatdate

import pytest
from click.testing import CliRunner
from starlette.responses import StreamingResponse

from earlyfill import EarlyfillError, Options
from earlyfill.backends.http.errors import classify, retry_after
from earlyfill.cli import main
from tests.support.scripted import chunk, refuses, says, stream
from tests.support.servers import ask, eventually

TOO_LONG = "Input length (612 tokens) exceeds the maximum allowed length (500 tokens)."
CACHE_FULL = "Context size has been exceeded."


@pytest.mark.parametrize(
    ("status", "words", "kind"),
    [
        (400, TOO_LONG, "too_long"),
        (None, TOO_LONG, "too_long"),
        (400, "request (612 tokens) exceeds the available context size (512 tokens)", "too_long"),
        (500, "the input length exceeds the context length", "too_long"),
        (400, "This model's maximum context length is 500 tokens.", "too_long"),
        (400, "The decoder prompt is longer than the maximum model length of 500", "too_long"),
        (400, "prompt is too long: 612 tokens > 500 maximum", "too_long"),
        (400, "The input token count (612) exceeds the maximum number of tokens", "too_long"),
        (400, "max_tokens is too large: 9000.", "too_long"),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 500.", "too_long"),
        (429, "Request too large for this model on tokens per min", "too_long"),
        (413, "", "too_long"),
        (500, CACHE_FULL, "busy"),
        (None, CACHE_FULL, "busy"),
        (429, "Reduce the prompt length or the maximum tokens requested, or try later.", "busy"),
        (503, "Loading model", "busy"),
        (429, '{"code": "insufficient_quota"}', "setup"),
        (400, "API key not valid. Please pass a valid API key.", "setup"),
        (400, "model 'large' not found", "setup"),
        (301, "", "setup"),
        (400, '{"code": "content_filter"}', "blocked"),
        (400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.", "refused"),
        (500, "out of memory; try a smaller context size", "failed"),
        (502, "", "down"),
    ],
)
def test_an_error_is_known_by_its_words_and_its_status(status, words, kind):
    assert classify(status, words, (), {}).kind == kind


def test_retry_after_is_seconds_or_a_date():
    given = ["2", formatdate(time.time() + 100, usegmt=True), "soon", "-1"]
    seconds = [retry_after({"retry-after": each}) for each in given]
    assert seconds == [2, pytest.approx(100, abs=20), 0, 0]


def with_context(characters):
    def answer(body):
        prompt = sum(len(each["content"]) for each in body["messages"])
        return refuses(TOO_LONG) if prompt + body.get("max_tokens", 1) > characters else says()

    return answer


async def test_the_reply_gets_what_is_left_of_the_context_and_then_old_turns_leave(service):
    service.answer = with_context(500)
    async with service.serve() as server, server.connect() as chat:
        dropped = [(await ask(chat, str(n) * 150)).stats.dropped_turns for n in range(4)]
        with pytest.raises(EarlyfillError) as refusal:
            await ask(chat, "x" * 600)
    assert (dropped, refusal.value.code) == ([0, 0, 0, 2], "too_long")


async def test_max_tokens_is_lowered_to_the_operators_context(service):
    async with service.serve(context_tokens=300) as server, server.connect() as chat:
        await ask(chat, "x" * 350)
    assert 150 < service.requests[-1]["max_tokens"] < 200


@pytest.mark.parametrize(
    "fault",
    [
        refuses("Slow down", 429, **{"Retry-After": "1"}),
        refuses(CACHE_FULL, 500),
        stream({"error": {"code": 500, "message": CACHE_FULL}}),
        refuses("Oops", 500),
    ],
)
async def test_a_passing_fault_costs_no_reply_and_no_history(service, fault):
    async with service.serve() as server, server.connect() as chat:
        await ask(chat, "one")
        answers, times = [says(), fault], []
        service.answer = lambda _: times.append(time.monotonic()) or answers.pop()
        done = await ask(chat, "two")
        assert not server.services.backend.replicas[0].down
    assert (done.text, done.stats.dropped_turns) == ("Four.", 0)
    assert times[1] - times[0] >= float(fault.headers.get("retry-after", 0.5))


@pytest.mark.parametrize(("seconds", "requests"), [("0", 3), ("3600", 1)])
async def test_retries_end_and_a_busy_engine_stays_healthy(service, seconds, requests):
    service.answer = lambda _: refuses("Slow down", 429, **{"Retry-After": seconds})
    async with service.serve() as server, server.connect() as chat:
        with pytest.raises(EarlyfillError, match="busy"):
            await ask(chat, "why")
        assert await server.services.is_ready()
    assert len(service.requests) == requests


async def test_nothing_is_retried_once_text_has_gone_out(service):
    service.answer = lambda _: stream("Fo", {"error": {"code": 500, "message": CACHE_FULL}})
    async with service.serve() as server, server.connect() as chat:
        with pytest.raises(EarlyfillError, match="busy"):
            await ask(chat, "why")
    assert len(service.requests) == 1


async def test_speculation_gives_way_when_a_reply_is_turned_away(service):
    async def answer(body):
        if body["messages"][-1]["content"] == "typed?":
            await asyncio.sleep(3600)
        return refuses("Slow down", 429, **{"Retry-After": "60"})

    async with (
        service.serve(mode="draft") as server,
        server.connect() as typist,
        server.connect() as sender,
    ):
        service.answer = answer
        await typist.input("typed?")
        await eventually(lambda: "typed?" in service.texts())
        with pytest.raises(EarlyfillError):
            await ask(sender, "sent")
        await eventually(lambda: not server.metric("queue_depth", kind="typing"))
        await typist.input("typed again?")
        await eventually(lambda: server.metric("shed_total", reason="fault"))
    assert service.texts()[-1] == "sent"


@pytest.mark.parametrize("status", [400, 422, 500])
async def test_one_typists_refused_options_pause_nobody_else(service, status):
    async with (
        service.serve(mode="draft") as server,
        server.connect(options=Options(temperature=50)) as odd,
        server.connect() as other,
    ):
        service.answer = lambda body: (
            refuses("temperature must be at most 2", status) if "temperature" in body else says()
        )
        await odd.input("why?")
        await eventually(lambda: "why?" in service.texts())
        with pytest.raises(EarlyfillError):
            await ask(odd, "why?")
        replica = server.services.backend.replicas[0]
        assert not any([replica.backing_off, replica.down])
        await other.input("what?")
        await eventually(lambda: other.status.drafted_tokens)
        assert (await ask(other, "what?")).stats.adoption == "whole"


@pytest.mark.parametrize(
    "answer",
    [stream(chunk("content_filter")), stream("It is", chunk("content_filter: SAFETY"))],
)
async def test_a_filtered_reply_is_reported_and_not_stored(service, answer):
    service.answer = lambda _: answer
    async with service.serve() as server, server.connect() as chat:
        with pytest.raises(EarlyfillError, match="content filter") as refusal:
            await ask(chat, "why")
        service.answer = lambda _: says()
        await ask(chat, "what")
    assert (refusal.value.code, len(service.requests[-1]["messages"])) == ("forbidden", 1)


@pytest.mark.parametrize(
    ("status", "words", "named"),
    [
        (401, "Incorrect API key provided: sk-abc***xyz", "EARLYFILL_BACKEND_KEY"),
        (404, "The model `small` does not exist", "--model"),
        (429, "insufficient_quota", "no credit"),
        (400, "Unrecognized request argument supplied: top_k", "top_k"),
    ],
)
async def test_a_fault_of_the_set_up_is_named_to_the_user_and_by_the_doctor(
    service, status, words, named, caplog
):
    service.answer = lambda _: refuses(words, status)
    async with service.serve(backend_options={"top_k": 5}) as server, server.connect() as chat:
        with pytest.raises(EarlyfillError, match=named) as refusal:
            await ask(chat, "why")
    assert "again" not in refusal.value.message
    assert len(service.requests) == 1
    assert "sk-abc" not in caplog.text
    flags = ["--backend=openai", f"--backend-url={service.url}", '--backend-options={"top_k": 5}']
    result = await asyncio.to_thread(CliRunner().invoke, main, ["doctor", *flags])
    assert result.exit_code == 1
    assert named in result.stderr.splitlines()[-1]


async def test_the_doctor_passes_a_reasoning_service_without_a_cache(service):
    async def answer(body):
        await asyncio.sleep(0.2)
        return refuses("'temperature' does not support 0") if "temperature" in body else says()

    service.answer = answer
    flags = ["doctor", "--backend=openai", f"--backend-url={service.url}"]
    result = await asyncio.to_thread(CliRunner().invoke, main, flags)
    assert result.exit_code == 0, result.output
    assert "A draft shortens the wait" in result.stdout


@pytest.mark.parametrize("filler", [": keep-alive", 'data: {"type": "ping"}'])
async def test_an_engine_that_only_keeps_the_connection_alive_times_out(service, filler):
    async def forever():
        while True:
            yield f"{filler}\n\n"
            await asyncio.sleep(0.05)

    service.answer = lambda _: StreamingResponse(forever())
    async with service.serve(backend_timeout=0.3) as server, server.connect() as chat:
        with pytest.raises(EarlyfillError, match="--backend-timeout"):
            await ask(chat, "why")
