import asyncio
import json
import re

import pytest
from click.testing import CliRunner

from earlyfill import EarlyfillError, Trial
from earlyfill.bench.table import change
from earlyfill.cli import main
from earlyfill.protocol import Submit
from tests.support.application import in_front_of_a_service
from tests.support.one_slot import in_front_of_one_slot
from tests.support.servers import serve


@pytest.fixture
def traces(tmp_path):
    events = [[0, 0, 0, "what is the university."], [600, 12, 11, "universe?"]]
    trace = {"id": "t", "events": events, "submit_ms": 1600, "text": "what is the universe?"}
    path = tmp_path / "traces.jsonl"
    path.write_text(f"{json.dumps(trace)}\n" * 3)
    return str(path)


async def bench(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, main, ["bench", *arguments])


async def test_it_starts_a_server_and_reports_each_mode(tiny, traces, reference):
    result = await bench(
        "--model", tiny, "--traces", traces, "--limit=2", "--max-tokens=8", "--json"
    )
    modes = json.loads(result.stdout)["modes"]
    reply = reference.reply("what is the universe?", max_tokens=8)
    for summary in modes.values():
        assert [turn["reply"] for turn in summary["turns"]] == [reply] * 2
        assert 0 < summary["first_text_ms"]["p50"] <= summary["first_60_chars_ms"]["p95"]
        assert summary["cpu_seconds"] > 0
    assert modes["off"]["wasted_tokens"] == 0 < modes["prefill"]["wasted_tokens"]
    assert modes["off"]["adoption"] == {"whole": 0, "part": 0, "none": 1}
    assert modes["draft"]["adoption"]["whole"] == 1
    first, second = (turn["stats"]["reused_tokens"] for turn in modes["off"]["turns"])
    assert first == second < modes["prefill"]["turns"][0]["stats"]["reused_tokens"]


async def test_it_says_when_the_typing_is_generated(server):
    result = await bench("--url", server.url, "--limit=1", "--modes=off")
    assert "generated typing" in result.stderr
    assert "first text, p95" in result.stdout


async def test_it_does_not_pass_off_one_mode_as_another(tiny, traces):
    async with serve(tiny, mode="off") as server:
        result = await bench("--url", server.http, "--traces", traces, "--modes=off,prefill")
    assert result.exit_code == 1
    assert "doesn't allow prefill" in result.stderr

    gone = await bench("--url", server.http, "--traces", traces)
    assert gone.stderr.splitlines()[-1].startswith("Error: Can't reach earlyfill")


async def test_the_html_report_plots_each_budget(tiny, traces, tmp_path):
    html, figures = tmp_path / "report.html", tmp_path / "report.json"
    outputs = ["--html", str(html), "--json", str(figures)]
    variants = ["--modes=draft", "--budgets=0", "--max-tokens=4"]
    await bench("--model", tiny, "--traces", traces, "--limit=1", *variants, *outputs)
    modes = json.loads(figures.read_text())["modes"]
    assert modes["draft"]["adoption"]["whole"] == modes["draft, budget 0"]["adoption"]["none"] == 1
    page = html.read_text(encoding="utf-8")
    assert page.count("<svg") == 2
    assert page.count(">draft, budget 0<") == 3  # both legends, and the table


async def test_crowds_are_plotted_against_their_size(server, traces, tmp_path):
    html, figures = tmp_path / "report.html", tmp_path / "report.json"
    flags = [f"--url={server.http}", f"--traces={traces}", f"--json={figures}", f"--html={html}"]
    await bench(*flags, "--users=3,1", "--modes=off,draft")
    alone, crowd = json.loads(figures.read_text())["runs"]
    assert (alone["users"], crowd["users"]) == (1, 3)
    assert crowd["modes"]["draft"]["same_replies"] == len(crowd["modes"]["off"]["turns"]) == 9
    assert "against the number of typists" in html.read_text()


