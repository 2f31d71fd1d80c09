import re

from playwright.async_api import expect

from tests.support.models import REAL_MODEL
from tests.support.servers import serve
from tests.support.widget import Widget, axe_violations

ABOVE_ZERO = re.compile(r"^[1-9]")


async def test_the_demo_shows_the_work_the_wait_and_a_race(page):
    async with serve(REAL_MODEL, demo=True, max_tokens=24) as server:
        widget = await Widget(page).open(server.http)
        await expect(widget.button("What you just typed")).to_be_disabled()
        await widget.box.fill("What is the capital of Spain?")
        await expect(page.locator("#mirror mark")).to_have_text("What is the capital of Spain?")
        await widget.box.fill("What is the capital of France?")
        await expect(page.locator("#last-edit del")).to_have_text("Spain?")
        for figure in ("#cached", "#rolled-back", "#drafted"):
            await expect(page.locator(figure)).to_have_text(ABOVE_ZERO)
        await widget.box.press("Enter")
        await expect(widget.replies).to_contain_text("Paris")
        await expect(page.locator("#waits")).to_contain_text(re.compile(r"prefill.*delivery \d"))

        widget.sent.clear()
        await widget.button("What you just typed").click()
        await expect(page.get_by_role("status")).to_contain_text("Every mode gave the same reply")
        await expect(page.locator(".lane .text")).to_contain_text(["Paris"] * 3)
        hellos = [(hello["mode"], hello.get("session")) for hello in widget.frames("hello")]
        assert hellos == [("off", None), ("prefill", None), ("draft", None)]
        assert len(widget.frames("delete")) == 3
        await expect(page.locator("#chart path:not(.grid)")).to_have_count(3)

        for scheme, width in (("light", 1280), ("dark", 340)):
            await page.emulate_media(color_scheme=scheme)
            await page.set_viewport_size({"width": width, "height": 900})
            assert await axe_violations(page) == []
            assert await page.evaluate("document.documentElement.scrollWidth") == width


async def test_the_demo_offers_only_the_servers_modes_and_never_races_private_typing(page, tiny):
    async with serve(tiny, demo=True, mode="prefill", max_tokens=8) as server:
        widget = await Widget(page).open(server.http)
        await expect(page.locator("[value=draft]")).to_be_disabled()
        await page.get_by_role("switch").uncheck()
        await widget.turn("why")
        await expect(page.locator("#waits")).to_contain_text("typing not sent")
        await expect(widget.button("What you just typed")).to_be_disabled()

        await page.locator("[value=off]").check()
        await widget.until("chat.server?.mode == 'off'")
        await expect(widget.asked).to_have_text(["why"])
        await widget.button("An edit in the middle").click()
        await expect(page.get_by_role("status")).to_contain_text("same reply")
        assert widget.frames("submit")[-1]["text"] == "Why do koalas sleep so much?"
        await expect(page.locator(".lane")).to_have_count(2)
