"""One launch saves a program's prefix, and the next warms it. Nothing else reaches the disk."""

import asyncio
import html
import json
import re
import stat
from datetime import datetime, timedelta

import pytest
from click.testing import CliRunner

from benchmarks.loopback import free_port
from benchmarks.service import Service
from earlyfill.cli import main
from earlyfill.launcher import prefix_files
from earlyfill.launcher.prefix_files import prefix_paths
from earlyfill.proxy import titles
from earlyfill.wire import MESSAGES, RESPONSES, WIRES
from tests.support.application import asking, said
from tests.support.launches import (
    LITTLE,
    OTHER,
    SYSTEM,
    TASK,
    TOOLS,
    Machine,
    chat,
    on_disk,
    title,
)
from tests.support.one_slot import render
from tests.support.servers import eventually, settled, site


async def test_the_second_launch_has_only_the_message_to_compute(machine):
    assert await machine.send(chat(TASK, user="session 1")) > len(SYSTEM)
    assert "warmed nothing, since it had no prefix" in machine.summary
    assert await machine.send(chat("And beavers?", user="session 2")) < LITTLE
    assert re.search(r" tokens, which saved about .* The first message waited 0\.", machine.summary)
    assert 1 < sum(each.is_warm_up for each in machine.engine.work) < 10


async def test_a_prefix_belongs_to_its_program(machine):
    await machine.send(chat(TASK), command=["agent", "--key=sesame", "--print", TASK])
    for launch, is_warmed in (
        ({"command": ["agent", "--key=sesame", "--print", "Another task"]}, True),
        ({"command": ["agent", "--key=sesame", "--print", TASK], "folder": "/other"}, True),
        ({"command": ["agent", "--continue"]}, True),
        ({"command": ["agent", "-m", "local/small"]}, True),
        ({"command": ["agent", "--model=large"]}, False),
        ({"command": ["other-agent"]}, False),
    ):
        async with machine.launch(**launch):
            assert bool(machine.engine.work) == is_warmed
    assert not any(each in on_disk() for each in ("sesame", "otters"))


async def test_an_interpreters_scripts_are_different_programs(machine):
    await machine.send(chat(TASK), command=["python3", "-u", "tools/agent.py"])
    for script, is_warmed in (("agent.py", True), ("other.py", False)):
        async with machine.launch(["python3", script]):
            assert bool(machine.engine.work) == is_warmed


async def test_the_nearest_prefix_is_this_folders_or_is_moved_here(machine):
    def there(folder, rules=""):
        return chat(
            TASK, system=f"You are in {folder}, see ~/{folder.replace('/', '-')}. {SYSTEM}{rules}"
        )

    await machine.send(there("/src/one", " Be kind."), folder="/src/one")
    assert await machine.send(there("/src/two", " Be kind."), folder="/src/two") < LITTLE
    await machine.send(there("/src/three", OTHER), folder="/src/three")
    launch = {"folder": "/src/one", "command": ["agent", "--verbose"]}
    assert await machine.send(there("/src/one", " Be kind."), **launch) < LITTLE


async def test_another_folders_rules_are_never_sent_in_one_long_request(machine):
    await machine.send(chat(TASK), folder="/src/one")
    machine.engine.run("small", "Another client's")
    machine.engine.work.clear()
    async with machine.launch(folder="/src/two", is_cold=False) as app:
        assert machine.engine.work == []
    assert "only another folder's prefix" in app.launch.summary()


async def test_the_turns_that_qwen_code_puts_before_the_task_are_saved(machine):
    context = f"This is the Qwen Code. We are setting up the context for our chat.\n{OTHER}"
    await machine.send(chat(context, "Got it. Thanks for the context!", TASK))
    assert "otters" not in on_disk()
    assert await machine.send(chat(context, "Got it. Thanks for the context!", "Why?")) < LITTLE


