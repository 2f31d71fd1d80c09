"""What a program written against the first release relies on. These expectations only grow."""

import inspect
import json
import re
from pathlib import Path

import httpx
import pytest

import earlyfill
from earlyfill.cli import main
from earlyfill.engine.runners.choice import cache_memory
from tests.support.servers import ask, serve
from tests.support.stand_in import stand_in

HERE = Path(__file__).parent
NUMBER = (int, float)
STATS = dict.fromkeys(["queue_ms", "prefill_ms", "first_token_ms"], NUMBER) | {
    "prompt_tokens": int,
    "reused_tokens": int,
    "drafted_tokens": int,
    "adoption": "whole",
    "output_tokens": int,
    "speculative_tokens": int,
    "wasted_tokens": int,
    "dropped_turns": 0,
}


def released(name):
    return json.loads((HERE / name).read_text())


def check(actual, expected):
    """It has at least these fields, each with that value or of that type."""
    if isinstance(expected, dict):
        for name, each in expected.items():
            check(actual[name], each)
    elif isinstance(expected, type | tuple):
        assert isinstance(actual, expected)
    else:
        assert actual == expected


@pytest.mark.parametrize(
    ("name", "positional", "keywords"),
    [
        ("connect", "url", "session token mode options socket_options"),
        ("create_app", "settings", "authenticate system_prompt context check_submit on_turn demo"),
        ("User", "id tenant system expires", ""),
        ("EarlyfillError", "code message id", ""),
        ("Options", "", "max_tokens temperature top_p seed stop"),
    ],
)
def test_exports_take_their_arguments(name, positional, keywords):
    parameters = list(inspect.signature(getattr(earlyfill, name)).parameters)
    assert parameters[: len(positional.split())] == positional.split()
    assert set(keywords.split()) <= set(parameters)
    assert {name, "Settings", "SetupError"} <= set(earlyfill.__all__)


def test_settings_keep_their_names_and_defaults(monkeypatch):
    monkeypatch.delenv("EARLYFILL_STORE")
    settings = earlyfill.Settings()
    automatic = {
        "mode": settings.chosen_mode,
        "model": settings.embedded_model,
        "backend_timeout": settings.reply_timeout,
        "shutdown_seconds": settings.drain_seconds,
        "kv_memory": cache_memory(earlyfill.Settings(device="cpu")),
    }
    assert (
        released("settings.json").items() <= (settings.model_dump(mode="json") | automatic).items()
    )


def test_settings_mean_the_same_after_a_round_trip():
    for backend in ({}, {"backend": "openai"}):
        settings = earlyfill.Settings(**backend)
        again = earlyfill.Settings(**settings.model_dump())
        assert (again.mode, again.for_function_backend().chosen_mode) == (None, "off")
        assert again.chosen_mode == ("off" if backend else "draft")


@pytest.mark.parametrize("command", ["serve", "demo", "doctor", "chat", "bench"])
def test_commands_keep_their_flags(command):
    flags = released("flags.json")
    offered = {flag for option in main.get_command(None, command).params for flag in option.opts}
    assert set(flags.get(command, flags["serve"])) <= offered


async def test_routes_and_metrics_keep_their_names(server):
    async with httpx.AsyncClient(base_url=server.http, trust_env=False) as http:
        for path in ("/", "/earlyfill.js", "/healthz"):
            assert (await http.get(path)).status_code == 200
        kinds = dict(re.findall(r"# TYPE (\S+) (\S+)", (await http.get("/metrics")).text))
    collectors = vars(server.services.metrics).values()
    labels = {each._name: each._labelnames for each in collectors if hasattr(each, "_name")}
    for name, (kind, *label_names) in released("metrics.json").items():
        assert kinds[name + "_total" * (kind == "counter")] == kind
        assert list(labels[name]) == label_names
    assert kinds["process_cpu_seconds_total"] == "counter"


async def test_a_conversation_in_the_frames_of_protocol_1(tiny, reference):
    reply = reference.reply("what is?", max_tokens=4, prefix="the")
    options = {"max_tokens": 4, "temperature": 0, "top_p": 0.9, "seed": 1, "stop": "never"}
    async with serve(tiny, allow_client_prefix=True) as server:
        async with server.raw(mode="draft", options=options, token=None, unknown=1) as wire:
            limits = {"message_chars": 32_000, "context_tokens": 2048}
            ready = {"type": "ready", "protocol": 1, "session": str, "mode": "draft"}
            check(wire.ready, ready | {"model": tiny, "limits": limits, "history": []})
            await wire.turn("old", "why")
            await wire.send("input", text="what was", replaces="old")
            await wire.send("input", keep=5, text="is?", replaces="old", reply_prefix="the")
            while not (status := json.loads(await wire.socket.recv()))["drafted_tokens"]:
                pass
            counts = {"prefilled_tokens": int, "rolled_back_tokens": int, "debounce_ms": 0}
            check(status, {"type": "status", "prefilled_chars": 8, **counts})
            done = await wire.turn("new", "what is?", replaces="old", reply_prefix="the")
            check(done, {"id": "new", "text": reply, "reason": "length", "stats": STATS})
            await wire.send("cancel", id="new")
            await wire.send("submit", id="blank", text=" ")
            error = {"type": "error", "code": "bad_message", "message": str, "id": "blank"}
            check(await wire.receive(), error)
        async with server.raw(session=wire.ready["session"]) as wire:
            (turn,) = wire.ready["history"]
            check(turn, {"id": "new", "text": "what is?", "reply": reply, "reason": "length"})
            await wire.send("delete")
            check(await wire.receive(), ready | {"history": []})


async def test_a_seed_gives_the_same_draws_in_each_turn():
    async with (
        stand_in() as engine,
        serve("stand-in", backend="sglang", backend_url=[engine.url]) as server,
        server.connect(options=earlyfill.Options(seed=3, max_tokens=1)) as chat,
    ):
        await ask(chat, "one")
        await ask(chat, "two")
    assert [each["seed"] for each in engine.requests[-2:]] == [691927948, 917430143]
