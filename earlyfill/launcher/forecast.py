"""This module turns what earlier launches have saved into the prefixes that are likely to come."""

import time
from contextlib import suppress

from ..backends.interface import KEPT_SECONDS, LastSession, Prefix
from ..errors import EarlyfillError
from ..proxy.chat_files import Place, read_chats
from ..proxy.instructions import as_of_today, moved
from ..proxy.proxy import Proxy
from ..proxy.shapes import system_texts
from ..proxy.tracker import Exchanged
from ..wire import WIRES
from ..wire.interface import Envelope, Headers
from .keys import keys_from
from .prefix_files import SavedPrefix


def new_session(
    proxy: Proxy, saved: SavedPrefix, folder: str, last: LastSession | None
) -> Prefix | None:
    """Return None if the file is of no use."""
    wire = next((each for each in WIRES if each.path == saved.route), None)
    is_moved = saved.folder != folder
    if wire and not (is_moved and not proxy.backend.info.takes_guesses):
        with suppress(EarlyfillError, ValueError):
            body = as_of_today(saved.body, saved.saved_at)
            body = moved(wire, body, saved.folder, folder) if is_moved else body
            request = proxy.read_early(wire, body, Envelope(saved.headers + _keys(proxy, saved)), 0)
            last = last if last and time.time() - last.ended_at < KEPT_SECONDS else None
            # An agent that sends no turns of context has the folder's rules in its system prompt.
            turns = wire.turns(saved.body)
            has_context = len(turns) > len(request.messages) or any(map(wire.context_of, turns))
            is_rough = is_moved and not has_context
            return Prefix(
                request, is_awaited=True, is_guess=True, last_session=last, is_rough=is_rough
            )
    return None


def resumed_session(proxy: Proxy, place: Place, saved: SavedPrefix | None) -> Prefix | None:
    """Return the next turn of the newest chat that was remembered here."""
    for chat in read_chats(place, most=1):
        with suppress(EarlyfillError, LookupError, ValueError):
            request = chat.request(proxy.read_early)
            wire, turns, at = (
                request.wire,
                request.wire.turns(chat.body),
                len(system_texts(request)),
            )
            # An agent writes its system prompt anew, and keeps the dates in its history.
            dated = as_of_today(wire.with_turns(chat.body, turns[: at + 1]), chat.saved_at)
            chat.body = wire.with_turns(dated, [*wire.turns(dated)[:at], *turns[at:]])
            request = chat.request(proxy.read_early, _keys(proxy, saved) if saved else ())
            exchanged = Exchanged(request, reply=chat.answer)
            if prefix := proxy.tracker.next_prefix(exchanged, is_awaited=True):
                return prefix._replace(is_guess=True)
    return None


def _keys(proxy: Proxy, saved: SavedPrefix) -> Headers:
    return () if proxy.settings.backend_key else keys_from(saved.keys)