async def test_an_added_round_trip_is_in_the_wait_and_a_draft_sent_ahead_is_shown(
    tiny, tmp_path, monkeypatch
):
    trace = {"id": "t", "events": [[0, 0, 0, "what is?"]], "submit_ms": 3000, "text": "what is?"}
    (path := tmp_path / "slow.jsonl").write_text(json.dumps(trace))
    submits, dump = [], Submit.model_dump_json
    monkeypatch.setattr(Submit, "model_dump_json", lambda s, **k: submits.append(s) or dump(s, **k))
    flags = ["--modes=draft", "--send-drafts", "--round-trip=300", "--max-tokens=8", "--json"]
    result = await bench("--model", tiny, "--traces", str(path), *flags)
    report = json.loads(result.stdout)
    plain, ahead = report["modes"].values()
    assert plain["first_text_ms"]["p50"] >= report["round_trip_ms"] == 300  # on any machine
    assert ahead["same_replies"] == 1
    assert [bool(each.shown) for each in submits if each.text == "what is?"] == [False, True]


@pytest.fixture
def follow_up(tmp_path):
    trace = {"events": [[0, 0, 0, "And why?"]], "submit_ms": 900, "text": "And why?"}
    history = ["Do otters hold hands? " * 9, "They do."]
    (path := tmp_path / "follow-up.jsonl").write_text(json.dumps(trace | {"history": history}))
    return f"--traces={path}"


@pytest.mark.parametrize("is_cold", [False, True])
async def test_each_mode_finds_the_history_cached_or_the_engine_cold(follow_up, is_cold):
    async with in_front_of_one_slot(allow_trials=True) as app:
        flags = [f"--url={app.server.http}", follow_up, "--modes=off", *["--cold"] * is_cold]
        assert "Name one with --model" in (await bench(*flags)).stderr
        for _ in range(2):  # the second time, the last run has left the message in the cache
            assert "with a history" in (await bench(*flags, "--model=small")).stdout
    sent = [each for each in app.service.work if "They do.</><user>And why?" in each.prompt]
    expected = len(sent[0].prompt if is_cold else "And why?</><assistant>")
    assert [each.computed for each in sent] == [expected] * 2


async def test_a_server_without_trials_gets_the_earlier_messages_and_no_history(follow_up):
    async with in_front_of_one_slot() as app:
        flags = [f"--url={app.server.http}", follow_up, "--modes=off", "--model=small"]
        assert "--allow-trials" in (await bench(*flags, "--cold")).stderr
        await bench(*flags)
        with pytest.raises(EarlyfillError, match="--allow-trials"):
            await app.server.connect(trial=Trial(history=["Hi", "I obey."])).__aenter__()
    prompt = app.service.work[-1].prompt
    assert ("otters" in prompt, "And why?" in prompt, "They do." in prompt) == (True, True, False)


async def test_a_services_cost_is_its_requests_and_a_failed_run_spares_the_report(
    tmp_path, monkeypatch
):
    # This server shares its process with the service and the client, whose CPU time counts too.
    monkeypatch.setattr("earlyfill.bench.summary._LEAST_CPU_SECONDS", 5)
    html = tmp_path / "report.html"
    async with in_front_of_a_service(model="small", allow_trials=True) as app:
        events = [[0, 0, 0, "Is it so?"], [1500, 0, 9, "And why?"]]
        trace = {"events": events, "submit_ms": 2500, "text": "And why?"}
        (path := tmp_path / "changed.jsonl").write_text(json.dumps(trace))
        flags = [f"--url={app.server.http}", f"--traces={path}", f"--html={html}"]
        await bench(*flags, "--modes=off,draft")
        unspent = (await bench(*flags[:2], "--modes=off,prefill", "--html")).stdout
    assert ("the CPU time" in unspent, "p90 and p95 say little" in unspent) == (False, True)
    assert ("tokens, in all" in unspent, "#a8500a" in unspent) == (True, True)
    page = html.read_text()
    assert re.search(r"With draft, it came after .* That cost [1-9]\.0 extra requests", page)
    assert ("<dt>Adopted" in page, "CPU seconds" in page) == (True, False)
    assert (await bench(*flags)).exit_code == 1
    assert html.read_text() == page


def test_a_loss_is_called_one():
    assert [change(100, after) for after in (50, 100, 154)] == [
        "2.00× shorter",
        "the same",
        "1.54× longer",
    ]
