"""This module passes a request for any other route to the engine, and its answer back."""

import json
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from urllib.parse import quote

from ...errors import EarlyfillError
from ...text import parsed_size
from ...wire.interface import AnswerPiece
from ..interface import Passed
from .held import Lease
from .replica import Replica


async def pass_on(replica: Replica, passed: Passed) -> AsyncGenerator[AnswerPiece]:
    client, envelope = replica.dialect.client, passed.envelope
    path = f"{quote(passed.path, safe='/:@')}?{envelope.query}"
    headers = client.headers_for(envelope, is_early=False, path=passed.path)
    await replica.files.settled()
    with _taking_a_slot(replica, passed) if passed.generates else nullcontext() as may_reveal:
        if may_reveal:  # so that all of its prompt counts as cached, as for a completion
            async with client.send("POST", path, _as_warm_up(passed), headers) as warmed:
                await warmed.aread()
        async with (
            client.silence(client.relay_seconds) as heard,
            client.send(passed.method, path, passed.data, headers) as answer,
        ):
            kept = client.headers_of(answer)
            if not answer.is_success:
                yield AnswerPiece(client.redacted(await answer.aread()), answer.status_code, kept)
                return
            yield AnswerPiece(b"", answer.status_code, kept)
            async for data in answer.aiter_bytes():
                heard(is_waiting=True)
                yield AnswerPiece(data, answer.status_code, kept)
                heard()


@contextmanager
def _taking_a_slot(replica: Replica, passed: Passed) -> Iterator[bool]:
    """Yield whether the answer's count of cached tokens could tell of someone's unsent text."""
    cache, lease = replica.cache, Lease()
    if cache.has_slots or not replica.flights.room_for(lease):
        replica.flights.preempt_all()
    cache.replying.add(lease)
    try:
        yield replica.shows_reuse and passed.path != "/api/generate" and bool(cache.unsent)
    finally:
        cache.replying.remove(lease)
        cache.unsent.note_hidden(False, time.monotonic())
        replica.note_passed()


def _as_warm_up(passed: Passed) -> bytes:
    """Python's own parser takes more than ours. What it can't read either goes as it is."""
    with suppress(EarlyfillError, ValueError, TypeError, RecursionError):
        parsed_size(passed.data)
        least = dict.fromkeys(("max_tokens", "max_output_tokens", "n_predict"), 2)
        return json.dumps(json.loads(passed.data) | least | {"stream": False}).encode()
    return passed.data
