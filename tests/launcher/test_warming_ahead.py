"""`earlyfill warm` warms a folder's prefix once, and keeps out of every chat's way."""

import asyncio
import json
import re
from pathlib import Path
from subprocess import PIPE

import pytest

from benchmarks.loopback import free_port
from earlyfill import Settings
from earlyfill.cli.warm import _settings_for
from earlyfill.launcher.engine_notes import EngineNotes
from earlyfill.launcher.prefix_files import all_prefixes
from earlyfill.launcher.warm_ahead import warm_ahead
from tests.support.launches import (
    LITTLE,
    OTHER,
    SYSTEM,
    TASK,
    chat,
    invoke,
)
from tests.support.one_slot import render
from tests.support.programs import with_our_programs
from tests.support.servers import eventually


async def test_warming_ahead_loads_the_model_and_happens_once(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "no saved prefix" in (await invoke("warm")).stderr
    await machine.send(chat(TASK), folder=tmp_path)
    machine.engine.unload()
    machine.engine.work.clear()
    found = all_prefixes()[0]
    settings = Settings(**found.prefix.settings, api=True)
    lines = await asyncio.gather(*(warm_ahead(found, settings) for _ in range(5)))
    assert sorted(each.split()[1] for each in lines) == ["about", *["nothing,"] * 4]
    assert sum(each.computed for each in machine.engine.work) < len(render(chat(TASK)))
    assert (await invoke("warm")).exit_code == 0
    assert await machine.send(chat("Why?"), folder=tmp_path, is_cold=False) < LITTLE


async def test_warming_ahead_leaves_a_chat_alone_until_it_has_rested(
    machine, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    await machine.send(chat(TASK), folder=tmp_path)
    machine.engine.run("small", OTHER)
    for _ in range(2):
        assert "a chat may be using" in (await invoke("warm")).stderr
        assert machine.engine.cached == OTHER
    monkeypatch.setattr("earlyfill.launcher.warm_ahead._IN_USE_SECONDS", 0)
    assert "warmed about" in (await invoke("warm")).stderr
    assert SYSTEM in machine.engine.cached


async def test_warming_ahead_stops_when_a_launch_begins(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await machine.send(chat(TASK), folder=tmp_path)
    machine.engine.unload()
    machine.engine.work.clear()
    machine.engine.computing.clear()
    warming = asyncio.create_task(invoke("warm"))
    await eventually(lambda: machine.engine.work)
    EngineNotes([machine.url]).sign()
    await asyncio.sleep(0.2)
    machine.engine.computing.set()
    assert ("a launch has taken over" in (await warming).stderr, len(machine.engine.work)) == (
        True,
        1,
    )


async def test_warming_ahead_names_an_engine_that_is_down(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = f"http://127.0.0.1:{free_port()}"
    async with machine.launch(folder=tmp_path, backend_url=[url]) as app:
        await app.complete(chat(TASK))
    result = await invoke("warm")
    assert (result.exit_code, url in result.stderr) == (1, True)


@pytest.mark.parametrize("had_key", [False, True])
@pytest.mark.parametrize("url", ["", "http://127.0.0.1:9"])
async def test_a_key_goes_only_to_the_engine_that_it_is_for(machine, monkeypatch, had_key, url):
    await machine.send(chat(TASK), **{"backend_key": "sesame"} if had_key else {})
    monkeypatch.setenv("EARLYFILL_BACKEND_KEY", "sesame")
    monkeypatch.setenv("EARLYFILL_BACKEND_URL", url)
    assert bool(_settings_for(all_prefixes()[0].prefix).backend_key) == (had_key and not url)


@pytest.mark.parametrize("url", ["http://127.0.0.1:99999", "http://[::1", "localhost"])
async def test_a_bad_address_gets_one_line(url):
    result = await invoke("warm", "--url", url)
    assert (result.exit_code, result.stderr.startswith("Error: --url")) == (1, True)


@pytest.mark.parametrize("recipe", ["hook", "task"])
async def test_the_recipes_in_the_docs_warm_the_folder(machine, tmp_path, recipe):
    page = (Path(__file__).parents[2] / "docs/cold-starts.md").read_text()
    await machine.send(chat(TASK), folder=(folder := tmp_path / "a project"))
    machine.engine.unload()
    folder.mkdir()
    if recipe == "hook":
        typed = re.search(r"```sh\n(earlyfill_warm.*?)```", page, re.DOTALL)[1] + "cd 'a project'\n"
    else:
        (task,) = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])["tasks"]
        typed = f"cd 'a project'; {task['command']}\n"
    options = {
        "cwd": tmp_path,
        "env": with_our_programs() | {"HISTFILE": ""},
        "start_new_session": True,
    }
    shell = await asyncio.create_subprocess_exec(
        "bash", "--norc", "-i", stdin=PIPE, stderr=PIPE, **options
    )
    await shell.communicate(typed.encode())
    await eventually(lambda: SYSTEM in machine.engine.cached)
