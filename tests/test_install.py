"""Installs the package as a user would. Slow, so only `make test-install` runs these."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.models import REAL_MODEL
from tests.support.servers import serve_in_process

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


def as_wheel(source):
    run(sys.executable, "-m", "build", source)  # by way of the source archive, which checks it too
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


def as_git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(params=[as_wheel, as_git_url])
def programs(request, tmp_path):
    """The `bin` of a new environment, whose source is gone."""
    source, environment = tmp_path / "source", tmp_path / "environment"
    copy_sources(source)
    package = request.param(source)
    run(sys.executable, "-m", "venv", environment)
    pins = ROOT / "constraints.txt"
    run(environment / "bin/pip", "install", "--no-compile", "--constraint", pins, package)
    shutil.rmtree(source)
    yield environment / "bin"
    shutil.rmtree(environment)


async def test_it_serves_the_widget_and_answers_a_typed_message(programs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(os.environ, "PYTHONPATH", raising=False)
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
