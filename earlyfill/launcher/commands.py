"""This module reads what a program's command line tells of it."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path

from ..private_files import cache_folder, name_for
from ..settings import Settings
from .variables import address_of

_RARE_CHARS = 12
_TASK_FLAG = re.compile(r"-p|--(print|prompt|task|goal|message|query)")
_STARTER = re.compile(r"(python[\d.]*|node|bunx?|npx|uvx?|pipx|(ba|z)?sh|ollama)(\.exe)?")
_VERBS = ("run", "launch")
_RESUMING = ("--continue", "--resume", "--session", "-r", "resume")


def program_of(command: Sequence[str]) -> str:
    """Return its name. For one that starts others, such as `node`, that includes the other's."""
    name = Path(command[0]).name
    if not _STARTER.fullmatch(name) or {"-c", "-e"} & {*command[1:2]}:
        return name
    words = (each for each in command[1:] if not each.startswith("-") and each not in _VERBS)
    started = next(words, "")
    return f"{name} {Path(started).name}" if re.fullmatch(r"[\w@./\\:-]+", started) else name


def model_in(command: Sequence[str]) -> str:
    """Return the model that the arguments name, if they do."""
    for before, argument in pairwise(command):
        if argument.startswith("--model="):
            return argument.partition("=")[2]
        if before in ("--model", "-m") and not _STARTER.fullmatch(
            Path(command[0]).name * (before == "-m")
        ):
            return argument
    return ""


def resumes(command: Sequence[str]) -> bool:
    """With a value, `-c` is a script or a setting."""
    pairs = pairwise([*command[1:], "-"])
    return any(a.partition("=")[0] in _RESUMING or (a == "-c" and b[:1] == "-") for a, b in pairs)


def tasks_in(command: Sequence[str]) -> Iterator[str]:
    """Yield the arguments that may be a task: quoted, as loose words, or as one rare word."""
    for before, argument in pairwise(command):
        if argument.startswith("-"):
            before, _, argument = argument.partition("=")
        is_option = before.startswith("-") and before != "--" and not _TASK_FLAG.fullmatch(before)
        is_rare = not argument.isascii() or (len(argument) >= _RARE_CHARS and not is_option)
        if (len(argument.split()) > 1 or is_rare) and not os.path.exists(argument):  # noqa: PTH110
            yield argument
    for is_flag, run in groupby(command[1:], lambda each: each.startswith("-")):
        words = [] if is_flag else list(run)
        # The first ones may be a subcommand, or a flag's value.
        yield from (" ".join(words[at:]) for at in range(min(len(words) - 1, 3)))


def current_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:  # it has been deleted, which the program may not mind
        return Path(os.environ.get("PWD", ""))


def prefix_path(command: Sequence[str], folder: Path, settings: Settings, model: str) -> Path:
    """Return the file of this command's prefix. The model is the one that we have set up."""
    engine = " ".join([settings.backend, *sorted(map(address_of, settings.backend_url))])
    name = name_for(engine, str(folder), *words_of(command), *filter(None, [model]))
    return cache_folder("prefixes") / f"{name}.json"


def words_of(command: Sequence[str]) -> list[str]:
    """An argument of several words is a message, and another one leaves the prefix the same."""
    return [command[0], *(each if len(each.split()) == 1 else "" for each in command[1:])]
