import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from earlyfill.cli import main
from earlyfill.cli.flags import read_settings


@pytest.mark.parametrize("model", ["./no/such/folder", "HuggingFaceTB/no-such-model"])
def test_a_missing_model_gives_one_line(model):
    command = [sys.executable, "-m", "earlyfill", "serve", "--port=0", f"--model={model}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert f"Can't find the model {model}" in line


def test_a_port_in_use_gives_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(main, ["serve", f"--port={taken.getsockname()[1]}"])
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert "already in use" in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-tokens=0"], "--max-tokens (EARLYFILL_MAX_TOKENS)"),
        (["--temperature=nan"], "--temperature"),
        (["--store=mysql://db"], "a file path"),
        (["--store=/"], "Can't open the store /"),
        (
            ["--backend=openai", "--backend-url=http://127.0.0.1:9", "--allow-client-prefix"],
            "no prefix",
        ),
        (["--backend=ollama"], "Give --backend-url"),
        (["--backend=vllm", "--backend-url=localhost:8000"], "like http://"),
        (["--backend-options=[1"], "--backend-options"),
        (["--kv-memory=lots"], "--kv-memory"),
        (["--allow-origin=example.com"], "like https://example.com"),
        (["--system=a", "--system-file=b"], "not both"),
        (["--system-file=no-such-file"], "Can't read no-such-file"),
    ],
)
def test_a_bad_setting_gives_one_line(flags, message):
    (line,) = CliRunner().invoke(main, ["serve", "--port=0", *flags]).stderr.splitlines()
    assert message in line


def test_a_flag_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("EARLYFILL_MAX_TOKENS", "7")
    monkeypatch.setenv("EARLYFILL_PORT", "1")
    monkeypatch.setenv("EARLYFILL_ALLOW_HOST", "a.example, b.example")
    settings = read_settings({"port": "2", "max_tokens": None, "allow_host": ()})
    assert (settings.port, settings.max_tokens) == (2, 7)
    assert settings.allow_host == ("a.example", "b.example")


def test_a_system_file_may_come_from_windows(tmp_path):
    path = tmp_path / "system.txt"
    path.write_bytes(b"\xef\xbb\xbf\r\nBe brief.\r\n\r\nBe kind.\r\n")
    assert read_settings({"system_file": str(path)}).system_prompt == "Be brief.\n\nBe kind."


def test_a_system_file_is_read_once(tmp_path):
    path = tmp_path / "system.txt"
    path.write_text("Be brief.")
    settings = read_settings({"system_file": str(path)})
    first = settings.system_prompt
    path.write_text("Be wordy.")
    assert settings.system_prompt == first == "Be brief."


def test_help_groups_the_flags_and_names_their_values():
    shown = CliRunner().invoke(main, ["serve", "-h"]).output
    remote = shown.partition("Remote engines:")[2].partition("Hooks:")[0]
    assert "--backend-url URL" in remote
    assert "--backend-slots N" in remote
    assert "--model" not in remote
    assert "EARLYFILL_AUTH_SECRET" in shown
    assert "-h, --help" in shown
