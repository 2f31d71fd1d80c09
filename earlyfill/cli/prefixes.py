"""This module defines `prefixes`, which shows and clears what earlyfill has saved."""

import asyncio
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import click

from ..backends.http.emptying import empty_slot_files
from ..backends.slot_records import all_records
from ..errors import SetupError, explained
from ..launcher.prefix_files import prefix_folder, prefix_paths, read_prefix
from ..private_files import cache_folder, newest_first
from ..proxy.chat_files import chat_folder, prune_chats, read_chat
from .flags import read_settings


@click.group()
def prefixes() -> None:
    """List or clear the saved prefixes, remembered chats and slot files."""


@prefixes.command("list")
def list_prefixes() -> None:
    """Print a line for each: its time, program, model, folder, file, engine and kind."""
    with explained(f"Can't read {cache_folder('')}"):
        prune_chats()
    for row in (rows := list(_rows())):
        click.echo("\t".join(each if each.isprintable() else repr(each) for each in row))
    if not rows:
        click.echo(f"There are none in {prefix_folder()}.", err=True)


@prefixes.command()
def clear() -> None:
    """Delete them all. Each program's next launch then saves its prefix again.

    An engine that is on another machine must be running, to empty its slot files.
    """
    paths = [*prefix_paths(), *newest_first(chat_folder())]
    with explained(f"Can't clear {cache_folder('')}"):
        for path in (*paths, *chat_folder().glob(".*"), *cache_folder("engines").glob("*.json")):
            path.unlink(missing_ok=True)
        for record in (records := all_records()):
            record.void()
    if records:
        asyncio.run(empty_slot_files(read_settings({})))
    left = all_records()
    emptied = len(records) - len(left)
    click.echo(f"Deleted {len(paths)}." + f" Slot files cleared: {emptied}." * bool(records))
    if left:
        urls = " and ".join(sorted({each.url for each in left}))
        raise SetupError(
            f"The engine at {urls} is down, busy or wants EARLYFILL_BACKEND_KEY. Run this again, "
            f"or delete these from its --slot-save-path: {' '.join(each.file for each in left)}"
        )


def _rows() -> Iterator[list[str]]:
    for path in prefix_paths():
        if saved := read_prefix(path):
            about = [saved.program, str(saved.body.get("model")), saved.folder]
            yield [_time(saved.saved_at), *about, str(path), saved.engine, "prefix"]
        else:
            yield _damaged(path)
    for path in newest_first(chat_folder()):
        if chat := read_chat(path):
            about = [chat.place.program, str(chat.body.get("model")), chat.place.folder]
            yield [_time(chat.saved_at), *about, str(path), " ".join(chat.place.urls), "chat"]
        else:
            yield _damaged(path)
    for record in all_records():
        kind = f"slot file of a {record.kind}, {record.size / 2**20:,.0f} MiB"
        when = _time(datetime.fromtimestamp(record.saved_at, UTC)) if record.name else ""
        about = ["", record.model, "", record.file, record.url]
        yield [when, *about, kind if record.name else "slot file, to be emptied"]


def _damaged(path: Path) -> list[str]:
    return ["damaged", str(path)]


def _time(when: datetime) -> str:
    return f"{when.astimezone():%Y-%m-%d %H:%M}"
