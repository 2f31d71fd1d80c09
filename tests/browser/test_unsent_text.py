"""Unsent text stays with its user, its tab and its chat."""

import asyncio

import pytest
from playwright.async_api import expect

from earlyfill import User
from tests.support.servers import SECRET, eventually, serve_function, token
from tests.support.widget import Widget, host_page

FOCUSED = "document.querySelector('earlyfill-chat').shadowRoot.activeElement?.localName"


class Agent:
    def __init__(self):
        self.asked, self.fails, self.may_end = [], False, asyncio.Event()
        self.may_end.set()

    async def answer(self, request):
        await request.submitted()
        self.asked.append(request.last_text)
        if self.fails:
            raise ValueError
        yield "Begun"
        await self.may_end.wait()
        yield " and ended."


@pytest.fixture
async def server(site):
    agent = Agent()
    async with serve_function(
        agent.answer, allow_origin=[site.origin], auth_secret=SECRET
    ) as served:
        served.agent = agent
        yield served


@pytest.fixture
async def widget(page, site, server):
    host_page(site, server, f'<earlyfill-chat token="{token("ann")}"></earlyfill-chat>')
    return await Widget(page).open(site.origin)


async def test_undo_brings_nothing_back_for_the_next_user(widget):
    await widget.box.press_sequentially("ann's secret")
    for key in ("Control+a", "Delete"):
        await widget.box.press(key)
    await widget.element.evaluate(
        "(chat, bob) => { chat.signOut(); chat.setAttribute('token', bob) }", token("bob")
    )
    await widget.until("chat.state === 'ready'")
    for _ in range(3):
        await widget.box.press("Control+z")
        await expect(widget.box).to_have_value("", timeout=100)
    await widget.box.press_sequentially("hi")
    await eventually(lambda: widget.servers_box() == "hi")


async def test_private_text_stays_when_another_tab_turns_the_switch_on(widget, site):
    await widget.turn("first")
    await widget.page.get_by_role("switch").uncheck()
    await widget.box.fill("a secret")
    other = await Widget(await widget.page.context.new_page()).open(site.origin)
    await other.page.get_by_role("switch").check()
    await widget.until("chat.shareTyping")
    await widget.button("Edit").click()
    await widget.box.fill("an edit")
    await eventually(lambda: widget.servers_box() == "an edit")
    await widget.button("Cancel").click()
    await eventually(lambda: widget.servers_box() != "an edit")
    assert "secret" not in str(widget.sent)
    await widget.box.fill("a secret no more")
    await eventually(lambda: widget.servers_box() == "a secret no more")


@pytest.mark.parametrize("was_connected", [False, True])
async def test_text_outlasts_reloads_while_the_server_is_away(page, site, server, was_connected):
    def visit(name, count):
        tag = f'<earlyfill-chat url="{server.url}" token="{token(name, n=count)}"></earlyfill-chat>'
        host_page(site, server, tag)
        return page.goto(f"{site.origin}/?{count}")

    widget = Widget(page)
    if was_connected:
        await visit("ann", 0)
        await widget.until("chat?.state === 'ready'")
    await page.route_web_socket("**/ws", lambda socket: socket.close())
    for count, (before, typed) in enumerate([("", "ann's"), ("ann's", "ann's text")], 1):
        await visit("ann", count)
        await expect(widget.box).to_have_value(before)
        await widget.box.fill(typed)
    await visit("ann", 3)
    await expect(widget.box).to_have_value("ann's text")
    await visit("bob", 4)
    await expect(widget.problem).to_be_visible()
    assert "ann's" not in await page.evaluate("JSON.stringify(sessionStorage)")
    await expect(widget.box).to_have_value("")


@pytest.mark.parametrize("corrected", ["Hello", "Helo there"])
async def test_retry_sends_the_message_as_it_was_corrected(widget, server, corrected):
    server.agent.fails = True
    await widget.send("Helo")
    await expect(widget.box).to_have_value("Helo")
    await expect(widget.problem).to_be_visible()
    server.agent.fails = False
    await widget.box.fill(corrected)
    await widget.problem.get_by_role("button").click()
    await expect(widget.replies).to_have_text("Begun and ended.")
    assert (server.agent.asked, await widget.read("box")) == (["Helo", corrected], "")


async def test_a_chat_that_is_left_keeps_its_edit_and_finishes_its_reply(widget, server):
    async def reopen(title):
        await widget.button("Your chats").click()
        await widget.chats.filter(has_text=title).get_by_role("button").first.click()
        await expect(widget.asked).to_have_text([title])

    await widget.turn("first")
    await widget.button("New chat").click()
    server.agent.may_end.clear()
    await widget.send("second")
    await expect(widget.replies).to_have_text("Begun")
    await reopen("first")
    server.agent.may_end.set()
    await eventually(lambda: server.metric("turns_total", mode="draft", reason="stop") == 2)

    await widget.box.fill("the next message")
    await widget.button("Edit").click()
    await widget.box.fill("first, edited")
    await reopen("second")
    await expect(widget.replies).to_have_text("Begun and ended.")
    assert (await widget.read("box"), await widget.read("editing")) == ("the next message", None)
    await reopen("first")
    await widget.button("Edit").click()
    await expect(widget.box).to_have_value("first, edited")


async def test_another_window_is_blamed_only_while_it_has_the_chat(widget, server):
    await widget.turn("first")
    async with server.connect(token=token("ann"), session=await widget.read("session")):
        await expect(widget.problem).to_contain_text("open in another window")
    await expect(widget.problem).to_be_hidden()
    await widget.turn("second")


async def test_a_slow_hello_from_a_closed_socket_is_no_other_window(page, site):
    held = asyncio.Queue()

    async def authenticate(_, token):
        if token == "slow":
            held.put_nowait(release := asyncio.Event())
            await release.wait()
        return User("ann")

    hooks = {"authenticate": authenticate}
    async with serve_function(Agent().answer, hooks, allow_origin=[site.origin]) as server:
        host_page(site, server, '<earlyfill-chat token="quick"></earlyfill-chat>')
        widget = await Widget(page).open(site.origin)
        await widget.turn("first")
        await widget.element.evaluate("chat => chat.setAttribute('token', 'slow')")
        release = await held.get()
        await widget.element.evaluate("chat => chat.setAttribute('token', 'quick')")
        await widget.until("chat.state === 'ready'")
        release.set()
        await eventually(lambda: any(each.get("if_free") for each in widget.frames("hello")))
        await widget.until("chat.state === 'ready'")
        await expect(widget.problem).to_be_hidden()


async def test_the_focus_outlasts_the_control_that_had_it(widget, server):
    server.agent.may_end.clear()
    await widget.send("first")
    await widget.button("Stop").focus()
    server.agent.may_end.set()
    await widget.page.wait_for_function(f"() => {FOCUSED} === 'textarea'")

    await widget.button("Your chats").click()
    await widget.button("Delete chat").click()
    await widget.button("Delete").click()
    await expect(widget.page.get_by_text("You have no chats yet")).to_be_visible()
    await widget.page.wait_for_function(f"() => {FOCUSED} === 'nav'")
