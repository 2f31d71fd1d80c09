"""This module empties slot files on request, where no server of ours is running."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

from ...settings import Settings, is_loopback, without_secrets
from ..slot_records import all_records
from .client import Client
from .llama_slots import LlamaSlots
from .slot_files import FAULTS, empty_files

_SECONDS = 30


async def empty_slot_files(settings: Settings) -> None:
    """Empty those whose records are void. A record stays if its engine can't do that now."""
    void = [each for each in all_records() if not each.name]
    for url in {each.url for each in void}:
        files = [each for each in void if each.url == url]
        # The key is for the engine that the settings name, and no other machine may get it.
        is_its_own = url in map(without_secrets, settings.backend_url) or (
            not settings.backend_url and is_loopback(urlsplit(url).hostname or "")
        )
        key = settings.backend_key if is_its_own else None
        client = Client(
            url, settings.model_copy(update={"backend": "llama-server", "backend_key": key})
        )
        with suppress(TimeoutError, *FAULTS):
            async with asyncio.timeout(_SECONDS):
                slots = LlamaSlots(client, files[0].model)
                if await slots.has_folder():
                    await empty_files(slots, await slots.vacate(None), files)
        await client.close()