@pytest.mark.parametrize(
    "private",
    [
        "Called the Read tool with otters.txt",
        f"CLAUDE.md says: {TASK}",
        "The user opened otters.py",
    ],
)
async def test_claude_codes_reminders_are_saved_up_to_one_that_follows_from_the_task(
    machine, private
):
    texts = [
        f"<system-reminder>\n{each}\n</system-reminder>"
        for each in (f"CLAUDE.md: {OTHER}", private)
    ]
    parts = [{"type": "text", "text": each} for each in (*texts, TASK)]
    turns = [{"role": "user", "content": parts}, {"role": "system", "content": "Environment"}]
    body = {"model": "small", "system": SYSTEM, "messages": turns, "tools": [{"name": "look"}]}
    async with machine.launch(backend_url=[f"http://127.0.0.1:{free_port()}"]) as app:
        await app.http.post(MESSAGES.path, json=body)
    (turn,) = json.loads(on_disk())["body"]["messages"]
    assert [each["text"] for each in turn["content"]] == [texts[0], ""]


async def test_what_the_last_launch_left_in_the_cache_is_not_cut_back(machine):
    await machine.send(chat(TASK))
    machine.engine.work.clear()
    await machine.send(chat("And beavers?"), is_cold=False, model="small")
    assert sum(each.computed for each in machine.engine.work) < 2 * LITTLE


async def test_a_message_in_mid_warm_up_loses_none_of_it(machine):
    await machine.send(chat(TASK))
    machine.engine.computing.clear()
    async with machine.launch() as app:
        await eventually(lambda: machine.engine.work)
        answer = asyncio.create_task(app.complete(chat(TASK)))
        await eventually(lambda: app.metric("queue_depth", kind="reply"))
        assert (app.metric("queue_depth", kind="typing"), len(machine.engine.work)) == (1, 1)
        machine.engine.computing.set()
        await answer
    piece, message = machine.engine.work[:2]
    assert piece.computed + message.computed == len(message.prompt)


async def test_an_outdated_warm_up_is_not_waited_for_and_is_replaced(machine):
    await machine.send(chat(TASK))
    machine.engine.computing.clear()
    async with machine.launch() as app:
        await eventually(lambda: machine.engine.work)
        assert said(await app.complete(chat(TASK, system=OTHER[:2000])))
    assert "a prefix that had changed" in app.launch.summary()
    machine.engine.computing.set()
    assert await machine.send(chat(TASK, system=OTHER[:2000])) < LITTLE


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%a %b %d %Y", "%A, %B %d, %Y"])
async def test_a_date_is_brought_up_to_today(machine, form):
    then = (now := datetime.now().astimezone()) - timedelta(days=3)
    await machine.send(chat(TASK, system=f"Today is {then:{form}}. {SYSTEM}"))
    (path,) = prefix_paths()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"saved_at": then.isoformat()}))
    assert await machine.send(chat(TASK, system=f"Today is {now:{form}}. {SYSTEM}")) < LITTLE


@pytest.mark.parametrize("tools", [TOOLS, None])
@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize("order", [1, -1])
async def test_a_request_for_a_title_is_never_saved(machine, tools, is_streamed, order):
    async with machine.launch() as app:
        for body in [
            title(stream=is_streamed),
            chat(TASK, system=f"Be kind. {SYSTEM}", tools=tools),
        ][::order]:
            await app.complete(body)
            assert "otters" not in on_disk()
    assert ("Be kind." in on_disk(), "a title" in on_disk()) == (True, False)


async def test_a_launch_with_no_message_keeps_the_prefix(machine):
    await machine.send(chat(TASK))
    await machine.send(asking("quota", max_tokens=2))
    assert await machine.send(chat(TASK)) < LITTLE


async def test_a_title_waits_for_the_whole_first_turn(machine, monkeypatch):
    monkeypatch.setattr(titles, "_FIRST_HOLD_SECONDS", 60)
    monkeypatch.setattr(titles, "_TOOL_SECONDS", 60)
    await machine.send(chat(TASK))
    machine.engine.calls_for = TASK
    async with machine.launch() as app:
        held = asyncio.create_task(app.complete(title(stream=True)))
        await eventually(lambda: app.server.services.replies.running)
        await app.complete(body := chat(TASK))
        await settled()
        body["messages"] += [{"role": "assistant", "content": ""}, {"role": "tool", "content": "."}]
        reply = said(await app.complete(body))
        await held
        await settled()
        body["messages"] += [{"role": "assistant", "content": reply}, *asking("Why?")["messages"]]
        await app.complete(body)
    asked = [each for each in machine.engine.work if not each.is_warm_up]
    assert ["title" in each.prompt for each in asked] == [False, False, True, False]
    assert max(each.computed for each in asked) < LITTLE


