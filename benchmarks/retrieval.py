"""The wait with a context hook: a slow one whose answer never changes, or BM25 over a folder."""

import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from runpy import run_path

import click
from rich.console import Console

from earlyfill import Options
from earlyfill.bench.replay import Contender, replay_all
from earlyfill.bench.summary import summarise
from earlyfill.bench.table import table
from earlyfill.bench.target import start_server
from earlyfill.bench.traces import read_traces

_ROOT = Path(__file__).parents[1]
_FIXED = "The old mill stands by the river, and the baker sells bread near the bridge. " * 29
_HOOK_SECONDS = 0.15


@click.command(help=__doc__)
@click.option("--traces", type=Path, required=True)
@click.option("--limit", type=click.IntRange(1), default=30, show_default=True)
@click.option("--folder", type=Path, help="Retrieve from these files, as examples/documents does.")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
def main(traces: Path, limit: int, folder: Path | None, model: str) -> None:
    example = run_path(str(_ROOT / "examples/documents/ask_documents.py"))
    index, searching = example["Index"](folder) if folder else None, threading.Lock()

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if index:
                with searching:
                    context = asyncio.run(index.context(event))
            else:
                context = _FIXED
                time.sleep(_HOOK_SECONDS)
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps({"context": context}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as hook:
        hook.handle_error = lambda *_: None  # type: ignore[method-assign]  # cancelled calls
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        flags = [f"--model={model}", f"--context-url=http://127.0.0.1:{hook.server_port}"]
        with start_server(flags) as server:
            modes = [Contender("off", "off", server), Contender("draft", "draft", server)]
            options = Options(temperature=0, max_tokens=48)
            results = asyncio.run(
                replay_all(modes, read_traces(traces)[:limit], options, lambda: None)
            )
    Console().print(table(summarise(traces.name, results)))


if __name__ == "__main__":
    main()
