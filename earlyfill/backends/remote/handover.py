"""Moves a submitted prompt's cache from the llama-server that took the typing to another."""

import logging
import secrets
from collections.abc import Callable

from ...core.request import Chat
from ..interface import Sampling
from .dialects.interface import Call
from .dialects.llama_server import LlamaServer
from .http import EngineError
from .replica import ONE_TOKEN
from .request import Request
from .warmer import Warmer

log = logging.getLogger(__name__)

_PROCESS = secrets.token_hex(4)


async def hand_over(
    source: Warmer, target: Warmer, chat: Chat, call: Callable[[Warmer, Chat, Sampling], Call]
) -> None:
    """If anything fails, the target simply computes the prompt itself."""
    giver, taker = source.replica.dialect, target.replica.dialect
    assert isinstance(giver, LlamaServer)
    assert isinstance(taker, LlamaServer)
    source.take_draft(chat, ONE_TOKEN)
    await source.finish_warm_up()
    slot, destination = source.occupant.slot, target.occupant.slot
    if not source.warmed or slot is None or destination is None:
        return
    # One file for each slot, so that the folder doesn't grow with the conversations.
    name = f"earlyfill-{_PROCESS}-{id(source.replica):x}-{slot}.bin"
    source.occupant.replying = True  # nobody else's typing may enter the slot before it is saved
    # This leaves exactly the submitted prompt in the slot, and none of what was typed and deleted.
    request = Request(giver, call(source, chat, ONE_TOKEN))
    try:
        await request.result()
        await giver.save(slot, name)
        await taker.restore(destination, name)
    except EngineError as error:
        source.replica.backing_off.extend()
        log.warning("A cache wasn't moved from %s: %s %s", source.replica.name, error, error.detail)
    finally:
        request.abort()
        source.occupant.replying = False