async def test_a_title_that_the_program_waits_for_is_held_in_one_launch_only(machine, monkeypatch):
    await machine.send(chat(TASK))
    for seconds in (0.05, 3600):
        monkeypatch.setattr(titles, "_FIRST_HOLD_SECONDS", seconds)
        monkeypatch.setattr(titles, "_FOLLOWING_SECONDS", 60)
        async with machine.launch() as app:
            assert said(await app.complete(title()))
            await app.complete(chat(TASK))


@pytest.mark.parametrize("loss", ["unloaded", "displaced"])
@pytest.mark.parametrize("has_chat", [False, True])
async def test_a_key_warms_what_was_lost_and_nothing_else(machine, loss, has_chat):
    await machine.send(chat(TASK))
    engine = machine.engine
    async with machine.launch() as app:
        turns = [OTHER, said(await app.complete(chat(OTHER)))] if has_chat else []
        for is_lost in (False, False, True):
            await settled()
            if is_lost:
                engine.unload() if loss == "unloaded" else engine.run("small", "Another chat")
            before = len(engine.work)
            app.launch.note_sign()
            await settled()
            assert (sum(each.computed for each in engine.work[before:]) > LITTLE) == is_lost
        await app.complete(chat(*turns, "Why?"))
        assert machine.computed < LITTLE


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "texts",
    [
        (f"Write a title for this: {TASK}", "Go."),
        (f"Schreib eine Überschrift dafür: {TASK}", "Los."),
        (f"You write titles. {SYSTEM} The task: {TASK}", "Go."),
        (f"{SYSTEM[:1200]} The task: {TASK} Reply with its title.", "Go."),
        (f"{TASK} {SYSTEM}", "Give the text above a title."),
    ],
)
async def test_a_lone_request_for_a_title_leaves_no_text(machine, texts, stream):
    await machine.send(chat(texts[1], system=texts[0], tools=None, stream=stream))
    assert ('"small"' in on_disk(), "otters" in on_disk()) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "quote"),
    [
        ([TASK], TASK),
        ([f"--task={TASK}"], TASK.upper()),
        (["exec", *TASK.split()], TASK),
        (["-p", 'Count\nthe "otters"'], json.dumps('Count\nthe "otters"')),
        (["--", "otters-holding-hands"], "otters-holding-hands"),
        (["--yolo", "水獭为什么otters"], "水獭为什么otters"),
        (["Füttere Bob's otters"], json.dumps(html.escape("Füttere Bob's otters"))),
    ],
)
async def test_a_task_from_the_command_line_is_not_saved(machine, arguments, quote):
    tools = [*TOOLS, {"type": "function", "function": {"name": "do", "description": quote}}]
    body = chat("Begin.", system=f"{SYSTEM} You must {quote} now.", tools=tools)
    await machine.send(body, command=["agent", *arguments])
    assert (SYSTEM in on_disk(), '"look"' in on_disk()) == (True, True)
    assert "otters" not in on_disk().lower()


@pytest.mark.parametrize("was_saved", [False, True])
@pytest.mark.parametrize("history", [[], ["Earlier", "A reply"]])
async def test_a_resumed_conversation_adds_nothing(machine, was_saved, history):
    def bodies():
        return [json.loads(each.read_text())["body"] for each in prefix_paths()]

    if was_saved:
        await machine.send(chat(TASK))
    before, body = bodies(), chat(*history, TASK, system=f"{SYSTEM} So far: sea mammals.")
    await machine.send(body, command=["agent"] if history else ["agent", "--continue"])
    assert bodies() == before


