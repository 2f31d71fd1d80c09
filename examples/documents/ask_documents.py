"""Answers questions about a folder of Markdown and text files, retrieving while the user types."""

import re
import sqlite3
from pathlib import Path
from typing import Any

import click
import uvicorn

import earlyfill

PASSAGES, PASSAGE_CHARS = 3, 700


class Index:
    """BM25 over paragraphs, with SQLite's full-text search."""

    def __init__(self, folder: Path) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute("CREATE VIRTUAL TABLE passages USING fts5(file, text, tokenize = porter)")
        for path in sorted(each for each in folder.rglob("*") if each.suffix in (".md", ".txt")):
            text = path.read_text(encoding="utf-8-sig", errors="replace")
            for paragraph in re.split(r"\n\s*\n", text):
                for start in range(0, len(paragraph), PASSAGE_CHARS):
                    passage = paragraph[start : start + PASSAGE_CHARS]
                    self._db.execute("INSERT INTO passages VALUES (?, ?)", (path.name, passage))

    async def context(self, event: dict[str, Any]) -> str:
        # Quoted, so that nothing typed is taken for the query language.
        query = " OR ".join(f'"{word}"' for word in re.findall(r"\w{3,}", event["text"])[-50:])
        found = self._db.execute(
            "SELECT rowid, file, text FROM passages(?) ORDER BY rank LIMIT ?",
            (query or '""', PASSAGES),
        )
        # In the files' order and not by rank, so that a change of rank alone keeps the cache.
        return "\n\n".join(f"From {file}:\n{text}" for _, file, text in sorted(found))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    settings = earlyfill.Settings(store="memory", system="Answer briefly, from the passages given.")
    uvicorn.run(earlyfill.create_app(settings, context=Index(folder).context), port=8000)


if __name__ == "__main__":
    main()
