"""A sign-out reaches every tab of the site."""

import json

import pytest
from playwright.async_api import expect

from tests.support.servers import SECRET, eventually, serve, token
from tests.support.widget import Widget, everything, host_page

SIGN_OUT = "chat => chat.signOut()"


@pytest.fixture
async def server(tiny, site):
    async with serve(tiny, max_tokens=4, allow_origin=[site.origin], auth_secret=SECRET) as served:
        yield served


async def tab(page, site, server, attributes):
    host_page(site, server, f"<earlyfill-chat {attributes}></earlyfill-chat>")
    (site.folder / "index.html").rename(site.folder / (name := f"{len(page.context.pages)}.html"))
    return await Widget(await page.context.new_page()).open(f"{site.origin}/{name}")


@pytest.mark.parametrize("other_tab", ["open", "frozen", "away", "away, and storage is cleared"])
async def test_no_tab_keeps_or_writes_back_a_remembered_chat(page, site, tiny, other_tab):
    async with serve(tiny, max_tokens=4, allow_origin=[site.origin]) as server:
        first = await tab(page, site, server, "remember")
        other = await tab(page, site, server, 'remember id="on-another-page"')
        await other.turn("ann's turn")
        await other.box.fill("ann's unsent")
        address, tools = other.page.url, await page.context.new_cdp_session(other.page)
        if other_tab == "frozen":
            await tools.send("Page.setWebLifecycleState", {"state": "frozen"})
        elif other_tab != "open":
            await other.page.goto("about:blank")
        await first.element.evaluate(SIGN_OUT)
        assert "ann's" not in await everything(first.page)
        if other_tab == "frozen":
            await tools.send("Page.setWebLifecycleState", {"state": "active"})
        elif other_tab != "open":
            if "cleared" in other_tab:
                await first.page.evaluate("localStorage.clear()")
                await first.page.goto("about:blank")
            await other.open(address)
        await expect(other.box).to_have_value("")
        await other.turn("bob's turn")
        assert [each["title"] for each in await other.read("list()")] == ["bob's turn"]
        assert "ann's" not in await everything(other.page)


@pytest.mark.parametrize("given_by", ["attribute", "getToken", "launcher", "getToken, launcher"])
async def test_another_tab_no_longer_lists_or_sends_as_that_user(page, site, server, given_by):
    anns = token("ann")
    first, other, bobs = [
        await tab(page, site, server, f'token="{t}"') for t in (anns, anns, token("bob"))
    ]
    await other.turn("ann's turn")
    await bobs.box.fill("bob's unsent")
    if "launcher" in given_by:
        given = f'token="{anns}"' * (given_by == "launcher")
        launcher = f"<earlyfill-chat launcher {given}></earlyfill-chat>"
        await other.page.evaluate("html => document.body.setHTMLUnsafe(html)", launcher)
    if "getToken" in given_by:
        await other.element.evaluate("(chat, t) => { chat.getToken = () => t }", anns)
    await first.element.evaluate(SIGN_OUT)
    await expect(other.element).not_to_have_attribute("token", anns)
    await first.element.evaluate(SIGN_OUT)  # a second call is still not for Bob
    other.sent.clear()
    if "launcher" in given_by:
        await other.button("Open chat").click()
    assert await other.read("list().catch(() => 'refused')") == "refused"
    await other.send("as whom?")
    await other.until("chat.failed")
    await expect(other.problem).to_contain_text("aren't signed in")
    assert anns not in json.dumps(other.sent)
    assert "ann's" not in await everything(other.page)
    assert await bobs.read("box") == "bob's unsent"

    await other.element.evaluate("(chat, t) => chat.setAttribute('token', t)", anns)
    await other.until("chat.state === 'ready'")
    assert len(await other.read("list()")) == 1


async def test_tabs_that_each_change_to_the_next_user_both_keep_them(page, site, server):
    tabs = [await tab(page, site, server, f'token="{token("ann")}"') for _ in range(2)]
    for each in tabs:
        await each.element.evaluate("(chat, t) => chat.setAttribute('token', t)", token("bob"))
    for each in tabs:
        await each.turn("bob's turn")
    await eventually(lambda: len(server.services.store._records) == 2)


@pytest.mark.parametrize("placeholder", ["", "loading"])
async def test_a_page_that_gets_its_token_late_signs_nobody_out(page, site, server, placeholder):
    first = await tab(page, site, server, f'token="{token("ann")}"')
    await first.box.fill("kept")
    host_page(site, server, f'<earlyfill-chat token="{placeholder}"></earlyfill-chat>')
    await page.goto(site.origin)
    late = Widget(page)
    await late.element.evaluate("chat => chat.removeAttribute('token')")
    await late.element.evaluate("(chat, t) => chat.setAttribute('token', t)", token("ann"))
    await late.turn("why")
    await first.box.press_sequentially("!")
    await expect(first.box).to_have_value("kept!")