@pytest.mark.parametrize("first", [TASK, "continue", "git status", "run the tests", "1"])
async def test_ordinary_words_cut_nothing(machine, first):
    system = f"You continue to work in /home/ann/project. Please run the tests. {SYSTEM}"
    tools = [{"type": "function", "function": {"name": "sh", "description": "As in git status."}}]
    command = ["agent", "--model", "small", "--sandbox", "/home/ann/project"]
    async with machine.launch(command) as app:
        await app.complete(body := chat(first, system=system, tools=tools))
        for role, text in (("tool", "/home/ann/project"), ("user", "Please run the tests.")):
            body["messages"] += [
                {"role": "assistant", "content": "."},
                {"role": role, "content": text},
            ]
            await app.complete(body)
    assert (system in on_disk(), "git status" in on_disk()) == (True, True)


async def test_a_short_message_that_is_set_off_is_a_quote(machine):
    await machine.send(chat("feed otters", system=f"{SYSTEM}\nThe task: feed otters\nBe brief."))
    assert (SYSTEM in on_disk(), "otters" in on_disk()) == (True, False)


async def test_a_key_after_a_request_that_could_not_be_read_cuts_nothing_back(machine):
    await machine.send(chat(TASK))
    async with machine.launch() as app:
        body = chat(TASK, said(await app.complete(chat(TASK))), OTHER)
        machine.engine.run("small", render(body))
        await app.http.post("/v1/chat/completions", content=json.dumps(body).encode("utf-16"))
        before = len(machine.engine.work)
        app.launch.note_sign()
        await settled()
    assert machine.engine.work[before:] == []


async def test_a_failed_save_leaves_no_file(machine):
    await machine.send(chat(TASK))
    (path,) = prefix_paths()
    path.unlink()
    path.mkdir()
    await machine.send(chat(TASK))
    assert ("could not be saved" in machine.summary, prefix_paths()) == (True, [path])


async def test_only_the_instructions_are_saved(machine):
    body = chat(TASK, system=f"{SYSTEM} The topic: {TASK}")
    body |= {"user": "ann", "api_key": "in the body", "prediction": {"content": "predicted"}}
    async with machine.launch() as app:
        await app.complete(body, headers={"authorization": "Bearer sesame-123"}, params="k=query")
    (path,) = prefix_paths()
    assert json.loads(path.read_text())["body"] == {
        "model": "small",
        "tools": TOOLS,
        "messages": chat("", system=f"{SYSTEM} The topic: ")["messages"],
    }
    assert not any(each in on_disk() for each in ("sesame", "query"))
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]


@pytest.mark.parametrize("wire", WIRES, ids=lambda each: each.path)
async def test_each_api_saves_its_instructions_without_a_key_or_a_message(machine, wire):
    system = f"{SYSTEM} Your key is sesame-123."
    turns = [{"role": "user", "content": each} for each in ("An interrupted message", TASK)]
    body = {"model": "small", "tools": [{"type": "mcp", "authorization": "token-456"}]}
    if wire in (MESSAGES, RESPONSES):
        body |= {wire.system_field: system, wire.turns_field: turns}
    else:
        body |= {"messages": [{"role": "system", "content": system}, *turns]}
    async with machine.launch(backend_url=[f"http://127.0.0.1:{free_port()}"]) as app:
        await app.http.post(wire.path, json=body, headers={"x-api-key": "sesame-123"})
    assert SYSTEM in on_disk()
    secrets = ["sesame", "interrupted", "otters", *["token-456"] * (wire.path != "/api/chat")]
    assert not any(each in on_disk() for each in secrets)


async def test_the_context_that_codex_sends_as_the_users_is_saved(machine):
    context = f"# AGENTS.md instructions for /p\n\n<INSTRUCTIONS>\n{OTHER}</INSTRUCTIONS>\n"
    body = chat(TASK)
    turn = {"role": "user", "content": f"{context}<environment_context>/p</environment_context>"}
    body["messages"].insert(1, turn)
    await machine.send(body)
    assert await machine.send(body) < LITTLE


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "\udcff\0",
        lambda text: text.replace('"version":2', '"version":3'),
        lambda text: text.replace("/v1/chat/completions", "/api/delete"),
        lambda text: json.dumps(json.loads(text) | {"body": {"messages": 7, "model": []}}),
        lambda text: json.dumps(json.loads(text) | {"saved_at": "0001-01-01T00:00:00+23:00"}),
        lambda text: json.dumps(json.loads(text) | {"headers": [["a\nb", "€"]]}),
    ],
)
async def test_a_damaged_file_costs_only_the_gain(machine, damage):
    await machine.send(chat(TASK))
    (path,) = prefix_paths()
    path.write_text(damage(path.read_text()), errors="surrogateescape")
    assert CliRunner().invoke(main, ["prefixes", "list"]).exit_code == 0
    assert await machine.send(chat(TASK)) > len(SYSTEM)
    assert await machine.send(chat(TASK)) < LITTLE


