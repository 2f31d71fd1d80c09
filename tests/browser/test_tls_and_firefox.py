"""The widget as it is deployed, and in a second browser."""

import asyncio
import subprocess

from playwright.async_api import expect
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

from benchmarks.loopback import free_port
from tests.support.programs import copy_example, find_program, running
from tests.support.servers import eventually
from tests.support.widget import CHAT, Widget


async def test_wss_behind_nginx(page, server, puppet, tmp_path):
    port, ours = free_port(), server.http.rpartition(":")[2]
    copy_example("replicas", tmp_path, {8000: port, 8001: ours, 8002: ours})
    certify = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem"
    command = [find_program("openssl"), *certify.split()]
    await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, check=True, capture_output=True)
    config = tmp_path / "nginx.conf"
    tls = f":{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;"
    config.write_text(config.read_text().replace(f":{port};", tls))
    page, sockets = await page.context.browser.new_page(ignore_https_errors=True), []
    page.on("websocket", lambda socket: sockets.append(socket.url))
    with running([find_program("nginx"), "-p", tmp_path, "-c", config], port):
        widget = await Widget(page).open(f"https://127.0.0.1:{port}")
        await widget.box.fill("why")
        await eventually(lambda: any(each.editor.text for each in server.registry._open.values()))
        puppet.say("Because $x^2$")
        await widget.turn("why")
        await widget.open(page.url)
        await expect(widget.replies.locator("math")).to_be_visible()
    assert set(sockets) == {f"wss://127.0.0.1:{port}/ws"}


async def test_firefox_types_attaches_typesets_and_comes_back(server, puppet, tmp_path):
    options = webdriver.FirefoxOptions()
    options.binary_location = find_program("firefox-esr", "firefox")
    options.add_argument("--headless")
    options.ignore_local_proxy_environment_variables()
    service = webdriver.FirefoxService(find_program("geckodriver"))
    (tmp_path / "notes.txt").write_bytes(b"\xef\xbb\xbfa\r\nb")

    def visit():
        with webdriver.Firefox(options, service) as browser:
            until = WebDriverWait(browser, 30, 0.05).until

            def find(selector):
                root = browser.find_element("css selector", "earlyfill-chat").shadow_root
                return until(lambda _: root.find_element("css selector", selector))

            browser.get(server.http)
            until(lambda _: browser.execute_script(f"return {CHAT}?.state === 'ready'"))
            find("input[type=file]").send_keys(str(tmp_path / "notes.txt"))
            find("[part=file]")
            find("textarea").send_keys("why")
            (conversation,) = server.registry._open.values()
            until(lambda _: conversation.editor.text.endswith("why"))
            find("textarea").send_keys(Keys.ENTER, "unsent")
            find("[part~=reply] mfrac")
            browser.refresh()
            find("[part~=reply] mfrac")
            return find("[part~=reply]").text, find("textarea").get_property("value")

    puppet.say("20~25 or 30~35 is $\\frac{1}{2}$")
    reply, box = await asyncio.to_thread(visit)
    assert (reply[:17], box) == ("20~25 or 30~35 is", "unsent")
    assert puppet.asked == [["File: notes.txt\n```\na\nb\n```\n\nwhy"]]
