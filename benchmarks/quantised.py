"""This module compares the embedded engine with llama-server on the same 4-bit GGUF file."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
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
from .kernels import divergences, shares_of_limits
from .llama_server import start_llama_server
from .ollama import start_ollama
from .page import table, wait
from .rivals import Rival, ask_earlyfill, ask_in_turn, ask_llama_server
from .run import Run

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_CONTEXT = 4096
# Repacking makes its tokens faster, and its prompts slower.
_LLAMA_SETTINGS = ((), ("--no-repack",))
_REPLY_TOKENS = 32
_PROMPTS = {64: 7, 500: 3, 2000: 3}  # how many of each length
_REPLIES = Options(temperature=0, max_tokens=_REPLY_TOKENS)
_SEEDED = Options(temperature=0.8, seed=1, max_tokens=_REPLY_TOKENS)
_TRACES, _TYPISTS = 12, 16


def measure(run: Run) -> str:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with _file() as file, ExitStack() as stack:
        server, rivals, processes = _start_all(file, tokenizer, stack)
        speeds = _speeds(rivals, processes, tokenizer, run)
        waits = list(_waits(run, server, partial(rivals["llama-server"], chars=60)))
        same = [asyncio.run(_same_replies(run, server, each)) for each in (_REPLIES, _SEEDED)]
    headings = ["typing", "answered by", "first text", "first 60 characters", "CPU time"]
    return "\n\n".join(
        [
            speeds,
            table([*headings, "same reply as `off`"], waits),
            table(["replies", "typists at once", "had a draft", "same as `off`"], chain(*same)),
        ]
    )


def measure_kernels(run: Run) -> str:
    with _file() as file:
        return f"{shares_of_limits(file)}\n\n{divergences(file, MODEL, run)}"


@contextmanager
def _file() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        with start_ollama() as ollama:
            ollama.create("model", MODEL, "float16", quantize="q4_K_M")
            file = ollama.gguf("model").rename(Path(folder, "model.gguf"))
        yield file


def _start_all(
    file: Path, tokenizer: Any, stack: ExitStack
) -> tuple[Target, dict[str, Any], dict[str, psutil.Process]]:
    flags = [f"--model={file}", f"--context-tokens={_CONTEXT}", "--device=cpu"]
    server = stack.enter_context(start_server(flags))
    rivals: dict[str, Rival] = {"earlyfill": partial(ask_earlyfill, server, tokens=_REPLY_TOKENS)}
    children = psutil.Process().children()
    processes = {"earlyfill": next(each for each in children if flags[0] in each.cmdline())}
    for options in _LLAMA_SETTINGS:
        name = f"llama-server `{' '.join(options)}`" if options else "llama-server"
        theirs = stack.enter_context(start_llama_server(file, "-c", str(_CONTEXT), *options))
        rivals[name] = partial(ask_llama_server, theirs.url, tokenizer, tokens=_REPLY_TOKENS)
        processes[name] = psutil.Process(theirs.process.pid)
    return server, rivals, processes


def _speeds(
    rivals: dict[str, Rival], processes: dict[str, psutil.Process], tokenizer: Any, run: Run
) -> str:
    ask_in_turn(rivals, "Hello")  # caches the system prompt, and maps all of a mapped file
    loading = {name: _peak_mb(process) for name, process in processes.items()}
    short, medium, long = (
        [
            ask_in_turn(rivals, message_of(length, tokenizer, length + n))
            for n in range(run.capped(count))
        ]
        for length, count in _PROMPTS.items()
    )

    def row(name: str) -> list[str]:
        tokens = (median(each[name].token_ms for each in answers) for answers in (short, long))
        waits = [median(each[name].first_text_ms for each in answers) for answers in (medium, long)]
        memory = loading[name], _peak_mb(processes[name])
        return [name, *(f"{ms:.1f}" for ms in tokens), *(f"{n:,.0f}" for n in (*waits, *memory))]

    headings = ["engine", "a token", "at 2,000 of context", "500 cold tokens", "2,000"]
    return table([*headings, "peak memory in loading, MB", "by the end"], map(row, rivals))


def _waits(run: Run, server: Target, theirs: Rival) -> Iterator[list[str]]:
    contenders = [Contender("off", "off", server), Contender("draft", "draft", server)]
    asyncio.run(warm_up(contenders, _REPLIES))
    for kind in ("click", "enter"):
        results: dict[str, list[Measurement]] = {"off": [], "draft": []}
        answers = []
        for trace in run.held_out(kind, _TRACES):
            for each in contenders:
                results[each.name] += asyncio.run(replay(each, [trace], _REPLIES))
            answers.append(ask_in_turn({"": theirs}, trace.text)[""])
        run.save(f"quantised-{kind}", report := summarise(kind, results))
        first = Percentiles.of(each.first_text_ms for each in answers)
        line = Percentiles.of(each.last_text_ms for each in answers)
        typing, (off, draft) = f"{len(answers)} of {kind}", report.modes.values()
        yield [typing, "llama-server", wait(first), wait(line), "", ""]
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


def _peak_mb(process: psutil.Process) -> float:
    """Return the peak resident memory of a process. This works only on Linux."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
