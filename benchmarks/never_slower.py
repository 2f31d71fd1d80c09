"""Runs whole sessions on each engine alone and through earlyfill, and prints each cell.

Options choose a part of the table. Cells are kept in the output folder, so parts add up.
"""

import asyncio
import itertools
import json
import os
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import click

from .cache_models import FAMILIES, write_model
from .ollama import Ollama, start_ollama
from .ollama_shim import MODEL
from .page import number, table
from .run import Run
from .sessions import SESSIONS, Session, cold_start
from .stages import ENGINES, cold_stage

_LAYERS, _TYPISTS = 6, (1.0, 5.0)


class Cell(NamedTuple):
    engine: str
    model: str
    session: str
    typing_seconds: float
    alone: float  # seconds to the first text, for the typed message that earlyfill does worst on
    through: float
    bare: float | None  # after one bare warm-up, in a cold start
    tokens_alone: int
    tokens: int

    @property
    def share_of_bound(self) -> float:
        return self.through / min(1.1 * self.alone + 0.3, 1.5 * (self.bare or self.alone) + 0.3)

    def row(self) -> list[str]:
        waits = " → ".join(number(1000 * each) for each in (self.alone, self.through))
        bare = f" ({number(1000 * self.bare)})" if self.bare else ""
        case = f"{self.engine}, {self.model}: {self.session}, typed for {self.typing_seconds:g} s"
        tokens = f"{self.tokens_alone:,} → {self.tokens:,}"
        return [case, waits + bare, f"{self.share_of_bound:.2f}", tokens]


async def run_session(
    engine: str,
    kind: str,
    gguf: Path,
    ollama: Ollama,
    name: str,
    way: str,
    *flags: str,
    **habits: Any,
) -> tuple[list[float], int]:
    """Return the waits of a session on an engine that starts cold, and the tokens it computed."""
    with TemporaryDirectory() as folder, patch.dict(os.environ, XDG_CACHE_HOME=folder):
        async with cold_stage(engine, kind, gguf, ollama, *flags) as stage:
            session = Session(
                getattr(stage, way), random.Random(f"{engine} {kind} {name}"), **habits
            )
            await SESSIONS[name](session)
            return session.waits, await stage.computed()


def measure(run: Run) -> str:
    sessions = list(SESSIONS)[: run.capped(len(SESSIONS))]
    return _summary(_measure(run.output, ENGINES, FAMILIES, sessions, _LAYERS, _TYPISTS))


def _measure(
    output: Path,
    engines: Iterable[str],
    kinds: Iterable[str],
    names: Iterable[str],
    layers: int,
    typists: Sequence[float],
) -> list[Cell]:
    path = output / f"never-slower-{layers}.json"
    cells = (
        {tuple(each[:4]): Cell(*each) for each in json.loads(path.read_text())}
        if path.exists()
        else {}
    )
    with start_ollama(OLLAMA_DEBUG="1") as ollama:
        for kind in kinds:
            ollama.add(MODEL, gguf := write_model(kind, ollama.folder, layers))
            for engine, name in itertools.product(engines, names):
                for cell in asyncio.run(_cells(engine, kind, gguf, ollama, name, typists)):
                    cells[tuple(cell[:4])] = cell
                    click.echo(" | ".join(cell.row()))
                path.write_text(json.dumps([*cells.values()]))
    return [*cells.values()]


async def _cells(
    engine: str, kind: str, gguf: Path, ollama: Ollama, name: str, typists: Sequence[float]
) -> list[Cell]:
    async def run(way: str, seconds: float, **habits: Any) -> tuple[list[float], int]:
        return await run_session(
            engine, kind, gguf, ollama, name, way, typing_seconds=seconds, **habits
        )

    cells, (alone, tokens_alone) = [], await run("directly", 0.01)  # the engine ignores typing
    for seconds in typists:
        (waits, tokens), bare = await run("through", seconds), None
        if SESSIONS[name] is cold_start:
            (bare,), _ = await run("directly", seconds, sends_bare_warm_up=True)
        worst = max(zip(alone, waits, strict=True), key=lambda pair: pair[1] - 1.1 * pair[0])
        cells.append(Cell(engine, kind, name, seconds, *worst, bare, tokens_alone, tokens))
    return cells


def _summary(cells: list[Cell]) -> str:
    rows = []
    for engine in ENGINES:
        if ours := [each for each in cells if each.engine == engine]:
            within = sum(c.share_of_bound <= 1 and c.tokens <= 1.5 * c.tokens_alone for c in ours)
            cold = [c for c in ours if c.bare and c.typing_seconds == max(_TYPISTS)] or ours
            waits = (median(c.alone for c in cold), median(c.through for c in cold))
            rows.append([
                engine,
                f"{within} of {len(ours)}",
                f"{max(c.tokens / c.tokens_alone for c in ours):.2f}×",
                " → ".join(number(1000 * each) for each in waits),
            ])  # fmt: skip
    worst = [
        max(cells, key=lambda c: c.share_of_bound),
        max(cells, key=lambda c: c.tokens / c.tokens_alone),
    ]
    headings = ["engine", "cells within the bounds", "most tokens", "a slow typist's cold start"]
    details = [
        "worst cell for the wait, and for the tokens",
        "first text",
        "share of its bound",
        "tokens",
    ]
    return f"{table(headings, rows)}\n\n{table(details, (each.row() for each in worst))}"


@click.command(help=__doc__)
@click.option("--engine", "engines", multiple=True, type=click.Choice(ENGINES), default=ENGINES)
@click.option(
    "--model", "kinds", multiple=True, type=click.Choice([*FAMILIES]), default=[*FAMILIES]
)
@click.option(
    "--session", "names", multiple=True, type=click.Choice([*SESSIONS]), default=[*SESSIONS]
)
@click.option("--layers", default=_LAYERS, help="30 gives the size of SmolLM2-135M.")
@click.option("--typing", "typists", multiple=True, type=float, default=_TYPISTS, help="Seconds.")
@click.option(
    "--output", type=click.Path(file_okay=False, path_type=Path), default="build/benchmarks"
)
def main(output: Path, **part: Any) -> None:
    output.mkdir(parents=True, exist_ok=True)
    click.echo(_summary(_measure(output, **part)))


if __name__ == "__main__":
    main()
