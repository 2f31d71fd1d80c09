"""SIGTERM lets a completion finish, and ends one that takes too long with an error."""

import asyncio

import pytest

from benchmarks.service import Service, reply_to
from tests.support.application import application, asking, chunks_of, said
from tests.support.servers import eventually, serve_in_process, site


@pytest.mark.parametrize("is_in_time", [True, False])
async def test_sigterm_during_completions(is_in_time):
    (service := Service()).flowing.clear()
    async with site(*service.routes()) as url:
        flags = "--api", "--backend=openai", f"--backend-url={url}"
        serving = serve_in_process(*flags, f"--shutdown-seconds={60 if is_in_time else 0.2}")
        async with application(serving) as app:
            asked = asyncio.gather(*(app.complete(asking("why", stream=s)) for s in (True, False)))
            await eventually(lambda: service.in_flight == 2)
            app.server.process.terminate()
            if is_in_time:
                while (await app.http.get("/healthz")).status_code != 503:
                    pass
                assert (await app.complete(asking("late"))).status_code == 503
                service.flowing.set()
            streamed, whole = await asked
            await app.server.process.wait()
            assert b"Traceback" not in await app.server.log
    if is_in_time:
        assert said(streamed) == said(whole) == reply_to(asking("why"))
    else:
        assert "shutting down" in chunks_of(streamed)[-1]["error"]["message"]
        assert whole.status_code == 503
