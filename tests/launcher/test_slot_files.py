"""A real llama-server restores a prefix after a restart, and no file ever changes a reply."""

import asyncio
import random
import shutil
from array import array
from contextlib import ExitStack, asynccontextmanager

import httpx
import pytest

from benchmarks.cache_models import FAMILIES, write_model
from benchmarks.llama_server import TOOLS_TEMPLATE, start_llama_server
from benchmarks.loopback import free_port
from earlyfill.backends import slot_records
from earlyfill.backends.http import archivist, slot_files
from earlyfill.backends.http.llama_slots import LlamaSlots
from earlyfill.backends.slot_records import all_records
from earlyfill.private_files import cache_folder
from earlyfill.proxy import keeper
from earlyfill.text import filler
from earlyfill.wire import MESSAGES, RESPONSES
from tests.support.application import application, chunks_of, said
from tests.support.launches import OTHER, SYSTEM, TASK, Machine, chat, invoke
from tests.support.programs import find_program
from tests.support.servers import eventually, serve, settled

FEW = 40  # tokens: a message, and the template around it


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    find_program("llama-server")
    folder = tmp_path_factory.mktemp("models")
    made = {kind: write_model(kind, folder, layers=6, heads=1, seed=1) for kind in FAMILIES}
    return made | {"other": write_model("plain", folder, layers=6, heads=1, seed=2)}


