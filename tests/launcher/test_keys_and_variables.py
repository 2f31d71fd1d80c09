"""A program's keys and messages go only where it would have sent them, and ours stay with us."""

import asyncio
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route

from benchmarks.loopback import free_port
from benchmarks.service import Service
from earlyfill import Settings
from earlyfill.launcher.variables import variables_for
from tests.support.programs import find_program
from tests.support.servers import eventually, site

OURS, ENGINE = "http://127.0.0.1:5000", "http://127.0.0.1:11434"
OPENAI, ANTHROPIC, OLLAMA = "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "OLLAMA_HOST"
# It sends its message once its input has ended.
AGENT = """
import json, os, sys, urllib.request
sys.stdin.read()
messages = [{"role": "system", "content": "Be kind. " * 600}, {"role": "user", "content": "Hi"}]
body = json.dumps({"model": "small", "messages": messages, "stream": True}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
"""


class Keyed(Service):
    def __init__(self):
        super().__init__()
        self.keys = []

    async def _complete(self, request):
        self.keys.append(request.headers.get("authorization"))
        return await super()._complete(request)


@pytest.fixture
def run(tmp_path):
    async def run(flags, *command, until=lambda: True, **variables):
        outer = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path))
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "earlyfill", "run", *flags, "--", *command),
            env=outer | homes | {"OPENAI_API_KEY": "sk-a-real-key"} | variables,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        await eventually(until)
        output, errors = await process.communicate(b"")
        assert process.returncode == 0, errors
        return output.decode(), errors.decode()

    return run


def service_at(url):
    return ["--backend=openai", f"--backend-url={url}", "--mode=prefill"]


async def test_a_prefix_and_its_key_go_only_to_the_engine_that_they_came_from(run):
    first, second, agent = Keyed(), Keyed(), (sys.executable, "-c", AGENT)
    async with site(*first.routes()) as one, site(*second.routes()) as other:
        await run(service_at(one), *agent)
        _, line = await run(service_at(other), *agent)
        await run(service_at(f"{one}/v1/"), *agent, until=lambda: len(first.requests) == 2)
    assert "had no prefix" in line
    assert [each.get("max_tokens") for each in second.requests] == [None]
    assert first.keys == ["Bearer sk-a-real-key"] * 3


async def test_a_file_of_version_1_is_warmed_without_its_key_and_then_replaced(run, tmp_path):
    names = [str(Path.cwd()), sys.executable, "-c", ""]
    name = hashlib.sha256("\0".join(names).encode()).hexdigest()[:32]
    (folder := tmp_path / "earlyfill" / "prefixes").mkdir(parents=True)
    released = Path(__file__).parents[1] / "released" / "prefix.json"
    (folder / f"{name}.json").write_bytes(released.read_bytes())
    async with site(*(service := Keyed()).routes()) as url:
        await run(service_at(url), sys.executable, "-c", AGENT, until=lambda: service.requests)
    assert "Be kind." in service.requests[0]["messages"][0]["content"]
    assert service.keys == [None, "Bearer sk-a-real-key"]
    assert [json.loads(each.read_text())["version"] for each in folder.iterdir()] == [2]


@pytest.mark.parametrize(
    ("backend", "url", "given", "pointed"),
    [
        ("ollama", ENGINE, {}, {OPENAI, ANTHROPIC, OLLAMA}),
        ("llama-server", ENGINE, {}, {OPENAI, ANTHROPIC}),
        ("local", None, {}, {OPENAI}),
        ("openai", "https://api.openai.com", {}, {OPENAI}),
        ("openai", "https://api.anthropic.com", {}, {ANTHROPIC}),
        (
            "openai",
            "https://gateway.example/v1",
            {ANTHROPIC: "https://gateway.example"},
            {OPENAI, ANTHROPIC},
        ),
        ("openai", "https://api.openai.com", {OLLAMA: "localhost", OPENAI: ""}, {OPENAI}),
        ("ollama", ENGINE, {OPENAI: "https://api.openai.com/v1", OLLAMA: "gpu-box"}, {ANTHROPIC}),
        ("ollama", ENGINE, {OLLAMA: "0.0.0.0", ANTHROPIC: "http://[oops"}, {OPENAI, OLLAMA}),
        (
            "ollama",
            ENGINE,
            {OLLAMA: ":11435", OPENAI: "http://localhost:11434/v1/"},
            {OPENAI, ANTHROPIC},
        ),
    ],
)
def test_only_variables_that_are_meant_for_this_engine_point_to_it(backend, url, given, pointed):
    settings = Settings(backend=backend, backend_url=[url] if url else [])
    values = variables_for(given, settings, OURS).values
    assert values == given | {name: OURS + "/v1" * (name == OPENAI) for name in pointed}


async def test_the_program_sees_none_of_our_secrets_and_is_told_of_a_variable_that_stays(run):
    names = ["API_KEY", "AUTH_SECRET", "BACKEND_KEY", "HOOK_KEY", "METRICS_KEY", "TOKEN"]
    secrets = {f"EARLYFILL_{each}": "sesame" for each in names} | {"earlyfill_hook_key": "sesame"}
    async with site() as url:
        secrets["EARLYFILL_BACKEND_URL"] = url.replace("//", "//ann:sesame@")
        output, line = await run(["--backend=ollama"], "env", OLLAMA_HOST="gpu-box", **secrets)
    assert ("sesame" in output, "OLLAMA_HOST=gpu-box\n" in output) == (False, True)
    assert "OLLAMA_HOST stayed" in line


@pytest.mark.parametrize("exempt", [{}, {"NO_PROXY": "localhost"}, {"no_proxy": "a.example"}])
async def test_no_message_goes_to_an_http_proxy(run, exempt):
    async with site(*(service := Service()).routes()) as url:
        proxy = f"http://127.0.0.1:{free_port()}"
        script = f"{AGENT}print(os.environ['no_proxy'], os.environ['NO_PROXY'])"
        output, _ = await run(
            service_at(url), sys.executable, "-c", script, HTTP_PROXY=proxy, **exempt
        )
    assert len(service.requests) == 1
    assert output.split() == [",".join([*exempt.values(), "127.0.0.1"])] * 2


async def test_ollama_pull_works_in_the_programs_shell(run):
    async def answer(request):
        paths.append(request.url.path)
        return JSONResponse({"models": [], "status": "success"})

    paths, program = [], find_program("ollama")
    async with site(Route("/{path:path}", answer, methods=["GET", "POST"])) as url:
        await run(["--backend=ollama", f"--backend-url={url}"], program, "pull", "small")
    assert "/api/pull" in paths


@pytest.mark.parametrize("scheme", ["socks", "socks5h"])
async def test_a_socks_proxy_does_not_end_the_start(run, scheme):
    flags = service_at(f"https://127.0.0.1:{free_port()}")
    proxy = f"{scheme}://127.0.0.1:{free_port()}/"
    assert (await run(flags, "sh", "-c", "echo $ALL_PROXY", ALL_PROXY=proxy))[0] == f"{proxy}\n"


def test_a_program_runs_in_a_deleted_folder(tmp_path):
    (folder := tmp_path / "gone").mkdir()
    command = [
        sys.executable,
        "-m",
        "earlyfill",
        "run",
        *service_at(f"http://127.0.0.1:{free_port()}"),
    ]
    script = ["sh", "-c", 'rmdir "$PWD" && exec "$@"', "sh", *command, "--", "echo", "ran"]
    assert subprocess.run(script, cwd=folder, capture_output=True).stdout == b"ran\n"
