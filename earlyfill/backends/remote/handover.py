"""Moves a submitted prompt's cache from the llama-server that took the typing to another."""

import logging
import secrets

from ...core import Request
from .dialects.interface import warm_up_for
from .dialects.llama_server import LlamaServer
from .errors import EngineError
from .warmer import Warmer

log = logging.getLogger(__name__)

_PROCESS = secrets.token_hex(4)


async def hand_over(source: Warmer, target: Warmer, request: Request) -> None:
    """If anything fails, the target simply computes the prompt itself."""
    giver, taker = source.replica.dialect, target.replica.dialect
    assert isinstance(giver, LlamaServer)
    assert isinstance(taker, LlamaServer)
    await source.finish_warm_up()
    slot, destination = source.lease.slot, target.lease.slot
    if not source.warmed or slot is None or destination is None:
        return
    # One file for each slot, so that the folder doesn't grow with the conversations.
    name = f"earlyfill-{_PROCESS}-{id(source.replica):x}-{slot}.bin"
    source.lease.replying = True  # nobody else's typing may enter the slot before it is saved
    try:
        # This leaves just the submitted prompt in the slot, and none of what was typed and deleted.
        await giver.complete(source.call(warm_up_for(request)))
        await giver.save(source.replica.model, slot, name)
        await taker.restore(target.replica.model, destination, name)
    except EngineError as error:
        source.replica.backing_off.extend()
        log.warning("A cache wasn't moved from %s: %s %s", source.replica.name, error, error.detail)
    finally:
        source.lease.replying = False
