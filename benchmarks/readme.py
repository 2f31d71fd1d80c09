"""This module rewrites the README's table from the measurements on the benchmark page."""

from functools import partial

from .page import BLOCK, PAGE, table, tables_in

README = PAGE.parents[1] / "README.md"


def headline(page: str) -> str:
    sections = {block[1]: tables_in(block[0]) for block in BLOCK.finditer(page)}

    def find(section: str, case: str, mode: str | None = None) -> dict[str, str]:
        return next(
            row
            for row in sections[section]
            if case in next(iter(row.values())) and mode in (None, *row.values())
        )

    def launch(section: str, case: str, alone: str = "engine alone") -> str:
        row = find(section, case)
        return " → ".join(row[each].split()[0] for each in (alone, "with earlyfill"))

    def hinted(typing: str) -> str:
        row = find("hints", typing)
        return _in_seconds(row["without hints"], row["with hints"])

    def embedded(typing: str) -> str:
        return _in_seconds(*(find("quantised", typing, m)["first text"] for m in ("off", "draft")))

    on_ollama, on_mlx = (
        partial(launch, "terminal-ollama"),
        partial(launch, "terminal-mlx", alone="server alone"),
    )
    rows = [
        [
            "opencode on llama-server, with its cache restored from disk",
            launch("slot-files", "opencode, plain: a new"),
            "not measured",
        ],
        ["opencode on Ollama", on_ollama("typed for 2 s"), on_ollama("typed for 41 s")],
        ["A small agent on mlx_lm.server", on_mlx("typed for 2 s"), on_mlx("typed for 20 s")],
        ["A chat on a stand-in for a hosted service", hinted("chat"), hinted("click")],
        ["A chat on the embedded engine, 1.7B at 4 bits", embedded("enter"), embedded("click")],
    ]
    return table(["set-up", "a quick typist", "a slow typist"], rows)


def _in_seconds(*cells: str) -> str:
    """Show the change in the median, between cells of milliseconds such as `2.2 / 478`."""
    seconds = (float(cell.split()[0].replace(",", "")) / 1000 for cell in cells)
    return " → ".join(f"{each:.2f}" if each >= 0.01 else f"{each:.3f}" for each in seconds)


if __name__ == "__main__":
    block = f"<!-- headline -->\n{headline(PAGE.read_text(encoding='utf-8'))}\n<!-- end -->"
    README.write_text(BLOCK.sub(block, README.read_text(encoding="utf-8")), encoding="utf-8")
