"""A small agent runs under `earlyfill run` in a terminal, in front of real engines."""

import asyncio
import os
import random
import re
import sys

import httpx
import pexpect
import pytest
from starlette.responses import Response
from starlette.routing import Route

from benchmarks.ollama import TOOLS_TEMPLATE
from benchmarks.project import SMALL_AGENT
from earlyfill.text import filler
from tests.support.servers import eventually, site

SECRET, KEY, MESSAGE = "hunter2-password", "sk-an-api-key", "Tell me about otters"
INSTRUCTIONS = filler(300, random.Random(7))


class Tap:
    """It stands between earlyfill and the engine, and keeps all that passes."""

    def __init__(self, http):
        self.http, self.seen = http, []

    async def handle(self, request):
        body = await request.body()
        answer = await self.http.request(request.method, request.url.path, content=body)
        self.seen.append((f"{request.url} {request.headers} {body}", answer.text))
        return Response(
            answer.content, answer.status_code, media_type=answer.headers["content-type"]
        )

    def has_computed_the_instructions(self):
        sent = (
            asked
            for asked, _ in self.seen
            if not re.search("_debug_render_only|apply-template", asked)
        )
        return any(INSTRUCTIONS in each and "Today is" in each for each in sent)


@pytest.mark.parametrize("engine", ["ollama", "llama-server"])
async def test_the_second_launch_warms_and_no_secret_goes_anywhere(
    engine, request, ollama, tmp_path
):
    url = ollama.url if engine == "ollama" else request.getfixturevalue("llama").url
    model = {"model": "smol:agent", "from": "smol", "parameters": {"num_thread": 1}}
    model |= {"template": TOOLS_TEMPLATE, "stream": False}
    (project := tmp_path / "project").mkdir()
    (project / "AGENTS.md").write_text(INSTRUCTIONS)
    folders = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")
    variables = os.environ | dict.fromkeys(folders, str(tmp_path)) | {"OPENAI_API_KEY": KEY}

    async def launch(tap, base, is_warmed):
        flags = [f"--backend={engine}", f"--backend-url={base}", f"--log-file={tmp_path}/log"]
        command = ["-m", "earlyfill", "run", *flags, "--", *SMALL_AGENT.command[:2], "smol:agent"]
        with pexpect.spawn(sys.executable, command, cwd=project, env=variables, timeout=200) as tty:
            for prompt, keys in (("agent> ", "/login"), ("Password", SECRET), ("agent> ", MESSAGE)):
                await asyncio.to_thread(tty.expect_exact, prompt)
                if is_warmed and keys == MESSAGE:
                    await eventually(tap.has_computed_the_instructions)
                tty.sendline(keys)
            await asyncio.to_thread(tty.expect_exact, "agent> ")
            tty.sendline("/quit")
            await asyncio.to_thread(tty.expect, pexpect.EOF)
            return tty.before.decode()

    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=None) as http:
        tap = Tap(http)
        await http.post(f"{ollama.url}/api/create", json=model)
        async with site(Route("/{path:path}", tap.handle, methods=["GET", "POST"])) as base:
            assert "warmed nothing" in await launch(tap, base, is_warmed=False)
            for loaded in (await http.get(f"{ollama.url}/api/ps")).json()["models"]:
                ollama.unload(loaded["name"])  # or earlyfill would load nothing beside it
            for slot in range(2 * (engine == "llama-server")):
                await http.post(
                    "/completion", json={"prompt": "x", "n_predict": 1, "id_slot": slot}
                )
            first, tap.seen = tap.seen, []
            line = await launch(tap, base, is_warmed=True)
    assert re.search(r"warmed about \d{3} tokens.*\. The first message waited", line)
    answer = next(answer for asked, answer in tap.seen if MESSAGE in asked)
    if engine == "llama-server":  # Ollama tells its reuse only by its speed
        assert int(re.findall(r'"cache_n":(\d+)', answer)[0]) > 300
    assert SECRET not in str([first, tap.seen])
    (project / "session.json").unlink()  # the agent's own
    files = b"".join(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()).decode()
    assert files.count(INSTRUCTIONS) == 2  # in the project, and in the saved prefix
    assert not any(each in files for each in (SECRET, KEY, "otters"))
