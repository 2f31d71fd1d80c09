"""This module defines `earlyfill bench`."""

import asyncio
import os
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import click
from pydantic_core import to_json
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..bench.network import delayed
from ..bench.replay import Contender, replay_all, replays
from ..bench.summary import summarise
from ..bench.table import table
from ..bench.target import Target, reaching, start_server
from ..bench.traces import generate_traces, read_traces
from ..errors import EarlyfillError, SetupError
from ..protocol import MODES, Mode, Options


def _modes(_context: click.Context, _flag: click.Parameter, value: str) -> list[Mode]:
    names = value.replace(",", " ").split()
    if not names or set(names) - set(MODES):
        raise click.BadParameter(f"choose from {', '.join(MODES)}.")
    return [mode for mode in MODES if mode in names]


def _budgets(_context: click.Context, _flag: click.Parameter, value: str | None) -> list[float]:
    return [click.FloatRange(0, 100)(budget) for budget in (value or "").replace(",", " ").split()]


def _users(_context: click.Context, _flag: click.Parameter, value: str) -> list[int]:
    return sorted(
        {click.IntRange(1, 1000)(each) for each in value.replace(",", " ").split() or [""]}
    )


def _in_a_folder(_context: click.Context, _flag: click.Parameter, path: str | None) -> str | None:
    """A report is written only after a whole run, so that a failed one spares the last report."""
    if path and path != "-" and not os.access(Path(path).parent, os.W_OK):
        raise click.BadParameter(f"{Path(path).parent} is no folder that can be written to.")
    return path


async def _cache_of_trials(
    target: Target, model: str | None, cold: bool
) -> Literal["warm", "cold"] | None:
    """Ask the server what it allows. None means that it takes no trials."""
    try:
        with reaching(target):
            async with target.connect("off", model=model) as client:
                ready = client.ready
    except EarlyfillError as error:
        raise SetupError(f"The server refused: {error.message}") from None
    if not ready.model:
        raise SetupError("The server's engine has several models, or none. Name one with --model.")
    if cold and not ready.trials:
        raise SetupError("--cold needs a server that was started with --allow-trials.")
    return ("cold" if cold else "warm") if ready.trials else None


def _write(path: str, text: str) -> None:
    with click.open_file(path, "w", encoding="utf-8", atomic=True) as file:
        file.write(text)


@click.command()
@click.option("--traces", type=Path, metavar="FILE", help="Typing traces; else it makes some up.")
@click.option("--limit", type=click.IntRange(1), help="Replay only the first so many.")
@click.option("--modes", default=",".join(MODES), callback=_modes, help="The modes to compare.")
@click.option("--users", default="1", callback=_users, help="Typists at once; 1,8,24 tries each.")
@click.option("--budgets", callback=_budgets, help="Also try these draft budgets, such as 0.25,4.")
@click.option("--compare-guessing", is_flag=True, help="Also try drafts without guessed endings.")
@click.option("--send-drafts", is_flag=True, help="Also try drafts that are sent ahead.")
@click.option(
    "--round-trip",
    type=click.IntRange(0, 5000),
    default=0,
    metavar="MS",
    help="Add this network delay.",
)
@click.option("--url", help="A server that is already running; else it starts one.")
@click.option("--model", help="The model of the server that it starts, or one of --url's.")
@click.option("--cold", is_flag=True, help="Start each message with nothing cached or loaded.")
@click.option("--max-tokens", type=click.IntRange(1), default=128, help="The longest reply.")
@click.option("--temperature", type=click.FloatRange(0, 100), default=0.0, help="0 is greedy.")
@click.option("--seed", default=0, help="The sampling seed, the same in every mode.")
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, writable=True, allow_dash=True),
    callback=_in_a_folder,
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write every measurement as JSON, to FILE or to standard output.",
)
@click.option(
    "--html",
    "html_file",
    type=click.Path(dir_okay=False, writable=True, allow_dash=True),
    callback=_in_a_folder,
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write a report with plots, to FILE or to standard output.",
)
def bench(
    traces: Path | None,
    limit: int | None,
    modes: list[Mode],
    users: list[int],
    budgets: list[float],
    compare_guessing: bool,
    send_drafts: bool,
    round_trip: int,
    url: str | None,
    model: str | None,
    cold: bool,
    max_tokens: int,
    temperature: float,
    seed: int,
    json_file: str | None,
    html_file: str | None,
) -> None:
    """Replay typing in real time, and report the wait in each mode.

    A server that it starts takes its other settings from EARLYFILL_ variables.
    """
    variants = {f"draft, budget {budget:g}": f"--draft-budget={budget}" for budget in budgets}
    variants |= {"draft, no guessing": "--guess-endings=false"} if compare_guessing else {}
    variants |= {"draft, sent ahead": "--send-drafts"} if send_drafts else {}
    if url and variants:
        raise click.UsageError(
            "A running server has its own settings: --url doesn't go with "
            "--budgets, --compare-guessing or --send-drafts."
        )
    if json_file == html_file == "-":
        raise click.UsageError("Only one of --json and --html can go to standard output.")
    if cold and users != [1]:
        raise click.UsageError("--cold unloads the model for each message, so it takes one typist.")
    if html_file and not find_spec("matplotlib"):
        raise click.UsageError("--html needs matplotlib: pip install matplotlib")
    messages = Console(stderr=True)
    if traces:
        typing = read_traces(traces)[:limit]
    else:
        messages.print("No --traces given, so this replays generated typing.")
        typing = generate_traces(limit) if limit else generate_traces()
    options = Options(max_tokens=max_tokens, temperature=temperature, seed=seed)
    flags = ["--mode=draft", "--allow-trials", f"--max-tokens={max_tokens}"]
    flags += [f"--model={model}"] if model else []

    with ExitStack() as stack:
        target = Target.at(url) if url else stack.enter_context(start_server(flags))
        target = stack.enter_context(delayed(target, round_trip))
        chosen = model if url else None
        cache = asyncio.run(_cache_of_trials(target, chosen, cold))
        if not cache and any(each.history for each in typing):
            messages.print(
                "Without --allow-trials, the server writes the history's replies itself."
            )
        contenders = [Contender(mode, mode, target, cache, chosen) for mode in modes]
        for name, flag in variants.items():
            target = stack.enter_context(start_server([*flags, flag]))
            target = stack.enter_context(delayed(target, round_trip))
            contenders.append(Contender(name, "draft", target, cache))
        # The bar is redrawn only between replays, so that it takes no time from one.
        columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
        progress = stack.enter_context(Progress(*columns, console=messages, auto_refresh=False))
        turns = sum(replays(len(typing), each) for each in users)
        bar = progress.add_task("Replaying", total=turns * len(contenders))
        advance = partial(progress.update, bar, advance=1, refresh=True)
        source = traces.name if traces else "generated typing"
        replay = partial(replay_all, contenders, typing, options, advance)
        reports = [summarise(source, asyncio.run(replay(n)), n, round_trip, cold) for n in users]

    (messages if "-" in (json_file, html_file) else Console()).print(*map(table, reports))
    if json_file:
        figures = reports[0] if len(reports) == 1 else {"version": 1, "runs": reports}
        _write(json_file, to_json(figures, indent=2).decode() + "\n")
    if html_file:
        from ..bench.html import page  # matplotlib is slow to import, and `serve` shouldn't pay

        _write(html_file, page(reports))
