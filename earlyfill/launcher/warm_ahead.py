"""`earlyfill warm` warms a folder's saved prefix before any program has started."""

import asyncio
import time

from filelock import AsyncFileLock

from ..backends.interface import Prefix, Wish
from ..errors import SetupError
from ..proxy.proxy import Proxy
from ..settings import Settings
from ..speculation.box import TextBox
from ..speculation.speculator import Speculator
from .backend import backend_for_one
from .engine_notes import EngineNotes
from .forecast import new_session
from .prefix_files import Found

_IN_USE_SECONDS = 300  # after its last request
_STARTING_SECONDS = 30  # a launch that has given a sign may not show in the engine yet
_WATCHING_SECONDS = 0.02


async def warm_ahead(found: Found, settings: Settings) -> str:
    """Return what was done, as the rest of a sentence. An engine that is down raises SetupError."""
    notes = EngineNotes(settings.backend_url)
    notes.lock.parent.mkdir(0o700, parents=True, exist_ok=True)
    speculator = Speculator(settings, backend=backend_for_one(settings))
    async with AsyncFileLock(notes.lock), speculator:
        proxy = Proxy(speculator)
        try:
            return await _warm(proxy, found, notes)
        finally:
            proxy.close()


async def _warm(proxy: Proxy, found: Found, notes: EngineNotes) -> str:
    backend, saved = proxy.backend, found.prefix
    if not await backend.is_ready():
        raise SetupError(f"The engine at {proxy.settings.backend_url[0]} isn't answering.")
    if not (prefix := new_session(proxy, saved, saved.folder, saved.last_session)):
        raise SetupError(f"{found.path} is damaged. The next launch replaces it.")
    mark, note, signed_at = (
        (await backend.last_use(prefix.request)).mark,
        notes.read(),
        notes.signed_at,
    )
    if mark and mark != note.last_use:
        notes.note_use(mark)
    elif mark and note.left_by == found.path.stem:
        return "warmed nothing, since the engine still has the prefix"
    is_free = not mark or (
        mark == note.last_use and (note.left_by or time.time() - note.seen_at > _IN_USE_SECONDS)
    )
    if not is_free or note.seen_at < signed_at > time.time() - _STARTING_SECONDS:
        return "warmed nothing, since a chat may be using the engine"
    # On a cold engine it goes in pieces, which stop if another client comes.
    prefix = prefix._replace(is_awaited=mark != "", may_load=True)
    if not (box := await _unless_launched(proxy, prefix, notes, signed_at)):
        return "stopped, since a launch has taken over"
    refusal = box.session.state.refusal
    if box.session.state.has_failed:
        raise SetupError(f"Nothing was warmed, since {refusal}.")
    if not refusal:
        await backend.save(Wish("prefix", found.path.stem, prefix, is_last=True))
        mark, is_ours = await backend.last_use(prefix.request)
        notes.note_use(mark, found.path.stem * is_ours)
    if box.warmed_tokens or not refusal:
        return f"warmed about {box.warmed_tokens:,} tokens of {saved.program}'s prefix"
    return f"warmed nothing, since {refusal}"


async def _unless_launched(
    proxy: Proxy, prefix: Prefix, notes: EngineNotes, signed_at: float
) -> TextBox | None:
    """A further piece would cut back the whole prefix that a launch sends."""
    settled = asyncio.ensure_future(proxy.tracker.settled(box := proxy.tracker.warm(prefix)))
    while not settled.done():
        if notes.signed_at != signed_at:
            box.session.forget_unsent()  # the piece in flight runs on, since it is of use
        await asyncio.wait([settled], timeout=_WATCHING_SECONDS)
    return box if notes.signed_at == signed_at else None
