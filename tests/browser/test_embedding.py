import gzip
import subprocess

import httpx
import pytest
from playwright.async_api import expect

from tests.support.programs import copy_example
from tests.support.servers import eventually, serve
from tests.support.widget import ROOT, Widget, axe_violations, host_page


@pytest.fixture
async def server(tiny, site):
    async with serve(tiny, max_tokens=12, allow_origin=[site.origin]) as served:
        yield served


def install_example(name, site, server):
    """Into the site, with the test's server for the default one."""
    copy_example(name, site.folder, {8000: server.http.rpartition(":")[2]})


async def test_the_bundle_is_small_and_may_be_cached(server):
    async with httpx.AsyncClient(trust_env=False) as http:
        bundle = await http.get(f"{server.http}/earlyfill.js")
        again = await http.get(bundle.url, headers={"If-None-Match": bundle.headers["ETag"]})
    assert bundle.headers["Content-Encoding"] == "gzip"
    assert len(gzip.compress(bundle.content)) <= 40_000
    assert again.status_code == 304


async def test_it_works_under_a_strict_policy_and_hostile_styles(page, site, server, puppet):
    site.policy = (
        f"default-src 'none'; script-src {server.http}; connect-src {server.url}; "
        "style-src 'self'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
    (site.folder / "host.css").write_text("* { letter-spacing: 9px } textarea { display: none }")
    host_page(
        site, server, '<link rel="stylesheet" href="host.css"><earlyfill-chat></earlyfill-chat>'
    )
    await page.add_init_script(
        """window.blocked = [];
        addEventListener("securitypolicyviolation", event => blocked.push(event.violatedDirective))"""
    )
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    widget = await Widget(page).open(site.origin)
    puppet.say("| a |\n| -: |\n| 1 |\n\n```\ncode\n```")
    await widget.turn("why")
    await expect(page.get_by_role("cell")).to_have_css("text-align", "right")
    await expect(widget.asked).to_have_css("letter-spacing", "normal")
    assert {url.split("/")[-1] for url in requests} == {"", "host.css", "earlyfill.js"}
    puppet.say(r"\[\begin{aligned} \color{red} a &= \boxed{1} \\ b &= 2 \end{aligned}\]")
    await widget.turn("and then")
    await expect(page.locator("math mtable")).to_be_visible()
    assert requests[-1] == f"{server.http}/earlyfill-math.js"
    assert await page.evaluate("blocked") == []


@pytest.mark.parametrize("capture", ["true", "false"])
async def test_the_pages_shortcuts_spare_the_box(page, site, server, capture):
    shortcuts = f"""<input id="search"><script>document.addEventListener("keydown", event => {{
      if (event.target.matches("input, textarea") || !"/k".includes(event.key)) return;
      event.preventDefault();
      search.focus();
    }}, {capture})</script>"""
    host_page(site, server, f"{shortcuts}<earlyfill-chat></earlyfill-chat>")
    widget = await Widget(page).open(site.origin)
    await widget.box.press_sequentially("Is 1/2 enough? ok")
    await expect(widget.box).to_have_value("Is 1/2 enough? ok")
    await widget.box.press("Control+k")
    await expect(page.locator("#search")).to_be_focused()


async def test_a_page_that_is_not_allowed_is_named_in_the_log(page, site, tiny, caplog):
    async with serve(tiny) as server:
        host_page(site, server, "<earlyfill-chat></earlyfill-chat>")
        await page.goto(site.origin)
        await expect(page.get_by_role("alert")).to_contain_text("Can't reach the server")
    assert f"'{site.origin}'. If it is yours: add it with --allow-origin" in caplog.text


async def test_properties_set_before_the_script_loads_count(page, site, server):
    host_page(
        site,
        server,
        """<earlyfill-chat id="c" share-typing="off" placeholder="Go on"></earlyfill-chat>
        <script>c.getToken = async () => "early"; c.strings = {title: "Hilfe"}</script>""",
    )
    widget = await Widget(page).open(site.origin)
    assert widget.frames("hello")[0]["token"] == "early"
    await expect(page.get_by_role("region", name="Hilfe")).to_be_visible()
    await expect(widget.box).to_have_attribute("placeholder", "Go on")
    await expect(page.get_by_role("switch")).not_to_be_checked()


@pytest.mark.parametrize("storage", ["allowed", "forbidden"])
async def test_a_remount_keeps_the_chat_and_leaves_one_socket(page, site, server, storage):
    forbid = """<script>for (const name of ["sessionStorage", "localStorage"])
        Object.defineProperty(window, name, {get() { throw Error("forbidden") }})</script>"""
    host_page(site, server, f"{forbid * (storage == 'forbidden')}<earlyfill-chat></earlyfill-chat>")
    sockets = []
    page.on("websocket", lambda socket: sockets.append(socket))
    widget = await Widget(page).open(site.origin)
    await widget.turn("why")
    await widget.box.fill("kept")
    await page.locator("earlyfill-chat").evaluate(
        "chat => { for (const _ of [1, 2]) { chat.remove(); document.body.append(chat) } }"
    )
    await expect(widget.asked).to_have_text(["why"])
    await expect(widget.box).to_have_value("kept")
    await eventually(lambda: sum(not socket.is_closed() for socket in sockets) == 1)


async def test_two_widgets_on_a_page_keep_their_own_chats(page, site, server):
    host_page(site, server, "<earlyfill-chat></earlyfill-chat>" * 2)
    await page.goto(site.origin)
    for box, text in zip(await page.get_by_role("textbox").all(), ["one", "two"], strict=True):
        await box.fill(text)
        await box.press("Enter")
    await page.reload()
    await expect(page.locator("[part~=user]")).to_have_text(["one", "two"])


async def test_the_static_page_example_opens_a_launcher_by_keyboard(page, site, server, puppet):
    install_example("static-page", site, server)
    widget = Widget(page)
    await page.goto(site.origin)
    assert await axe_violations(page) == []
    assert widget.sent == []  # no connection until it is opened
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    puppet.say("Because")
    await page.keyboard.type("why\n")
    await expect(widget.replies).to_have_text("Because")
    assert await axe_violations(page) == []
    await page.keyboard.press("Escape")
    await expect(widget.button("Open chat")).to_be_focused()


async def test_the_plain_form_example(page, site, server, puppet):
    install_example("plain-form", site, server)
    widget = Widget(page)
    await page.goto(site.origin)
    await page.get_by_label("Question").fill("why")
    await eventually(lambda: widget.servers_box() == "why")
    for _ in range(2):
        await widget.button("Ask").click()
    await expect(page.get_by_role("alert")).to_have_text("A reply is still running.")
    puppet.say("Because")
    await expect(page.locator("output")).to_have_text("Because")
    await expect(page.get_by_role("alert")).to_have_text("")
    await expect(page.get_by_label("Question")).to_have_value("")

    await page.get_by_label("Question").fill("never mind")
    await eventually(lambda: widget.servers_box() == "never mind")
    await page.locator("form").evaluate("form => form.reset()")
    await eventually(lambda: widget.servers_box() == "")


async def test_the_plain_form_example_says_when_it_cannot_connect(page, site, tiny):
    async with serve(tiny) as server:  # which doesn't allow the page
        install_example("plain-form", site, server)
        await page.goto(site.origin)
        await page.get_by_label("Question").fill("why is that")
        await page.get_by_role("button").click()
        await expect(page.get_by_role("alert")).to_contain_text("Can't reach the chat server")
        await expect(page.get_by_text("why is that")).to_be_visible()
    await page.goto(f"{site.origin}/?without-the-script")
    await expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    await expect(page.get_by_role("button")).to_be_disabled()


@pytest.fixture
def react_example(site, server):
    """Installed from the packed file, and checked against its types."""
    install_example("react", site, server)
    for command in (["pack", ROOT / "frontend"], ["install", "--no-audit"], ["run", "build"]):
        subprocess.run(["npm", *command], cwd=site.folder, check=True)


@pytest.mark.usefixtures("react_example")
async def test_the_react_example(page, site, puppet):
    widget = await Widget(page).open(site.origin)
    puppet.say("From the widget")
    await widget.turn("why")
    await expect(page.get_by_text("The first text came after")).to_be_visible()

    own_box = page.get_by_label("Question")
    await own_box.press_sequentially("how")
    await expect(page.get_by_text("(3 characters)")).to_be_visible()
    puppet.say("From the client")
    await own_box.press("Enter")
    await expect(page.get_by_text("how From the client")).to_be_visible()
    await expect(page.get_by_text("(0 characters)")).to_be_visible()