class Engine(Machine):
    def __init__(self, folder, stack):
        self.port, self.folder, self.stack, self.requests = free_port(), folder, stack, []
        super().__init__(self, f"http://127.0.0.1:{self.port}")

    def restart(self, gguf, *flags, has_folder=True):
        self.stack.close()
        flags += ("--slot-save-path", str(self.folder)) * has_folder
        starting = start_llama_server(
            gguf, "-t", "1", "-c", "8192", "--metrics", *flags, port=self.port
        )
        self.stack.enter_context(starting)

    def launch(self, *command, **settings):
        return super().launch(*command, backend="llama-server", **settings)

    @asynccontextmanager
    async def serving(self, **settings):
        settings |= {"backend": "llama-server", "backend_url": [self.url], "api": True}
        async with application(serve(None, **settings)) as app:
            yield app

    def call(self, path, **body):
        return httpx.request(
            "POST" if body else "GET", self.url + path, json=body or None, trust_env=False
        )

    @property
    def is_early_build(self):
        return "webui" in self.call("/props").json()

    @property
    def tokens(self):
        """All that it has computed since its start."""
        return int(
            float(self.call("/metrics").text.split("\nllamacpp:prompt_tokens_total ")[1].split()[0])
        )

    def saved_text(self):
        """A file has its tokens near its start. What follows them reads as a few stray words."""
        heads = (each.read_bytes()[: 4 * 3000] for each in self.folder.iterdir())
        tokens = [
            token
            for each in heads
            for token in array("i", each[: len(each) // 4 * 4])
            if 0 < token < 49_152
        ]
        return self.call("/detokenize", tokens=tokens).json()["content"] if tokens else ""


@pytest.fixture
def engine(tmp_path):
    (folder := tmp_path / "slots").mkdir()
    with ExitStack() as stack:
        yield Engine(folder, stack)


@pytest.fixture
def no_quiet(monkeypatch):
    for module in (archivist, keeper):
        monkeypatch.setattr(module, "QUIET_SECONDS", 0.1)


def as_if_remote(monkeypatch):
    """Then neither the engine's folder nor its model's file can be seen."""

    async def unknown(_):
        return ""

    monkeypatch.setattr(LlamaSlots, "weights", unknown)
    monkeypatch.setattr(slot_files, "find_slot_file", lambda *_: None)


async def ask(app, *texts, system=SYSTEM):
    """Return the reply, and the tokens that were computed for it."""
    answer = await app.complete(chat(*texts, system=system, max_tokens=2, temperature=0))
    return said(answer), chunks_of(answer)[-1]["timings"]["prompt_n"]


async def one_message(engine, *texts, command=("agent",), system=SYSTEM, **settings):
    async with engine.launch(command, **settings) as app:
        result = await ask(app, *texts, system=system)
    engine.summary = app.launch.summary()
    return result


@pytest.mark.parametrize(
    ("kind", "flags"), [("plain", ("-np", "2")), ("hybrid", ()), ("window", ("-np", "1"))], ids=str
)
async def test_the_first_launch_saves_the_prefix_alone_and_the_next_restores_it(
    engine, models, kind, flags
):
    engine.restart(models[kind], *flags)
    reply, computed = await one_message(engine, TASK)
    assert engine.tokens < 1.6 * computed
    assert (SYSTEM in engine.saved_text(), "otters" in engine.saved_text()) == (True, False)
    assert not any("otters" in each.read_text() for each in cache_folder("").rglob("*.json"))
    (file,) = engine.folder.iterdir()
    saved_at = file.stat().st_mtime_ns
    engine.restart(models[kind], *flags)
    again, computed = await one_message(engine, TASK)
    assert (again, computed < FEW, file.stat().st_mtime_ns) == (reply, True, saved_at)
    assert engine.tokens < FEW or (kind == "window" and engine.is_early_build)
    assert engine.summary.startswith("earlyfill restored or warmed about 9")


@pytest.mark.parametrize("wire", [RESPONSES, MESSAGES], ids=lambda each: each.path)
async def test_other_apis_are_rendered_as_the_engine_does(engine, models, wire):
    def parts(*texts, kind=wire.text_type):
        return [{"type": kind, "text": each} for each in texts]

    schema = {"type": "object", "properties": {}}
    if wire is RESPONSES:
        body = {"instructions": SYSTEM, "max_output_tokens": 2}
        body["tools"] = [
            {"type": "function", "name": "look", "description": "See.", "parameters": schema}
        ]
        turns = [
            {"role": "user", "content": parts("One", "two")},
            {"type": "message", "role": "assistant", "content": parts("Hm.", kind="output_text")},
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": OTHER},
        ]
    else:
        body = {"system": parts("You help.", SYSTEM), "max_tokens": 2}
        body["tools"] = [{"name": "look", "description": "See.", "input_schema": schema}]
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        turns = [
            {
                "role": "user",
                "content": parts("<system-reminder>CLAUDE.md</system-reminder>", "two"),
            },
            {"role": "assistant", "content": [*parts("Hm."), call]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": OTHER}],
            },
        ]
    for command, sent in (
        (["agent"], turns[:1]),
        (["agent"], turns),
        (["agent", "--continue"], [*turns, {"role": "user", "content": "Why?"}]),
    ):
        engine.restart(models["plain"], "--chat-template", TOOLS_TEMPLATE, "--jinja")
        async with engine.launch(command, remember_chats=True) as app:
            await settled()
            before = engine.tokens
            answer = await app.http.post(
                wire.path, json=body | {"model": "small", "temperature": 0, wire.turns_field: sent}
            )
            assert answer.status_code == 200, answer.text
            computed = engine.tokens - before
        assert before < FEW
    assert computed < FEW


@pytest.mark.parametrize(
    ("fault", "is_remote"),
    [
        *((each, True) for each in ("missing", "zeroed", "other weights", "stale")),
        *((each, False) for each in ("cut", "swapped")),
    ],
)
async def test_a_bad_file_costs_only_the_gain_and_is_replaced(
    engine, models, tmp_path, monkeypatch, fault, is_remote
):
    if is_remote:
        as_if_remote(monkeypatch)
    gguf, system = models["other" if fault == "other weights" else "plain"], SYSTEM
    engine.restart(models["plain"])
    await one_message(engine, TASK, system=OTHER)
    (file,) = engine.folder.iterdir()
    shutil.copy(file, tmp_path / "another")
    await one_message(engine, TASK)
    data = file.read_bytes()
    match fault:
        case "missing":
            file.unlink()
        case "cut":
            file.write_bytes(data[: len(data) // 2])
        case "zeroed":
            file.write_bytes(data[:-60_000] + bytes(50_000) + data[-10_000:])
        case "swapped":
            shutil.copy(tmp_path / "another", file)
        case "stale":
            system = SYSTEM[:2000] + OTHER[:3000]
    engine.restart(gguf)
    async with httpx.AsyncClient(base_url=engine.url, trust_env=False) as http:
        expected = said(
            await http.post(
                "/v1/chat/completions", json=chat(TASK, system=system, max_tokens=2, temperature=0)
            )
        )
    for has_gain in (False, True):
        engine.restart(gguf)
        reply, _ = await one_message(engine, TASK, system=system)
        assert (reply, engine.tokens < FEW) == (expected, has_gain)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("hybrid", ()), ("plain", ("-np", "2")), ("plain", ("--cache-ram", "0"))],
    ids=str,
)
async def test_saving_leaves_a_long_chat_cached_and_out_of_the_file(
    engine, models, no_quiet, kind, flags
):
    engine.restart(models[kind], *flags)
    turns = [f"{TASK} {OTHER[:4000]}"]
    async with engine.launch() as app:
        reply, _ = await ask(app, *turns)
        if not (engine.is_early_build or "--cache-ram" in flags):  # these can't copy the chat
            await eventually(lambda: any(each.name for each in all_records()))
        await asyncio.sleep(0.3)
        await settled()
        turns += [reply, "Why?"]
        reply, computed = await ask(app, *turns)
        assert computed < FEW
    assert "otters" not in engine.saved_text()
    assert (await one_message(engine, *turns, reply, "And?", command=["agent", "-c"]))[1] < FEW
    assert engine.tokens < 1800


@pytest.mark.parametrize(
    ("kind", "command"), [("hybrid", ["agent", "-c"]), ("plain", ["agent"])], ids=str
)
async def test_a_remembered_session_is_restored_whether_or_not_it_was_expected(
    engine, models, kind, command
):
    engine.restart(models[kind])
    reply, _ = await one_message(engine, OTHER, remember_chats=True)
    engine.restart(models[kind])
    _, computed = await one_message(
        engine, OTHER, reply, "Why?", command=command, remember_chats=True
    )
    assert (computed < FEW, engine.tokens < 2 * FEW or engine.is_early_build) == (True, True)
    assert {each.stat().st_mode & 0o777 for each in engine.folder.iterdir()} == {0o600}
    assert (await invoke("prefixes", "clear")).exit_code == 0
    assert not [*engine.folder.iterdir()]


async def test_a_wrong_guess_of_a_resumed_session_gives_way_to_the_prefix(engine, models):
    engine.restart(models["hybrid"])
    reply, _ = await one_message(engine, TASK, remember_chats=True)
    await one_message(engine, TASK, reply, OTHER[:1500], remember_chats=True)
    engine.restart(models["hybrid"])
    assert (await one_message(engine, "Why?", remember_chats=True))[1] < FEW


async def test_a_prefix_that_is_cut_at_a_quote_is_not_saved_in_mid_session(
    engine, models, no_quiet
):
    engine.restart(models["hybrid"])
    async with engine.launch() as app:
        await ask(app, TASK, system=f"{SYSTEM} The task: {TASK} {OTHER[:900]}")
        before = engine.tokens
        await asyncio.sleep(0.5)
        assert engine.tokens < before + FEW


async def test_the_prefix_is_saved_before_a_title_cuts_it_off(engine, models):
    engine.restart(models["plain"])
    async with engine.launch() as app:
        await ask(app, TASK, system=f"{SYSTEM} {OTHER[:4000]}")
        await app.complete(chat("Make a title.", tools=None, max_tokens=1))
        assert any(each.name for each in all_records())


async def test_a_server_restores_for_a_message_that_had_no_sign_before_it(engine, models, no_quiet):
    engine.restart(models["plain"])
    async with engine.serving() as app:
        await ask(app, TASK)
        await eventually(lambda: any(each.name for each in all_records()))
        await settled()
        engine.restart(models["plain"])
        engine.call("/completion", prompt="Another client's", n_predict=1)
        assert (await ask(app, "Why?"))[1] < FEW
    for settings, has_gain in (({}, True), ({"holdout": 1}, False), ({"mode": "off"}, False)):
        engine.restart(models["plain"])
        async with engine.serving(**settings) as app:
            await ask(app, "And beavers?")
        assert (engine.tokens < FEW) == has_gain


async def test_a_server_saves_no_message_and_no_typing(engine, models, no_quiet):
    engine.restart(models["plain"])
    async with engine.serving() as app:
        await ask(app, TASK, system=f"{OTHER} The topic: {TASK}")
        await ask(app, "Hi", system=f"Recent chats of this user: {TASK} {OTHER}")
        await asyncio.sleep(0.3)
        reply, _ = await ask(app, "Hello")
        await app.hint(chat("Hello", reply, "Unsent otters"))
        await asyncio.sleep(0.5)
    assert "otters" not in engine.saved_text()


async def test_a_restored_prefix_never_hides_a_chat_that_the_engine_has(engine, models):
    engine.restart(models["plain"])
    await one_message(engine, TASK)
    reply, _ = await one_message(engine, OTHER)
    engine.call("/completion", prompt="Another client's", n_predict=1)
    async with engine.serving() as app:
        assert (await ask(app, OTHER, reply, "Why?"))[1] < FEW


async def test_a_remote_engines_files_are_bounded_and_emptied(engine, models, monkeypatch):
    def sizes():
        return sorted(each.stat().st_size > 10_000 for each in engine.folder.iterdir())

    as_if_remote(monkeypatch)
    for module in (slot_files, slot_records):
        monkeypatch.setattr(module, "MOST_FILES", 3)
    engine.restart(models["plain"])
    for n in range(4):
        await one_message(engine, TASK, command=[f"agent{n}"], system=filler(900, random.Random(n)))
    assert sizes() == [True] * 3
    await one_message(
        engine,
        TASK,
        system=filler(900, random.Random(9)),
        slot_files_size=int(1.5 * all_records()[0].size),
    )
    assert sizes() == [False, False, True]
    engine.stack.close()
    result = await invoke("prefixes", "clear")
    assert (result.exit_code, all_records()[0].file in result.stderr) == (1, True)
    engine.restart(models["plain"])
    assert (await invoke("prefixes", "clear")).stdout == "Deleted 0. Slot files cleared: 1.\n"
    assert (sizes(), all_records()) == ([False] * 3, [])


async def test_without_the_flag_the_user_is_told_once(engine, models):
    engine.restart(models["plain"], has_folder=False)
    for is_told in (True, False):
        await one_message(engine, TASK)
        assert ("--slot-save-path" in engine.summary) == is_told
