"""Installs the package as a user would. Slow, so only `make test-install` runs these."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.application import asking, said
from tests.support.models import REAL_MODEL
from tests.support.servers import eventually, serve_in_process
from tests.support.stand_in import stand_in

ROOT = Path(__file__).parents[1]

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_sources(target):
    """Into a new repository, as the checkout may be an archive with none."""
    run("git", "init", target)
    listed = run("git", f"--work-tree={ROOT}", "ls-files", "-oz", "--exclude-standard", cwd=target)
    for name in filter(None, listed.split("\0")):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target / name)


def as_wheel(source, folder):
    # Without --wheel, it is built by way of the source archive, which checks that too.
    run(sys.executable, "-m", "build", *["--wheel"] * bool(folder), source / folder)
    (wheel,) = (source / folder / "dist").glob("*.whl")
    return wheel


def as_git_url(source, folder):
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *arguments, cwd=source)
    return f"git+{source.as_uri()}" + f"#subdirectory={folder}" * bool(folder)


@pytest.fixture(params=[as_wheel, as_git_url])
def programs(request, tmp_path, monkeypatch, folder):
    """The `bin` of a new environment, whose source is gone."""
    source, environment = tmp_path / "source", tmp_path / "environment"
    copy_sources(source)
    package = request.param(source, folder)
    run(sys.executable, "-m", "venv", environment)
    pins = ROOT / "constraints.txt"
    quickly = [] if folder else ["--no-compile"]  # the slim one is measured, with its bytecode
    run(environment / "bin/pip", "install", *quickly, "--constraint", pins, package)
    shutil.rmtree(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(os.environ, "PYTHONPATH", raising=False)
    yield environment / "bin"
    shutil.rmtree(environment)


@pytest.mark.parametrize("folder", [""], ids=["full"])
async def test_it_serves_the_widget_and_answers_a_typed_message(programs):
    flags = [f"--model={REAL_MODEL}", "--temperature=0", "--max-tokens=16"]
    async with (
        serve_in_process(*flags, command=[programs / "earlyfill", "demo"]) as server,
        httpx.AsyncClient(base_url=server.http, trust_env=False) as http,
    ):
        assert "customElements.define" in (await http.get("/earlyfill.js")).text
        assert "<earlyfill-chat" in (await http.get("/")).text
        assert (await http.get("/demo.js")).is_success
        example = ROOT / "examples/type_and_send.py"
        printed = await asyncio.to_thread(run, programs / "python", example, server.url)
    assert "Paris" in printed
    assert "through transformers" not in (await server.log).decode()


@pytest.mark.parametrize("folder", ["slim"])
async def test_the_slim_one_is_small_and_drafts_in_front_of_an_engine(programs):
    assert int(run("du", "-sk", programs.parent).split()[0]) * 1024 < 100e6
    assert "version" in run(programs / "earlyfill", "--version")
    with pytest.raises(AssertionError, match="Install earlyfill in its place"):
        run(programs / "earlyfill", "serve", "--port=0")
    with pytest.raises(AssertionError, match="pip install prompt-toolkit"):
        run(programs / "earlyfill", "chat")
    flags = ["--backend=sglang", "--backend-url=http://127.0.0.1:9", "--store=redis://127.0.0.1:9"]
    with pytest.raises(AssertionError, match="pip install redis"):
        run(programs / "earlyfill", "serve", "--port=0", *flags)
    body, command = asking("What is the capital of France?"), [programs / "earlyfill", "serve"]
    body |= {"max_tokens": 5, "stream": True}
    async with (
        stand_in() as engine,
        serve_in_process(
            "--api", "--backend=sglang", f"--backend-url={engine.url}", command=command
        ) as server,
        httpx.AsyncClient(base_url=server.http, trust_env=False) as http,
    ):
        assert "customElements.define" in (await http.get("/earlyfill.js")).text
        assert (await http.get("/earlyfill-attach.js")).is_success
        await http.post("/v1/chat/hints", json=body)
        await eventually(lambda: any(text.endswith("Paris") for _, text in engine.cached))
        answer = await http.post("/v1/chat/completions", json=body)
        flags = [f"--url={server.http}", "--limit=1", "--modes=off"]
        assert "off" in await asyncio.to_thread(run, programs / "earlyfill", "bench", *flags)
    assert (said(answer), answer.headers["x-earlyfill"]) == ("Paris", "draft")
