"""This module compares the embedded engine with Ollama on the same 4-bit GGUF file."""

import asyncio
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from transformers import AutoTokenizer

from earlyfill import Options
from earlyfill.bench.replay import Contender, Measurement, replay, warm_up
from earlyfill.bench.summary import Percentiles, summarise
from earlyfill.bench.table import ratio
from earlyfill.bench.target import Target, start_server
from earlyfill.bench.traces import Event, Trace

from .engine import message_of
from .ollama import start_ollama
from .page import table, wait
from .rivals import Rival, ask_earlyfill, ask_in_turn, ask_ollama
from .run import Run

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_CONTEXT = 4096  # Ollama's default
_REPLY_TOKENS = 32
_SHORT_PROMPTS, _SHORT_TOKENS = 7, 64
_COLD_PROMPTS, _COLD_TOKENS = 3, 500
_REPLIES = Options(temperature=0, max_tokens=_REPLY_TOKENS)
_SEEDED = Options(temperature=0.8, seed=1, max_tokens=_REPLY_TOKENS)
_TRACES, _TYPISTS = 12, 16


def measure(run: Run) -> str:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with start_ollama() as ollama:
        ollama.create("rival", MODEL, "float16", quantize="q4_K_M")
        flags = [f"--model={ollama.gguf('rival')}", f"--context-tokens={_CONTEXT}", "--device=cpu"]
        with start_server(flags) as server:
            theirs = partial(ask_ollama, ollama.url, "rival", tokenizer, tokens=_REPLY_TOKENS)
            ours = partial(ask_earlyfill, server, tokens=_REPLY_TOKENS)
            speeds = _speeds({"earlyfill": ours, "Ollama": theirs}, tokenizer, run)
            waits = list(_waits(run, server, partial(theirs, chars=60)))
            for row, word in zip(speeds, (flags[0], ollama.program), strict=True):
                row.append(f"{_resident_mb(word):,.0f} MB")
            same = [asyncio.run(_same_replies(run, server, each)) for each in (_REPLIES, _SEEDED)]
    with start_server([f"--model={MODEL}", "--device=cpu"]):
        resident = _resident_mb(f"--model={MODEL}")
        peak = _peak_mb(f"--model={MODEL}")
    engines = ["engine", "a token", "first text of 500 cold tokens", "resident memory"]
    headings = ["typing", "answered by", "first text", "first 60 characters", "CPU time"]
    return "\n\n".join(
        [
            table(engines, speeds),
            table([*headings, "same reply as `off`"], waits),
            table(["replies", "typists at once", "had a draft", "same as `off`"], chain(*same)),
            f"On the kernels at 16 bits, the model takes {resident:,.0f} MB, "
            f"and {peak:,.0f} MB while it loads.",
        ]
    )


def _speeds(rivals: dict[str, Rival], tokenizer: Any, run: Run) -> list[list[str]]:
    ask_in_turn(rivals, "Hello")  # loads the model, and caches the system prompt
    short, long = (
        [ask_in_turn(rivals, message_of(length, tokenizer, length + n)) for n in range(count)]
        for length, count in (
            (_SHORT_TOKENS, run.capped(_SHORT_PROMPTS)),
            (_COLD_TOKENS, run.capped(_COLD_PROMPTS)),
        )
    )
    return [
        [
            name,
            f"{median(each[name].token_ms for each in short):.1f}",
            f"{median(each[name].first_text_ms for each in long):,.0f}",
        ]
        for name in rivals
    ]


def _waits(run: Run, server: Target, ollama: Rival) -> Iterator[list[str]]:
    contenders = [Contender("off", "off", server), Contender("draft", "draft", server)]
    asyncio.run(warm_up(contenders, _REPLIES))
    for kind in ("click", "enter"):
        results: dict[str, list[Measurement]] = {"off": [], "draft": []}
        answers = []
        for trace in run.held_out(kind, _TRACES):
            for each in contenders:
                results[each.name] += asyncio.run(replay(each, [trace], _REPLIES))
            answers.append(ask_in_turn({"": ollama}, trace.text)[""])
        run.save(f"quantised-{kind}", report := summarise(kind, results))
        first = Percentiles.of(each.first_text_ms for each in answers)
        line = Percentiles.of(each.last_text_ms for each in answers)
        typing, (off, draft) = f"{len(answers)} of {kind}", report.modes.values()
        yield [typing, "Ollama", wait(first), wait(line), "", ""]
        for name, mode in report.modes.items():
            costs = [
                ratio(draft.cpu_seconds, off.cpu_seconds),
                f"{draft.same_replies} of {len(answers)}",
            ]
            waits = wait(mode.first_text_ms, first), wait(mode.first_60_chars_ms, line)
            yield [typing, name, *waits, *(costs if mode is draft else ["", ""])]


async def _same_replies(run: Run, server: Target, options: Options) -> list[list[object]]:
    """The waits above are for greedy replies with one typist, so that case isn't repeated."""
    traces = [*run.held_out("click", _TRACES), *run.held_out("enter", _TRACES)]
    pasted = [Trace(events=[Event(0, 0, 0, t.text)], submit_ms=0, text=t.text) for t in traces]
    plain = await replay(Contender("off", "off", server), pasted, options)
    expected = {trace.id: each.reply for trace, each in zip(traces, plain, strict=True)}
    rows: list[list[object]] = []
    for users in (1, _TYPISTS) if options is _SEEDED else (_TYPISTS,):
        typed = await replay(Contender("draft", "draft", server), traces, options, users=users)
        drafted = sum(bool(each.stats.drafted_tokens) for each in typed)
        same = sum(each.reply == expected[each.trace] for each in typed)
        name = "seeded" if options is _SEEDED else "greedy"
        rows.append([name, users, drafted, f"{same} of {len(typed)}"])
    return rows


def _process(word: str) -> psutil.Process:
    return next(each for each in psutil.Process().children() if word in each.cmdline())


def _resident_mb(word: str) -> float:
    """Return the memory of a process and its children, since Ollama runs a model in a child."""
    process = _process(word)
    return sum(each.memory_info().rss for each in (process, *process.children(True))) / 1e6


def _peak_mb(word: str) -> float:
    """Return the peak resident memory of a process. This works only on Linux."""
    status = Path(f"/proc/{_process(word).pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
