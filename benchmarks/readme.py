"""This module rewrites the README's table from the measurements on the benchmark page."""

from .page import BLOCK, PAGE, table, tables_in

README = PAGE.parents[1] / "README.md"


def headline(page: str) -> str:
    sections = {block[1]: tables_in(block[0]) for block in BLOCK.finditer(page)}

    def find(section: str, typing: str, mode: str | None = None) -> dict[str, str]:
        (row,) = (
            row
            for row in sections[section]
            if next(iter(row.values())).endswith(typing) and mode in (None, *row.values())
        )
        return row

    def embedded(section: str, typing: str, column: str) -> list[str]:
        off, draft = (find(section, typing, mode) for mode in ("off", "draft"))
        return [*_change(off[column], draft[column]), f"{draft['CPU time']} the CPU time"]

    def hinted(typing: str) -> list[str]:
        row = find("hints-network", typing)
        cost = f"{row['extra requests for a message']} extra requests"
        return [*_change(row["without hints"], row["with hints"]), cost]

    def cold(case: str) -> list[str]:
        (row,) = (each for each in sections["cold"] if next(iter(each.values())).startswith(case))
        return [_change(row["`off`"], row["`draft`"])[0], "", ""]

    chat = "chat, sent with Enter"
    enter, click = "a question, sent with Enter", "a question, sent with a click"
    first, line = "first text", "first 60 characters"
    ollama = "Ollama, with a system prompt that takes 5 s"
    agent = find("terminal", "opencode")
    launches = (
        f"{agent['first launch'].removesuffix(' s')} → {agent['second launch'].split(' (')[0]}"
    )
    task = f"a first task, typed for {agent['its typing']}, with the model unloaded"
    rows = [
        ["Ollama, with opencode", task, first, launches, "", ""],
        [ollama, "a new chat, with the model unloaded", first, *cold("A new chat")],
        ["", "a reopened chat, with the model unloaded", first, *cold("A reopened chat")],
        ["", "a follow-up after a request for a title", first, *cold("No tag")],
        ["SmolLM2-360M, the default", chat, first, *embedded("messages", "chat", first)],
        ["", "", line, *embedded("messages", "chat", line)],
        ["A 600 ms service, behind an 80 ms network", chat, first, *hinted("chat")],
        ["", click, first, *hinted("click")],
        ["SmolLM2-1.7B at 4 bits", enter, first, *embedded("quantised", "enter", first)],
        ["", click, first, *embedded("quantised", "click", first)],
    ]
    return table(["engine", "message", "wait for the", "median", "90th percentile", "cost"], rows)


def _change(before: str, after: str) -> list[str]:
    """Show the change between two cells such as `2.2 / 478`, ignoring any factor after them."""
    olds, news = (cell.partition(" (")[0].split(" / ") for cell in (before, after))
    return [f"{old} → {new} ms" for old, new in zip(olds, news, strict=True)]


if __name__ == "__main__":
    block = f"<!-- headline -->\n{headline(PAGE.read_text(encoding='utf-8'))}\n<!-- end -->"
    README.write_text(BLOCK.sub(block, README.read_text(encoding="utf-8")), encoding="utf-8")
