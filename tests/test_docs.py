"""Keeps the references in step with the code."""

import inspect
import re
from pathlib import Path
from typing import get_args

import pytest

import earlyfill
from earlyfill import Settings, protocol
from earlyfill.cli import main
from earlyfill.client.connection import Client
from earlyfill.metrics import Metrics
from frontend.generate_protocol import typescript

ROOT = Path(__file__).parents[1]
UNLISTED = ("Settings", "TextBox", "Usage")  # whose arguments are listed elsewhere, or are ours


def page(name):
    return (ROOT / "docs" / name).read_text()


def rows(name):
    """A table row's other cells, by each name in its first."""
    cells = (line.split("|")[1:-1] for line in page(name).splitlines() if line.startswith("| `"))
    return {key: rest for first, *rest in cells for key in re.findall(r"`([^`]+)`", first)}


def test_every_setting_is_listed_with_its_default():
    listed = rows("settings.md")
    flags = {option.opts[0]: option.name for option in main.get_command(None, "serve").params}
    secrets = {
        f"EARLYFILL_{name.upper()}" for name in Settings.model_fields.keys() - flags.values()
    }
    assert listed.keys() == flags.keys() | secrets | {"EARLYFILL_TOKEN"}
    for flag, name in flags.items():
        if default := Settings.model_fields[name].default:
            assert f"`{default}`".lower() in listed[flag][0].lower(), flag


def test_the_files_that_a_keystroke_passes_exist():
    folders = ("earlyfill", "frontend/src", "tests")
    sources = [str(path) for folder in folders for path in (ROOT / folder).rglob("*")]
    for name in re.findall(r"`([\w/]+\.(?:py|ts))`", page("../CONTRIBUTING.md")):
        assert any(source.endswith(f"/{name}") for source in sources), name


def test_every_flag_of_bench_is_listed():
    for option in main.get_command(None, "bench").params:
        assert f"`{option.opts[0]}" in page("benchmarks.md")


def test_every_message_is_listed_with_its_fields():
    listed = rows("protocol.md")
    for message in (*get_args(protocol.ClientMessage), *get_args(protocol.ServerMessage)):
        fields = re.findall(r"`(\w+)`", listed[message.model_fields["type"].default][0])
        assert {"type", *fields} == message.model_fields.keys()
    assert (
        protocol.Stats.model_fields.keys() | protocol.Options.model_fields.keys() <= listed.keys()
    )


def test_every_error_code_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "earlyfill").rglob("*.py"))
    codes = set(re.findall(r'(?:EarlyfillError\(\s*|Error\(code=)"(\w+)"', source))
    assert codes - rows("protocol.md").keys() == {"deleted", "withdrawn"}  # the Python client's own


def test_every_metric_is_listed():
    names = {family.name for family in Metrics().registry.collect() if "earlyfill" in family.name}
    listed = {f"earlyfill_{name.removesuffix('_total')}" for name in rows("deployment.md")}
    assert names <= listed


@pytest.mark.parametrize(
    "path", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


def test_the_typescript_types_are_those_of_the_python_ones():
    generated = (ROOT / "frontend/src/client/messages.ts").read_text()
    assert generated == typescript(), "Run make protocol."
    assert "reply_prefix?: string" in generated


@pytest.mark.parametrize(
    "public",
    [getattr(earlyfill, name) for name in earlyfill.__all__ if name not in UNLISTED]
    + [Client.input, Client.submit, Client.cancel]
    + [earlyfill.Speculator.box, earlyfill.TextBox.update, earlyfill.TextBox.submit],
)
def test_a_docstring_names_every_argument(public):
    arguments = inspect.signature(public).parameters if public is not earlyfill.SetupError else ()
    for name in set(arguments) - {"self", "_wait_for_submit"}:
        assert f"{name}:" in public.__doc__ or f"`{name}`" in public.__doc__, name


def test_every_export_is_listed():
    assert {f"`{name}`" for name in earlyfill.__all__} <= set(
        re.findall(r"`\w+`", page("python.md"))
    )
