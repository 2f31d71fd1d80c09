"""This module refreshes the system prompt's shared cache when a template writes a new date."""

import asyncio
import time
from functools import partial

from ...engine.engine import Engine
from .template import Template

_CHECK_SECONDS = 1
_REST = 10  # times as long as the computing took, since a template may write the time of day too


async def follow_date(template: Template, engine: Engine) -> None:
    loop = asyncio.get_running_loop()
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        if await asyncio.to_thread(template.refresh):
            started, done = time.monotonic(), asyncio.Event()
            finish = partial(loop.call_soon_threadsafe, done.set)
            engine.call(engine.replace_system_prefix, template.system_prefix, finish)
            await done.wait()
            await asyncio.sleep(_REST * (time.monotonic() - started))
