import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.async_api import async_playwright, expect

from benchmarks.loopback import free_port
from tests.support.programs import find_program, running
from tests.support.widget import Widget

QUIET = [
    "--headless",
    "--no-sandbox",
    "--no-first-run",
    "--no-startup-window",
    "--no-proxy-server",
    "--hide-scrollbars",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-extensions",
    "--disable-sync",
    "--disable-back-forward-cache",
    "--disable-background-timer-throttling",
    "--disable-renderer-backgrounding",
    "--blink-settings=primaryPointerType=4,availablePointerTypes=4",  # a mouse
]


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    """Its address. Starting one takes longer than most tests, which each get their own context."""
    program, port = find_program("chromium", "chromium-browser", "google-chrome"), free_port()
    flags = [f"--remote-debugging-port={port}", f"--user-data-dir={tmp_path_factory.mktemp('ch')}"]
    with running([program, *QUIET, *flags], port, stderr=subprocess.DEVNULL):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
async def page(chromium):
    """Fails its test if a script on the page throws."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.connect_over_cdp(chromium)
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
