"""A handover moves a sent prompt's cache from the llama-server that took the typing."""

import logging
import secrets

from ...core import Request
from ..interface import EngineWork
from .errors import EngineError
from .llama_slots import LlamaSlots
from .warmer import Warmer

log = logging.getLogger(__name__)

_PROCESS = secrets.token_hex(4)


async def hand_over(source: Warmer, target: Warmer, request: Request) -> None:
    """If anything fails, the target simply computes the prompt itself."""
    giver, taker = (LlamaSlots(w.replica.dialect.client, w.replica.model) for w in (source, target))
    was_warmed, held = (
        bool(source.work and source.work.text),
        await source.claim(request, EngineWork()),
    )
    if not was_warmed:
        return
    # One file for each slot, so that the folder doesn't grow with the conversations.
    name = f"earlyfill-{_PROCESS}-{id(source.replica):x}-{source.slot}.bin"
    source.replica.cache.replying.add(source.lease)  # no other typing may enter the slot now
    try:
        # This leaves just the submitted prompt in the slot, and none of what was typed and deleted.
        await source.complete(source.call(request, held).as_warm_up(), held)
        await giver.save(source.slot, name)
        await taker.restore(target.slot, name)
    except EngineError as error:
        source.replica.backing_off.extend()
        log.warning("A cache wasn't moved from %s: %s %s", source.replica.name, error, error.detail)
    finally:
        source.replica.cache.replying.discard(source.lease)
