"""`earlyfill bench`."""

import asyncio
from contextlib import nullcontext
from pathlib import Path
from typing import TextIO

import click
from pydantic_core import to_json
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..bench.replay import replay_all
from ..bench.summary import summarise
from ..bench.table import table
from ..bench.target import Target, start_server
from ..bench.traces import generate_traces, read_traces
from ..protocol import MODES, Mode, Options


def _modes(_context: click.Context, _flag: click.Parameter, value: str) -> list[Mode]:
    names = value.replace(",", " ").split()
    if not names or set(names) - set(MODES):
        raise click.BadParameter(f"choose from {', '.join(MODES)}.")
    return [mode for mode in MODES if mode in names]


@click.command()
@click.option("--traces", type=Path, metavar="FILE", help="Typing traces; else it makes some up.")
@click.option("--limit", type=click.IntRange(1), help="Replay only the first so many.")
@click.option("--modes", default="off,prefill", callback=_modes, help="The modes to compare.")
@click.option("--url", help="A server that is already running; else it starts one.")
@click.option("--model", help="The model of the server that it starts.")
@click.option("--max-tokens", type=click.IntRange(1), default=128, help="The longest reply.")
@click.option("--temperature", type=click.FloatRange(0, 100), default=0.0, help="0 is greedy.")
@click.option("--seed", default=0, help="The sampling seed, the same in every mode.")
@click.option(
    "--json",
    "json_file",
    type=click.File("w", encoding="utf-8", lazy=False),
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write every measurement as JSON, to FILE or to standard output.",
)
def bench(
    traces: Path | None,
    limit: int | None,
    modes: list[Mode],
    url: str | None,
    model: str | None,
    max_tokens: int,
    temperature: float,
    seed: int,
    json_file: TextIO | None,
) -> None:
    """Replay typing in real time, and report what the typist would have waited.

    A server that it starts takes its other settings from EARLYFILL_ variables.
    """
    if url and model:
        raise click.UsageError("A running server has its own model: give --url or --model.")
    messages = Console(stderr=True)
    if traces:
        typing = read_traces(traces)[:limit]
    else:
        messages.print("No --traces given, so this replays generated typing.")
        typing = generate_traces(limit) if limit else generate_traces()
    options = Options(max_tokens=max_tokens, temperature=temperature, seed=seed)
    flags = [f"--mode={modes[-1]}", f"--max-tokens={max_tokens}", "--store=memory"]
    flags += [f"--model={model}"] if model else []

    # The bar is redrawn only between replays, so that it takes no time from one.
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with (
        nullcontext(Target.at(url)) if url else start_server(flags) as target,
        Progress(*columns, console=messages, auto_refresh=False) as progress,
    ):
        bar = progress.add_task("Replaying", total=len(typing) * len(modes))

        def advance() -> None:
            progress.update(bar, advance=1, refresh=True)

        results = asyncio.run(replay_all(target, typing, modes, options, advance))

    report = summarise(traces.name if traces else "generated typing", results)
    json_on_stdout = json_file is not None and json_file.name == "<stdout>"
    (messages if json_on_stdout else Console()).print(table(report))
    if json_file:
        click.echo(to_json(report, indent=2).decode(), json_file)
