"""The status page reads well in each state, on a phone too."""

from playwright.async_api import expect
from starlette.responses import JSONResponse

from benchmarks.service import Service
from earlyfill.slow_turns import REASONS, SlowTurn, cure_for
from tests.support.application import asking, in_front_of_a_service
from tests.support.widget import axe_violations


class Failing(Service):
    async def answer(self, body):
        return JSONResponse({}, 500)


async def test_each_state_fits_a_phone_and_a_desktop(page):
    async def check(verdict):
        await page.goto(f"{app.server.http}/status")
        await expect(page.locator("section p").first).to_contain_text(verdict)
        for width in (320, 1280):
            await page.set_viewport_size({"width": width, "height": 700})
            assert await page.evaluate("document.documentElement.scrollWidth") == width
        assert await axe_violations(page) == []

    async with in_front_of_a_service(Failing()) as app:
        await check("too early")
        await app.complete(asking("Why?"))
        await check("No. The last message has failed")
    async with in_front_of_a_service() as app:
        await app.complete(asking("Why?"))
        await check("No. 0 of 1 messages")
        await app.hint(body := asking("Why do otters float?"))
        await app.drafted("Why do otters float?")
        await app.complete(body)
        for cause in REASONS:
            turn = SlowTurn(
                79_000, 42_000, 41_200, cause, f"the tool {'x' * 64}", cure_for(cause, "ollama")
            )
            app.server.services.metrics.count_slow_turn(turn)
        await check("Yes. 1 of 2 messages")
        await expect(page.get_by_text("9 completions have waited")).to_be_visible()
