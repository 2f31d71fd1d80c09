import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.models import REAL_MODEL
from tests.support.servers import serve


@pytest.fixture
async def page():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on the PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        expect.set_options(timeout=60_000)
        yield await browser.new_page()
        await browser.close()


async def test_a_person_can_chat_reload_and_delete(page):
    async with serve(REAL_MODEL, max_tokens=16, message_chars=100) as server:
        await page.goto(server.http)
        box, status = page.get_by_label("Message"), page.locator("#status")
        await expect(status).to_contain_text("Connected")
        await box.press_sequentially("<b>What is the capital of France?")
        await expect(status).to_contain_text("tokens prefilled")
        await box.press("Enter")
        await expect(page.locator("#log small")).to_contain_text("First text after")

        await page.reload()
        await expect(page.locator(".user")).to_have_text("<b>What is the capital of France?")
        await expect(page.locator(".reply")).to_contain_text("Paris")

        await box.fill("x" * 101)
        await box.press("Enter")
        await expect(status).to_contain_text("Shorten the message")
        await expect(box).to_have_value("x" * 101)

        await page.get_by_text("Delete chat").click()
        await expect(page.locator("#log")).to_be_empty()
