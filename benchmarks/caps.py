"""This simulates the wait against `--draft-requests`, for a service that takes 600 ms."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from earlyfill import Settings
from earlyfill.bench.traces import Trace
from earlyfill.predictors.interface import Predictor

from .page import table, wait
from .proxy import SERVICE_SECONDS, typings
from .run import Run
from .simulator import Oracle, Outcome, SimulatedEngine, simulate

_CAPS = (0.25, 0.5, 1, 2, 3, 4, 6, 8)
_ORACLES = {"knows the last key when it comes": 0, "knows it one key ahead": 1, "two keys ahead": 2}


def measure(run: Run) -> str:
    kinds = typings(run)
    found = {name: [_simulate(traces, cap) for cap in _CAPS] for name, traces in kinds.items()}
    _plot(found, run.output / "caps.svg")
    rows = [[cap, *(_cell(each[at]) for each in found.values())] for at, cap in enumerate(_CAPS)]
    for name, lead in _ORACLES.items():
        rows.append([name, *(_cell(_simulate(each, 3, Oracle(lead))) for each in kinds.values())])
    return f"![The median wait against the cap](caps.svg)\n\n{table(['cap', *kinds], rows)}"


def _simulate(traces: Sequence[Trace], cap: float, predictor: Predictor | None = None) -> Outcome:
    engine = SimulatedEngine(SERVICE_SECONDS, token_seconds=0.02)
    return simulate(traces, engine, Settings(draft_requests=cap), predictor)


def _cell(outcome: Outcome) -> str:
    return f"{wait(outcome.first_text)} ({outcome.extra_requests:.1f})"


def _plot(found: dict[str, list[Outcome]], path: Path) -> None:
    figure = Figure(figsize=(6.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, outcomes in found.items():
        axes.plot(_CAPS, [each.first_text.p50 for each in outcomes], marker="o", label=name)
    axes.set(xscale="log", xlabel="--draft-requests", ylabel="median wait for first text, ms")
    axes.set_xticks(_CAPS, list(map(str, _CAPS)))
    axes.minorticks_off()
    axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "caps"}):
        figure.savefig(path, metadata={"Date": None})