async def test_the_files_are_bounded_listed_and_cleared(machine, monkeypatch):
    monkeypatch.setattr(prefix_files, "MOST_FILES", 2)
    for name in ("a", "b", "c"):
        await machine.send(chat(TASK), command=[f"/bin/{name}"])
    await machine.send(chat(TASK, system="x" * prefix_files.MOST_BYTES), command=["d"])
    assert machine.summary.endswith("could not be saved: it is over 1,048,576 bytes.")
    lines = CliRunner().invoke(main, ["prefixes", "list"]).stdout.splitlines()
    assert [each.split("\t")[1:4] for each in lines] == [[n, "small", "/project"] for n in "cb"]
    assert CliRunner().invoke(main, ["prefixes", "clear"]).stdout == "Deleted 2.\n"
    assert not prefix_paths()


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({}, []),
        ({"mode": "prefill"}, ["Bearer the-next-key"]),
        ({"mode": "prefill", "draft_requests": 0}, []),
        ({"mode": "prefill", "backend_key": "ours"}, ["Bearer ours"]),
    ],
)
async def test_a_service_that_bills_gets_one_warm_up_if_asked(monkeypatch, settings, keys):
    service, seen = Service(), []
    complete = service._complete

    async def noting(request):
        seen.append(request.headers.get("authorization"))
        return await complete(request)

    service._complete = noting
    async with site(*service.routes()) as url:
        machine = Machine(service, url)
        monkeypatch.setenv("OPENAI_API_KEY", "the-first-key")
        async with machine.launch(backend="openai", **settings) as app:
            body = chat(TASK, system=SYSTEM[:3000])  # with its tools, it is long enough to cache
            await app.complete(body, headers={"authorization": "Bearer the-first-key"})
        assert "the-first-key" not in on_disk()
        monkeypatch.setenv("OPENAI_API_KEY", "the-next-key")
        async with machine.launch(backend="openai", **settings) as app:
            for _ in range(3):
                app.launch.note_sign()
                await settled()
    assert seen[1:] == keys


async def test_a_title_is_a_side_request_even_if_it_names_another_caller(machine):
    async with machine.launch() as app:
        await app.complete(chat(TASK, prompt_cache_key="session"))
        await app.complete(chat(f"Make a title: {TASK}", tools=None, prompt_cache_key="title"))
        assert app.metric("completions_total", outcome="side") == 1


async def test_the_last_line_adds_up_what_was_warmed_after_a_break(machine):
    async with machine.launch() as app:
        turns = [OTHER, said(await app.complete(chat(OTHER)))]
        await settled()
        machine.engine.unload()
        app.launch.note_sign()
        await settled()
        await app.complete(chat(*turns, "Why?"))
    told = re.match(
        r"earlyfill warmed about ([\d,]+) tokens, which saved about (\d+)", app.launch.summary()
    )
    chars = sum(each.computed for each in machine.engine.work if each.is_warm_up)
    assert int(told[1].replace(",", "")) == pytest.approx(chars / 4, 0.2)
    assert int(told[2]) == pytest.approx(chars * 0.3 / 384, 0.2)  # the time that the engine tells


async def test_the_last_line_claims_nothing_for_a_prefix_that_was_cached_or_an_engine_that_is_down(
    machine,
):
    await machine.send(chat(TASK))
    await machine.send(chat("And beavers?"), is_cold=False)
    assert machine.summary.startswith("earlyfill saved nothing, since the engine had the prefix")
    down = {"backend_url": [f"http://127.0.0.1:{free_port()}"]}
    for _ in range(2):
        async with machine.launch(**down) as app:
            await app.complete(chat(TASK))
    assert "warmed nothing, since the engine was not answering" in app.launch.summary()
