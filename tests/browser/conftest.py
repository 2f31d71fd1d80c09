import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.programs import find_program
from tests.support.widget import Widget


@pytest.fixture
async def page():
    """Fails its test if a script on the page throws."""
    chromium = find_program("chromium", "chromium-browser", "google-chrome")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        expect.set_options(timeout=30_000)
        context = await browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        page, thrown = await context.new_page(), []
        page.on("pageerror", lambda error: thrown.append(error))
        yield page
        await browser.close()
    assert thrown == []


@pytest.fixture
async def widget(server, page):
    return await Widget(page).open(server.http)


@pytest.fixture
def site(tmp_path):
    """A static site on an origin of its own."""

    class Handler(SimpleHTTPRequestHandler):
        def end_headers(self):
            if http.policy:
                self.send_header("Content-Security-Policy", http.policy)
            super().end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as http:
        http.origin, http.folder = f"http://127.0.0.1:{http.server_port}", tmp_path
        http.policy = None
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield http
        http.shutdown()
