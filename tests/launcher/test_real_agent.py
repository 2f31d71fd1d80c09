"""In a network of its own, the real pi answers through `earlyfill run -- pi`, with no flag."""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.cache_models import write_model
from benchmarks.llama_server import TOOLS_TEMPLATE
from benchmarks.terminal import ONE_WORD
from tests.support.programs import find_program, with_our_programs

SCRIPT = """
ip link set lo up
earlyfill run -- pi -p Early 2>&1
llama-server "$@" --port 8080 --threads 1 >/dev/null 2>&1 & engine=$!
trap 'kill $engine' EXIT
until "$PYTHON" -c 'import urllib.request as r; r.urlopen("http://127.0.0.1:8080/health")'
do sleep 0.1; done 2>/dev/null
earlyfill run -- pi -p One >one 2>&1 & first=$!
earlyfill run -- pi -p Two >two 2>&1; wait $first
earlyfill run --log-file log -- pi -p Three >three 2>&1
pi --provider mine --model smol -p Alone >alone 2>&1
"""


def test_two_launches_at_once_answer_and_leave_the_users_settings_alone(tmp_path):
    for name in ("pi", "llama-server", "ip"):
        find_program(name)
    mine = {"baseUrl": "http://127.0.0.1:8080/v1", "api": "openai-completions", "apiKey": "none"}
    settings = json.dumps({"providers": {"mine": mine | {"models": [{"id": "smol"}]}}})
    (models := tmp_path / ".pi/agent/models.json").parent.mkdir(parents=True)
    models.write_text(settings)
    flags = ["--model", write_model("plain", tmp_path, layers=2, heads=1), "--alias", "smol"]
    flags += ["--chat-template", TOOLS_TEMPLATE, "--ctx-size", "4096", *ONE_WORD]
    variables = {"PATH": with_our_programs()["PATH"], "HOME": str(tmp_path), "PI_OFFLINE": "1"}
    private = [find_program("unshare"), "--net", *["--map-root-user"] * bool(os.geteuid())]
    result = subprocess.run(
        [*private, "sh", "-c", SCRIPT, "sh", *flags],
        cwd=tmp_path,
        env=variables | {"PYTHON": sys.executable},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith("Error: Found no engine"), result.stderr
    for name in ("one", "two", "three", "alone"):
        assert Path(tmp_path, name).read_text().split()[0] == "the"
    third = next(
        each
        for each in map(json.loads, (tmp_path / "log").read_text().splitlines())
        if "api" in each
    )
    assert third["reused_tokens"] > 0.95 * third["prompt_tokens"]
    assert models.read_text() == settings
    assert not any("earlyfill" in each.read_text() for each in models.parent.glob("*.json"))
