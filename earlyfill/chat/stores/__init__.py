"""The stores in this package keep finished turns. Unsent text never comes here."""

from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_data_path

from ...errors import SetupError
from ...settings import Settings
from .interface import Store
from .lazy import LazyStore
from .memory import MemoryStore
from .sqlite import SqliteStore


def open_store(settings: Settings, read_only: bool = False) -> Store:
    place, retention = settings.store, settings.retention_seconds
    if place == "memory" and read_only:
        raise SetupError("Only its own server can read the store `memory`. Give --store.")
    if place == "memory":
        return MemoryStore(retention)
    if place and place.startswith(("redis://", "rediss://", "redis+sentinel://", "unix://")):
        if not find_spec("redis"):
            raise SetupError("A Redis store needs the redis package: pip install redis")
        from .redis import RedisStore  # most servers have no use for its import

        return RedisStore(place, retention)
    if place and "://" in place:
        raise SetupError("--store takes a file path, memory, or a redis:// address.")
    default = user_data_path("earlyfill", appauthor=False) / "conversations.db"
    if settings.api and not (place or read_only):
        return LazyStore(default, retention)
    return SqliteStore(Path(place).expanduser() if place else default, retention, read_only)
