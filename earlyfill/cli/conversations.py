"""This module defines `earlyfill conversations`, with which an operator reads a store."""

import asyncio
import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import click
from pydantic_core import to_json

from ..chat.stores import open_store
from ..chat.stores.interface import Record
from ..errors import SetupError, explained
from .flags import read_settings

_VERSION = 1  # of each line

_store = click.option("--store", metavar="PLACE", help="An SQLite file or redis://…, as for serve.")
_user = click.option("--user", metavar="ID", help="Only the conversations of this signed-in user.")


@click.group()
def conversations() -> None:
    """List or export stored conversations, as JSON Lines.

    This only reads the store, so the server may be running.
    """


@conversations.command("list")
@_store
@_user
def list_(store: str | None, user: str | None) -> None:
    """Write a line for each conversation, with its title and its number of turns."""
    asyncio.run(_write(store, user, (), lambda record: {"turn_count": len(record.turns)}))


@conversations.command()
@_store
@_user
@click.argument("ids", nargs=-1)
def export(store: str | None, user: str | None, ids: Sequence[str]) -> None:
    """Write a line with all the turns of each conversation, or of those with these IDS."""
    asyncio.run(_write(store, user, ids, lambda record: {"turns": record.turns}))


async def _write(
    place: str | None,
    wanted_user: str | None,
    ids: Sequence[str],
    details: Callable[[Record], dict[str, Any]],
) -> None:
    store = open_store(read_settings({"store": place}), read_only=True)
    reading = partial(explained, "Can't read the store")
    try:
        with reading():
            times = await store.saved_times()
        if missing := [id for id in ids if id not in times]:
            raise SetupError(f"The store has no conversation {missing[0]}.")
        # One at a time, since a long read would keep the server from erasing deleted text.
        for id in ids or sorted(times, key=lambda id: (times[id] or 0, id)):
            with reading():
                record = await store.load(id)
            if record and not record.is_expired:
                line = _heading(id, record, times[id]) | details(record)
                if wanted_user in (None, line["user"]):
                    click.echo(to_json(line))
    finally:
        await store.close()


def _heading(id: str, record: Record, saved: float | None) -> dict[str, Any]:
    tenant, user = json.loads(record.owner) if record.owner else (None, None)
    return {
        "version": _VERSION,
        "conversation": id,
        "user": user,
        "tenant": tenant,
        "updated": saved and datetime.fromtimestamp(saved, UTC),
        "title": record.turns[0].title,
    }
