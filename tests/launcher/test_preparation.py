"""`earlyfill run -- NAME` finds the engine, picks the model, checks both, and sets the agent up."""

import asyncio
import json
import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pexpect
import pytest

from benchmarks.loopback import free_port
from earlyfill import SetupError
from earlyfill.cli.flags import read_identified
from earlyfill.cli.run import _prepare
from earlyfill.discovery import identify
from earlyfill.launcher import choice
from earlyfill.launcher.agent import all_agents
from earlyfill.launcher.windows import without_cmd
from tests.support.launches import TASK, chat, invoke
from tests.support.one_slot import OneSlot
from tests.support.other_servers import Gateway, LlamaSwap, LmStudio, Swapping, Vllm
from tests.support.servers import serve, site

OURS = "http://127.0.0.1:5000"
KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")


class Complete(LmStudio):
    def pages(self):
        return super().pages() | dict.fromkeys(("/v1/messages", "/v1/responses"), ())


@pytest.fixture
async def at_usual_ports(monkeypatch):
    """Only servers of this test are looked at. test_real_agent.py has the real ports."""
    for name in [
        each for each in os.environ if each.startswith(("OLLAMA", "OPENAI", "ANTHROPIC", "CLAUDE"))
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(choice, "_USUAL_PORTS", ports := [free_port()])
    async with AsyncExitStack() as stack:

        async def start(server):
            url = await stack.enter_async_context(site(*server.routes()))
            ports.append(int(url.rpartition(":")[2]))
            return url

        yield start


def prepare(*command, **flags):
    return asyncio.to_thread(_prepare, command, flags)


@pytest.mark.parametrize(
    ("kind", "backend", "product"),
    [
        (LmStudio, "self-hosted", "LM Studio"),
        (LlamaSwap, "self-hosted", "llama-swap"),
        (Vllm, "vllm", "vLLM"),
        (Gateway, "openai", "The server"),
        (Swapping, "openai", "The server"),
    ],
)
async def test_an_engine_is_known_by_its_own_routes_and_gets_no_key(
    kind, backend, product, monkeypatch
):
    monkeypatch.setenv("EARLYFILL_BACKEND_KEY", "sesame")
    async with site(*(server := kind("small")).routes()) as url:
        given = url.replace("//", "//ann:sesame@") + "/v1"
        engine = await asyncio.to_thread(identify, given)
        settings = await asyncio.to_thread(read_identified, {"backend_url": (given,)})
    assert (engine.backend, engine.product, settings.backend) == (backend, product, backend)
    assert [each.name for each in engine.models if each.is_offered] == ["small"]
    assert (set(server.keys), server.requests) == ({None}, [])
    assert (settings.chosen_mode == "off") == (backend == "openai")


async def test_llama_swap_may_be_called_llama_server(at_usual_ports):
    flags = {"backend": "llama-server", "backend_url": (await at_usual_ports(LlamaSwap("small")),)}
    assert (await asyncio.to_thread(read_identified, flags)).backend == "self-hosted"
    assert (await prepare("sh", **flags)).settings.backend == "self-hosted"


async def test_the_engine_and_the_model_are_found(at_usual_ports, monkeypatch):
    with pytest.raises(SetupError, match=r"Found no engine .* --backend local"):
        await prepare("pi")
    await at_usual_ports(Gateway("paid"))
    assert (await prepare("pi")).settings.chosen_mode == "off"
    first = await at_usual_ports(studio := LmStudio("small"))
    assert ((found := await prepare("pi")).model, found.settings.backend_url) == ("small", (first,))
    second = await at_usual_ports(LlamaSwap("large", "huge"))
    with pytest.raises(SetupError, match=r"several models: small, large, huge\. Name one"):
        await prepare("pi")
    assert (await prepare("sh")).settings.backend_url == (first,)
    studio.loaded = "small"
    assert (await prepare("pi")).model == "small"
    for found in (
        await prepare("pi", model="huge"),
        await prepare("pi", "--model", "huge", model="small"),
    ):
        assert (found.model, found.settings.backend_url) == ("huge", (second,))
    monkeypatch.setenv(
        "OLLAMA_HOST", (ollama := await at_usual_ports(OneSlot())).removeprefix("http://")
    )
    found = await prepare("pi", model="small")
    assert (found.settings.backend, found.settings.backend_url) == ("ollama", (ollama,))


async def test_our_own_server_is_not_taken_for_a_second_engine(at_usual_ports):
    url = await at_usual_ports(OneSlot())
    async with serve(None, api=True, backend="ollama", backend_url=[url]) as ours:
        choice._USUAL_PORTS.insert(0, int(ours.http.rpartition(":")[2]))
        assert (await prepare("sh")).settings.backend_url == (url,)


async def test_with_several_models_it_asks_once(at_usual_ports, tmp_path):
    (program := tmp_path / "pi").write_text('#!/bin/sh\necho "has $EARLYFILL_AGENT_MODEL."')
    program.chmod(0o700)
    url = await at_usual_ports(LmStudio("small", "large"))

    def launch(answer):
        command = ["-m", "earlyfill", "run", f"--backend-url={url}", "--", str(program)]
        with pexpect.spawn(sys.executable, command, timeout=60) as terminal:
            if answer:
                terminal.expect(r"2  large .*Which model")
                terminal.sendline(answer)
            return terminal.expect(["has large.", "Which model"])

    assert [await asyncio.to_thread(launch, each) for each in ("2", "")] == [0, 0]


async def test_each_fault_has_one_clear_line_before_the_program_starts(at_usual_ports, capsys):
    dead = f"http://127.0.0.1:{free_port()}"
    url = await at_usual_ports(LmStudio("small", loaded="small"))
    for command, flags, line in (
        ("sh", {"backend": "ollama", "backend_url": (dead,)}, f"{dead} isn't answering"),
        ("sh", {"model": "nonsense"}, f"LM Studio at {url} has no model nonsense. It has small"),
        ("claude", {}, "doesn't serve /v1/messages, which Claude Code needs"),
        ("codex", {"backend": "local"}, "embedded engine doesn't serve /v1/responses"),
    ):
        with pytest.raises(SetupError, match=line):
            await prepare(command, **flags)
    await prepare("pi")
    assert capsys.readouterr().err == ""
    await prepare("opencode")
    assert "has a context of 4,096 tokens, and the prefix alone" in capsys.readouterr().err


async def test_the_saved_prefix_is_held_against_the_context(machine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    machine.engine.context = 512
    await machine.send(chat(TASK), folder=tmp_path)
    await prepare("agent", backend_url=(machine.url,))
    assert "Raise OLLAMA_CONTEXT_LENGTH" in capsys.readouterr().err


async def test_an_engine_that_has_gone_is_named_to_the_program(machine):
    async with machine.launch(backend_url=[dead := f"http://127.0.0.1:{free_port()}"]) as app:
        assert dead in (await app.complete(chat(TASK))).text


@pytest.mark.parametrize("name", all_agents())
async def test_an_agent_gets_our_address_the_model_and_no_real_key(
    at_usual_ports, monkeypatch, name
):
    for each in KEYS:
        monkeypatch.setenv(each, "sesame")
    await at_usual_ports(Complete(model := 'org/a "model" $x'))
    command, variables = (await prepare(name, "a task")).launch(OURS)
    everything = " ".join([*command, *variables.values.values()])
    assert (command[0], command[-1], "sesame" in everything) == (name, "a task", False)
    assert model in everything or json.dumps(model)[1:-1] in everything
    assert json.loads(variables.values.get("OPENCODE_CONFIG_CONTENT", "{}")).get("model") in (
        None,
        f"earlyfill/{model}",
    )


async def test_what_the_user_passes_wins(at_usual_ports, monkeypatch):
    async def launched(*command, **flags):
        whole, variables = (await prepare(*command, **flags)).launch(OURS)
        return tuple(whole), variables.values

    await at_usual_ports(Complete("small"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sesame")
    for command in (
        ("pi", "--provider", "mine"),
        ("pi", "install", "x"),
        ("codex", "--oss"),
        ("qwen", "--help"),
    ):
        assert (await launched(*command))[0] == command
    assert (await launched("codex", port=8400))[0] == ("codex",)
    assert (await launched("pi", "--model", "theirs/big"))[0].count("--model") == 1
    monkeypatch.setenv("ANTHROPIC_MODEL", "mine")
    assert (await launched("claude"))[1]["ANTHROPIC_MODEL"] == "mine"
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://gateway.example")
    _, values = await launched("claude")
    assert (values["ANTHROPIC_API_KEY"], "ANTHROPIC_AUTH_TOKEN" in values) == ("sesame", False)


class Unknown(Gateway):
    def pages(self):
        return super().pages() | {"/v1/messages": ()}


@pytest.mark.parametrize("command", ["claude", "qwen", "pi", "a-wrapper"])
async def test_an_unknown_server_gets_the_requests_and_no_key(at_usual_ports, monkeypatch, command):
    monkeypatch.setenv("ANTHROPIC_API_KEY" if command == "claude" else "OPENAI_API_KEY", "sesame")
    url = await at_usual_ports(Unknown("small"))
    for flags in [{}] + [{"backend_url": (url,)}] * (command != "a-wrapper"):
        values = (await prepare(command, **flags)).launch(OURS)[1].values
        assert "sesame" not in values.values()
        assert command != "claude" or values["ANTHROPIC_BASE_URL"] == OURS
    assert (await prepare(command, backend="self-hosted")).settings.backend_url == (url,)
    with pytest.raises(SetupError, match="set ANTHROPIC_BASE_URL to its address"):
        await prepare("claude", backend="openai", backend_url=(url,), model="small")


async def test_the_users_variables_settle_the_model(at_usual_ports, monkeypatch):
    await at_usual_ports(Complete("small", "large"))
    for command, name, value, model in (
        ("qwen", "OPENAI_MODEL", "large", "large"),
        ("claude", "ANTHROPIC_MODEL", "large", "large"),
        ("claude", "ANTHROPIC_BASE_URL", "https://gateway.example", ""),
        ("opencode", "OPENCODE_CONFIG_CONTENT", "{}", ""),
    ):
        monkeypatch.setenv(name, value)
        assert (await prepare(command)).model == model
    monkeypatch.setenv("OLLAMA_HOST", "local host")
    with pytest.raises(SetupError, match="No engine answers"):
        await prepare("pi")


async def test_any_program_on_a_local_engine_has_what_spoils_the_cache_turned_off(at_usual_ports):
    url = await at_usual_ports(Complete("small"))
    for flags, value in (({}, "0"), ({"backend": "openai", "backend_url": (url,)}, None)):
        _, variables = (await prepare("a-wrapper", **flags)).launch(OURS)
        assert variables.values.get("CLAUDE_CODE_ATTRIBUTION_HEADER") == value


async def test_with_a_key_on_our_proxy_an_agent_gets_one_of_its_own(at_usual_ports, monkeypatch):
    monkeypatch.setenv("EARLYFILL_API_KEY", "sesame")
    await at_usual_ports(Complete("small"))
    key = (prepared := await prepare("claude")).launch(OURS)[1].values["ANTHROPIC_AUTH_TOKEN"]
    assert prepared.settings.api_key.get_secret_value() == key != "sesame"


async def test_the_help_shows_the_few_flags_that_matter():
    text = (await invoke("run", "--help")).stdout
    assert (text.count("\n  -") < 10, "--model" in text, "8000" in text) == (True, True, False)


@pytest.mark.parametrize(
    ("script", "start"),
    [
        ('& "%_prog%"  "%dp0%\\node_modules\\@a\\b\\cli.js" %*', ["node", "cli.js"]),
        ('node  "%~dp0\\..\\b\\cli.mjs" %*', ["node", "cli.mjs"]),
        ('"%dp0%\\node_modules\\b\\bin\\b.exe"   %*', ["b.exe"]),
    ],
)
def test_on_windows_an_npm_shim_is_bypassed(tmp_path, script, start):
    (shim := tmp_path / "agent.CMD").write_text(f"@ECHO off\r\n{script}\r\n")
    *command, argument = without_cmd(shim, ['a & "b" %PATH%'])
    assert ([Path(each).name for each in command], argument) == (start, 'a & "b" %PATH%')


def test_on_windows_another_batch_file_gets_only_harmless_arguments(tmp_path):
    (batch := tmp_path / "agent.bat").write_text("python agent.py %*")
    assert without_cmd(batch, ["two words"]) == [str(batch), "two words"]
    with pytest.raises(SetupError, match="batch file"):
        without_cmd(batch, ["a & calc"])
