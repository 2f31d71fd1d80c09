import json
import re

import pytest
from click.testing import CliRunner

from benchmarks import readme
from benchmarks.__main__ import SECTIONS, main
from benchmarks.page import BLOCK, PAGE
from benchmarks.run import KINDS, Run
from earlyfill.bench.traces import Trace


def test_the_page_has_figures_for_every_section():
    blocks = list(BLOCK.finditer(PAGE.read_text()))
    assert [block[1] for block in blocks] == list(SECTIONS)
    assert all("| --- |" in block[0] for block in blocks)


def test_the_readme_has_the_pages_figures():
    assert readme.headline(PAGE.read_text()) in readme.README.read_text(), "Run benchmarks.readme."


@pytest.mark.parametrize("kind", KINDS)
def test_generated_typing_adds_up_to_its_text(kind, tmp_path):
    for trace in Run(None, None, tmp_path).traces(kind, 3):
        assert Trace.model_validate_json(trace.model_dump_json()) == trace


def test_the_command_writes_a_page_with_only_its_own_figures(tmp_path):
    text = "What is the capital of France?"
    for kind in ("enter", "click"):
        trace = {"events": [[0, 0, 0, text]], "submit_ms": 500, "text": text}
        (tmp_path / f"{kind}.jsonl").write_text(json.dumps(trace))
    flags = [f"--traces={tmp_path}", f"--output={tmp_path}"]
    result = CliRunner().invoke(main, ["agent", *flags], catch_exceptions=False)
    assert result.exit_code == 0
    blocks = {each[1]: each[0] for each in BLOCK.finditer((tmp_path / PAGE.name).read_text())}
    assert re.findall(r"\| 1 of (\w+) .* 1 of 1 \|", blocks["agent"]) == ["enter", "click"]
    assert "Not measured." in blocks["remote"]


def test_a_section_that_lacks_its_engine_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = CliRunner().invoke(main, ["remote", f"--output={tmp_path}"])
    assert result.exit_code == 1
    assert "There is no ollama on the PATH." in result.stderr
