"""This module picks the engine and the model for a launch, and asks only if it has to."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal, NamedTuple

import click
from pydantic import BaseModel

from ..discovery import Engine, identify, is_earlyfill
from ..errors import SetupError
from ..private_files import cache_folder, read_as, write_whole
from ..settings import without_secrets
from .variables import address_of

# Ollama; llama-server, llama-swap and mlx_lm.server; LM Studio; vLLM.
_USUAL_PORTS = (11434, 8080, 1234, 8000)
_MOST_NAMES = 8


class Choice(NamedTuple):
    engine: Engine
    model: str


class _Remembered(BaseModel):
    version: Literal[1] = 1
    url: str
    model: str


def find_engines(variables: Mapping[str, str], backend: str | None) -> list[Engine]:
    """Return those of this kind that are running. With none, this raises SetupError."""
    named = variables.get("OLLAMA_HOST", "").strip() if backend in (None, "ollama") else ""
    urls = [address_of(named, True)] if named else [f"http://127.0.0.1:{n}" for n in _USUAL_PORTS]
    with ThreadPoolExecutor() as threads:  # Windows takes two seconds to refuse a connection
        servers = [*filter(None, threads.map(identify, urls))]
    servers = [each for each in servers if named or not is_earlyfill(each.url)]
    engines = [each for each in servers if each.backend != "openai"]
    if found := [each for each in engines if backend in (None, each.backend)]:
        return found
    unknown = [each for each in servers if each.models and each not in engines]  # no other site
    if unknown and backend in (None, "self-hosted"):
        return unknown
    if named:
        raise SetupError(f"No engine answers at {urls[0]}, which OLLAMA_HOST names. Start it.")
    ports = ", ".join(map(str, _USUAL_PORTS))
    raise SetupError(
        f"Found no {backend or 'engine'} on the ports {ports} of this machine. Start one, give "
        "--backend-url, or give --backend local for the embedded engine."
    )


def engine_with(engines: list[Engine], model: str) -> Engine:
    """Raise SetupError if the model is sure to be missing."""
    having = [each for each in engines if each.model(model)]
    if engine := next(iter(having + [each for each in engines if not each.lists_all]), None):
        return engine
    names = [each.name for engine in engines for each in engine.models]
    listed = ", ".join(names[:_MOST_NAMES]) + " and more" * (len(names) > _MOST_NAMES)
    raise SetupError(f"{_places(engines)} has no model {model}. It has {listed or 'none'}.")


def choose(engines: list[Engine], is_required: bool) -> Choice | None:
    """Return the only model, the only loaded one, or the one that the user picks."""
    offered = [(engine, each) for engine in engines for each in engine.models if each.is_offered]
    choices = [Choice(engine, each.name) for engine, each in offered]
    loaded = [Choice(engine, each.name) for engine, each in offered if each.is_loaded]
    path = cache_folder("engines") / "choice.json"
    last = read_as(_Remembered, path)
    remembered = [
        c
        for c in choices
        if last and (without_secrets(c.engine.url), c.model) == (last.url, last.model)
    ]
    if only := next((each for each in (choices, loaded, remembered) if len(each) == 1), None):
        return only[0]
    if choices and os.isatty(0) and os.isatty(2):
        choice = _ask(choices)
        with suppress(OSError):
            data = _Remembered(
                url=without_secrets(choice.engine.url), model=choice.model
            ).model_dump_json()
            write_whole(path, data.encode())
        return choice
    if is_required:
        names = ", ".join(each.model for each in choices[:_MOST_NAMES])
        has = f"has several models: {names}" if choices else "lists no model to chat with"
        raise SetupError(f"{_places(engines)} {has}. Name one with --model.")
    return None


def _ask(choices: list[Choice]) -> Choice:
    for number, (engine, model) in enumerate(choices, 1):
        name = model if model.isprintable() else repr(model)
        click.echo(f"{number:3}  {name}  ({engine.product})", err=True)
    question = "Which model? The answer is remembered, and --model overrides it"
    number = click.prompt(question, type=click.IntRange(1, len(choices)), default=1, err=True)
    return choices[number - 1]


def _places(engines: list[Engine]) -> str:
    return " or ".join(each.place for each in engines)
