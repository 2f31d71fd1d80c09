"""This module puts measured sections into the benchmark page."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from earlyfill.bench.summary import Percentiles

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
BLOCK = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)


def write_page(folder: Path) -> Path:
    """Write a copy of the page with the folder's sections in place of all published figures."""

    def measured(block: re.Match[str]) -> str:
        section = folder / f"{block[1]}.md"
        figures = section.read_text(encoding="utf-8") if section.exists() else "Not measured."
        return f"<!-- {block[1]} -->\n{figures}\n<!-- end -->"

    copy = folder / PAGE.name
    copy.write_text(BLOCK.sub(measured, PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    return copy


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def tables_in(section: str) -> list[dict[str, str]]:
    """Return the rows of all tables in a section, each keyed by its own table's headings."""
    rows: list[dict[str, str]] = []
    for text in re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE):
        headings, _, *lines = (line[2:-2].split(" | ") for line in text.splitlines())
        rows += (dict(zip(headings, cells, strict=True)) for cells in lines)
    return rows


def number(value: float) -> str:
    return f"{value:z,.1f}" if value < 20 else f"{value:,.0f}"


def wait(waits: Percentiles, baseline: Percentiles | None = None, tail: str = "p90") -> str:
    """Format the median and the tail, and how many times shorter the median is than `baseline`."""
    factor = f" ({number(baseline.p50 / waits.p50)}×)" if baseline and baseline != waits else ""
    return f"{number(waits.p50)} / {number(getattr(waits, tail))}{factor}"
