"""This module times two context hooks: a slow one with a fixed answer, and BM25 over the docs."""

import asyncio
import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from runpy import run_path
from typing import Any, TypeAlias

from earlyfill.bench.replay import Contender
from earlyfill.bench.table import ratio
from earlyfill.bench.target import start_server

from .page import table, wait
from .run import SMALL_MODEL, Run
from .waits import SHORT_REPLIES, compare

_Retriever: TypeAlias = Callable[[dict[str, Any]], str]

_ROOT = Path(__file__).parents[1]
_FIXED = "The old mill stands by the river, and the baker sells bread near the bridge. " * 29
_TRACES = 8


def measure(run: Run) -> str:
    retrievers = {
        "150 ms, and always the same 500 tokens": _slow_and_fixed,
        "BM25 over these docs": _bm25(_ROOT / "docs"),
    }
    rows = []
    for index, (name, retrieve) in enumerate(retrievers.items()):
        with (
            _hook(retrieve) as url,
            start_server([f"--model={SMALL_MODEL}", f"--context-url={url}"]) as server,
        ):
            modes = [Contender("off", "off", server), Contender("draft", "draft", server)]
            report = compare(modes, run.traces("click", _TRACES), SHORT_REPLIES)
        run.save(f"retrieval-{index}", report)
        off, draft = report.modes.values()
        waits = wait(off.first_text_ms), wait(draft.first_text_ms, off.first_text_ms)
        same = f"{draft.same_replies} of {len(draft.turns)}"
        rows.append([name, *waits, ratio(draft.cpu_seconds, off.cpu_seconds), same])
    return table(["hook", "off", "draft", "CPU time", "same reply"], rows)


def _slow_and_fixed(_event: dict[str, Any]) -> str:
    time.sleep(0.15)
    return _FIXED


def _bm25(folder: Path) -> _Retriever:
    index = run_path(str(_ROOT / "examples/documents/ask_documents.py"))["Index"](folder)
    searching = threading.Lock()

    def retrieve(event: dict[str, Any]) -> str:
        with searching:
            context: str = asyncio.run(index.context(event))
            return context

    return retrieve


@contextmanager
def _hook(retrieve: _Retriever) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            with suppress(ConnectionError, ValueError):  # a call that was cancelled
                context = retrieve(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response_only(200)
                self.end_headers()
                self.wfile.write(json.dumps({"context": context}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
