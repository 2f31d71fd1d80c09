"""Measures the sections of docs/benchmarks.md, and writes the page with this machine's figures.

Name some sections, or none for all of them, which takes about six hours.
"""

import time
from collections.abc import Callable
from pathlib import Path

import click
from transformers.utils.logging import disable_progress_bar

from earlyfill.errors import SetupError

from . import (
    agent,
    apis,
    attach,
    caps,
    cold,
    crowd,
    engine,
    load,
    machine,
    never_slower,
    open_webui,
    proxy,
    quantised,
    remote,
    replicas,
    retrieval,
    sizing,
    terminal,
    waits,
    widget,
)
from .page import write_page
from .run import Run

SECTIONS: dict[str, Callable[[Run], str]] = {
    "machine": machine.describe,
    "never-slower": never_slower.measure,
    "terminal": terminal.five_agents,
    "slot-files": terminal.slot_files,
    "terminal-ollama": terminal.on_ollama,
    "terminal-mlx": terminal.on_mlx,
    "cold": cold.measure,
    "gradio": attach.gradio,
    "open-webui": open_webui.measure,
    "hints": proxy.hinted_waits,
    "replicas": replicas.measure,
    "hinting-crowd": crowd.measure,
    "proxy": proxy.cost_of_a_miss,
    "apis": apis.measure,
    "caps": caps.measure,
    "agent": agent.measure,
    "remote": remote.measure,
    "messages": waits.on_held_out_messages,
    "rivals": waits.against_rivals,
    "engine": engine.measure,
    "budgets": waits.at_budgets,
    "quantised": quantised.measure,
    "quantised-kernels": quantised.measure_kernels,
    "retrieval": retrieval.measure,
    "file": widget.attached_file,
    "network": widget.behind_a_network,
    "crowds": waits.in_crowds,
    "load": load.measure,
    "soak": load.soak,
    "sizing": sizing.calculate,
}


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option(
    "--traces",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder with the four files that docs/benchmarks.md lists; else typing is generated.",
)
@click.option("--limit", type=click.IntRange(1), help="At most so many traces, for a quick look.")
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/benchmarks",
    show_default=True,
    help="The folder for the page and its measurements. Sections that are there already stay.",
)
def main(sections: tuple[str, ...], traces: Path | None, limit: int | None, output: Path) -> None:
    if not traces:
        click.echo("No --traces given, so this replays generated typing.")
    disable_progress_bar()
    output.mkdir(parents=True, exist_ok=True)
    run, failed = Run(traces, limit, output), []
    for name in dict.fromkeys(("machine", *(sections or SECTIONS))):
        click.echo(f"{time.strftime('%H:%M')} {name}")
        try:
            figures = SECTIONS[name](run)
        except SetupError as error:  # a missing engine shouldn't cost the other sections
            click.echo(f"Not measured: {error}\n", err=True)
            failed.append(name)
        else:
            (output / f"{name}.md").write_text(figures, encoding="utf-8")
            click.echo(f"{figures}\n")
        page = write_page(output)
    click.echo(f"Wrote {page}")
    if failed:
        raise click.ClickException(f"These were not measured: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
