"""This module times the wait after a submit on the embedded engine, by mode, budget and crowd."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from earlyfill import Options
from earlyfill.bench.replay import LINE_CHARS, Contender, Measurement, replay, replay_all, warm_up
from earlyfill.bench.summary import Percentiles, Report, Summary, summarise
from earlyfill.bench.table import ratio
from earlyfill.bench.target import start_server
from earlyfill.bench.traces import Trace
from earlyfill.protocol import MODES
from earlyfill.settings import DEFAULT_MODEL

from .ollama import start_ollama
from .page import table, wait
from .rivals import Rival, Timed, ask_generate, ask_in_turn, ask_ollama
from .run import KINDS, SMALL_MODEL, Kind, Run, size_of

SHORT_REPLIES = Options(temperature=0, max_tokens=48)

_REPLY_TOKENS = 128
_GREEDY = Options(temperature=0, max_tokens=_REPLY_TOKENS)
_HEADINGS = (
    "first text",
    "first 60 characters",
    "CPU time",
    "wasted tokens",
    "adopted whole / in part",
    "same reply",
)
_BUDGETS = {
    "draft, budget 0.25": ["--draft-budget=0.25"],
    "draft, no guessing": ["--guess-endings=false"],
    "draft": [],
    "draft, budget 4": ["--draft-budget=4"],
}
_CHAT_REPLIES = Options(temperature=0, max_tokens=64)
_HELD_OUT: list[tuple[str, Kind, int]] = [(DEFAULT_MODEL, "chat", 48), (SMALL_MODEL, "click", 16)]
_CROWDS = {8: 24, 48: 72, 80: 72}  # typists, and the traces that they share
_LONGEST_IN_CROWD_MS = 16_000  # a few slow typists would leave the engine idle for most of a run


def compare(
    contenders: Sequence[Contender], traces: Sequence[Trace], options: Options, users: int = 1
) -> Report:
    results = asyncio.run(replay_all(contenders, traces, options, users=users))
    return summarise(f"{len(traces)} traces", results, users)


def against_rivals(run: Run) -> str:
    model = SMALL_MODEL
    tokenizer = AutoTokenizer.from_pretrained(model)
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    a_line: dict[str, Any] = {"tokens": _REPLY_TOKENS, "chars": LINE_CHARS}
    rows = []
    with start_server([f"--model={model}", "--device=cpu"]) as server, start_ollama() as ollama:
        ollama.create("rival", model, "float16")
        contenders = [Contender(mode, mode, server) for mode in MODES]
        rivals: dict[str, Rival] = {
            "`generate`": partial(ask_generate, reference, tokenizer, **a_line),
            "Ollama": partial(ask_ollama, ollama.url, "rival", tokenizer, **a_line),
        }
        ask_in_turn(rivals, "Hello")  # loads the model, and caches the system prompt in Ollama
        asyncio.run(warm_up(contenders, _GREEDY))
        for kind in KINDS:
            results: dict[str, list[Measurement]] = {mode: [] for mode in MODES}
            answers = []
            for trace in run.traces(kind, 20):
                for each in contenders:
                    results[each.name] += asyncio.run(replay(each, [trace], _GREEDY))
                answers.append(ask_in_turn(rivals, trace.text))
            report = summarise(kind, results)
            run.save(f"rivals-{kind}", report)
            off = report.modes["off"]
            found = [_rival_row(name, [each[name] for each in answers], off) for name in rivals]
            found += [_row(name, summary, off) for name, summary in report.modes.items()]
            rows += [[kind, *row] for row in found]
    return table(["typing", "answered by", *_HEADINGS], rows)


def on_held_out_messages(run: Run) -> str:
    rows = []
    for model, kind, count in _HELD_OUT:
        with start_server([f"--model={model}", "--device=cpu"]) as server:
            contenders = [Contender("off", "off", server), Contender("draft", "draft", server)]
            alone = [t.model_copy(update={"history": []}) for t in run.held_out(kind, count)]
            report = compare(contenders, alone, _CHAT_REPLIES)
        run.save(f"messages-{size_of(model)}-{kind}", report)
        for name, each in report.modes.items():
            ready = sum(turn.first_text_ms <= 16 for turn in each.turns) / len(each.turns)
            typing = f"{size_of(model).upper()}, {len(each.turns)} of {kind}"
            rows.append([typing, *_row(name, each, report.modes["off"]), f"{ready:.0%}"])
    return table(["model and typing", "mode", *_HEADINGS, "first text within 16 ms"], rows)


def at_budgets(run: Run) -> str:
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(start_server([f"--model={DEFAULT_MODEL}", *flags]))
            for name, flags in _BUDGETS.items()
        }
        contenders = [Contender("off", "off", servers["draft"])]
        contenders += [Contender(name, "draft", server) for name, server in servers.items()]
        report = compare(contenders, run.traces("enter", 8), _GREEDY)
    run.save("budgets", report)
    rows = [_row(name, summary, report.modes["off"]) for name, summary in report.modes.items()]
    return table(["mode", *_HEADINGS], rows)


def in_crowds(run: Run) -> str:
    rows = []
    with start_server([f"--model={SMALL_MODEL}"]) as server:
        contenders = [Contender("off", "off", server), Contender("draft", "draft", server)]
        traces = [
            each for each in run.traces("click", 300) if each.submit_ms < _LONGEST_IN_CROWD_MS
        ]
        for users, count in _CROWDS.items():
            report = _in_both_orders(contenders, traces[:count], users)
            run.save(f"crowd-of-{users}", report)
            for name, each in report.modes.items():
                waits = (each.first_text_ms, each.first_60_chars_ms, each.whole_reply_ms)
                cells = [wait(percentiles, tail="p95") for percentiles in waits]
                cpu, _, adopted, same = _costs(each, report.modes["off"])
                rows.append([users, name, *cells, cpu, adopted, same])
    headings = ["typists", "mode", *_HEADINGS[:2], "whole reply", "CPU time", *_HEADINGS[-2:]]
    return table(headings, rows)


def _in_both_orders(contenders: Sequence[Contender], traces: Sequence[Trace], users: int) -> Report:
    """Replay in both orders. Near saturation, a 10% slowdown in mid-run would pick the winner."""
    forth, back = (
        asyncio.run(replay_all(order, traces, SHORT_REPLIES, users=users))
        for order in (contenders, contenders[::-1])
    )
    results = {name: forth[name] + back[name] for name in forth}
    return summarise(f"{len(traces)} traces, twice", results, users)


def _row(name: str, summary: Summary, off: Summary) -> list[str]:
    return [
        name,
        wait(summary.first_text_ms, off.first_text_ms),
        wait(summary.first_60_chars_ms, off.first_60_chars_ms),
        *_costs(summary, off),
    ]


def _costs(summary: Summary, off: Summary) -> list[str]:
    turns, shares = len(summary.turns), summary.adoption
    if summary is off:
        return [f"{(off.cpu_seconds or 0) / turns:.1f} s", "", "", ""]
    return [
        ratio(summary.cpu_seconds, off.cpu_seconds),
        f"{(summary.wasted_tokens or 0) / turns:.0f}",
        f"{shares['whole']:.0%} / {shares['part']:.0%}" if shares["none"] < 1 else "",
        f"{summary.same_replies} of {turns}",
    ]


def _rival_row(name: str, answers: Sequence[Timed], off: Summary) -> list[str]:
    pairs = zip(answers, off.turns, strict=True)
    same = sum(theirs.reply[:LINE_CHARS] == ours.reply[:LINE_CHARS] for theirs, ours in pairs)
    first = wait(Percentiles.of(each.first_text_ms for each in answers))
    line = wait(Percentiles.of(each.last_text_ms for each in answers))
    return [name, first, line, "", "", "", f"{same} of {len(answers)}"]
