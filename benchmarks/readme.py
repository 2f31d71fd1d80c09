"""This module rewrites the README's table from the measurements on the benchmark page."""

from .page import BLOCK, PAGE, table, tables_in

README = PAGE.parents[1] / "README.md"


def headline(page: str) -> str:
    sections = {block[1]: tables_in(block[0]) for block in BLOCK.finditer(page)}

    def find(section: str, case: str, mode: str | None = None) -> dict[str, str]:
        (row,) = (
            row
            for row in sections[section]
            if case in next(iter(row.values())) and mode in (None, *row.values())
        )
        return row

    def embedded(section: str, typing: str, column: str) -> list[str]:
        off, draft = (find(section, typing, mode) for mode in ("off", "draft"))
        cost = f"{draft['CPU time']} the CPU time" if "CPU time" in draft else ""
        return [_change(off[column], draft[column]), cost]

    def hinted(typing: str) -> list[str]:
        row = find("hints-network", typing)
        cost = f"{row['extra requests for a message']} extra requests"
        return [_change(row["without hints"], row["with hints"]), cost]

    def cold(section: str, case: str) -> list[str]:
        row = find(section, case)
        return [_change(row["`off`"], row["`draft`"], tail=False), ""]

    def launch(section: str, case: str) -> list[str]:
        row = find(section, case)
        alone, ours = row["engine alone"].removesuffix(" s"), row["with earlyfill"].split(" (")[0]
        return [first, f"{alone} → {ours}", ""]

    first, line, paint = "first text", "first 60 characters", "paint"
    task = "cold: a task typed for 2 s"
    enter, click = "warm: sent with Enter", "warm: sent with a click"
    rows = [
        ["opencode and llama-server", task, *launch("slot-files", "opencode, plain: a new")],
        ["", "cold: a resumed session", *launch("slot-files", "opencode, plain: a resumed")],
        ["opencode and Ollama", task, *launch("terminal-ollama", "typed for 2 s")],
        ["", "cold: a paste after `earlyfill warm`", *launch("terminal-ollama", "pasted")],
        ["Open WebUI and Ollama", "cold: a new chat", paint, *cold("open-webui", "A first")],
        ["Ollama, with a long system prompt", "cold: a new chat", paint, *cold("cold", "A new")],
        ["", "cold: a reopened chat", paint, *cold("cold", "A reopened chat")],
        ["A 600 ms service, 80 ms away", enter, first, *hinted("chat")],
        ["", click, first, *hinted("click")],
        ["SmolLM2-360M, embedded", enter, first, *embedded("messages", "chat", first)],
        ["", "", line, *embedded("messages", "chat", line)],
        ["SmolLM2-1.7B at 4 bits", enter, first, *embedded("quantised", "enter", first)],
        ["", click, first, *embedded("quantised", "click", first)],
        ["The widget, 80 ms from the 135M", click, paint, *embedded("network", "click", "painted")],
    ]
    return table(["set-up", "message", "wait for the", "median (90th percentile)", "cost"], rows)


def _change(before: str, after: str, tail: bool = True) -> str:
    """Show the change between two cells such as `2.2 / 478`, ignoring any factor after them."""
    olds, news = (cell.partition(" (")[0].split(" / ") for cell in (before, after))
    median, p90 = (f"{old} → {new}" for old, new in zip(olds, news, strict=True))
    return f"{median} ms ({p90})" if tail else f"{median} ms"


if __name__ == "__main__":
    block = f"<!-- headline -->\n{headline(PAGE.read_text(encoding='utf-8'))}\n<!-- end -->"
    README.write_text(BLOCK.sub(block, README.read_text(encoding="utf-8")), encoding="utf-8")
