"""Answers questions about a folder of Markdown and text files, retrieving while the user types."""

import json
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import uvicorn

import earlyfill

PASSAGES, PASSAGE_CHARS = 3, 700
# Markdown's two kinds, and a line of plain text that asks or announces something.
HEADING = re.compile(r"#+ .{1,200}|.{1,200}\n[=-]{3,}$|.{1,200}[?:？：]\**$", re.MULTILINE)
UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")  # Japanese, Chinese, Korean
WORD = re.compile(r"[^\s\0-/:-@\[-`{-~]+")  # not \w, which ends at an Indic vowel sign


def spaced(text: str) -> str:
    """Where words have no spaces between them, each letter and each pair stands for a word."""

    def split(run: re.Match[str]) -> str:
        return "".join(f" {run[0][at]} {run[0][at : at + 2]} " for at in range(len(run[0])))

    return UNSPACED.sub(split, text)


def passages(text: str) -> Iterator[str]:
    """Each starts with its heading, which often holds the very words of a question."""
    heading = body = ""
    for paragraph in filter(None, map(str.strip, re.split(r"\n\s*\n|\n(?=#+ )", text))):
        if found := HEADING.match(paragraph):
            yield from cut(heading, body)
            # A heading with no text of its own, such as a title, stays with the next.
            heading = found[0] if body else f"{heading[-PASSAGE_CHARS:]}\n{found[0]}"
            body = paragraph[found.end() :]
        elif body and (not heading or len(body + paragraph) > PASSAGE_CHARS):
            yield from cut(heading, body)
            body = paragraph
        else:
            body += f"\n{paragraph}"
    yield from cut(heading, body or " ")


def cut(heading: str, body: str) -> Iterator[str]:
    for start in range(0, len(body), PASSAGE_CHARS):
        yield f"{heading}\n{body[start : start + PASSAGE_CHARS].strip()}".strip()


class Index:
    """BM25 over passages, with SQLite's full-text search."""

    def __init__(self, folder: Path) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        columns = "file, text UNINDEXED, words, tokenize = porter"
        self._db.execute(f"CREATE VIRTUAL TABLE passages USING fts5({columns})")
        for path in sorted(folder.rglob("*")):
            if path.suffix.lower() not in (".md", ".txt") or path.is_dir():
                continue
            try:
                # This tells UTF-8 from UTF-16, which Windows calls Unicode.
                text = path.read_text(encoding=json.detect_encoding(path.read_bytes()))
            except OSError as error:
                click.echo(f"Skipping {path}: {error.strerror}", err=True)
            except UnicodeError:
                click.echo(f"Skipping {path}: it isn't Unicode text. Save it as UTF-8.", err=True)
            else:
                rows = [(path.name, passage, spaced(passage)) for passage in passages(text)]
                self._db.executemany("INSERT INTO passages VALUES (?, ?, ?)", rows)

    async def context(self, event: dict[str, Any]) -> str:
        # Quoted, so that nothing typed is taken for the query language.
        words = WORD.findall(spaced(event["text"]))
        query = " OR ".join(f'"{word}"' for word in words[-100:])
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
