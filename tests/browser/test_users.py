"""Whose text a page holds, and the list of their conversations."""

import json
import time

import pytest
from playwright.async_api import expect

from tests.support.relay import relay_to
from tests.support.servers import SECRET, eventually, serve, token
from tests.support.widget import Widget, axe_violations, everything, host_page


@pytest.fixture
async def server(tiny, site):
    async with serve(tiny, max_tokens=12, allow_origin=[site.origin], auth_secret=SECRET) as served:
        yield served


@pytest.fixture
async def open_server(tiny, site):
    async with serve(tiny, max_tokens=12, allow_origin=[site.origin]) as served:
        yield served


async def visit(widget, site, server, token):
    host_page(site, server, f'<earlyfill-chat token="{token}"></earlyfill-chat>')
    return await widget.open(f"{site.origin}/?{time.time()}")


async def leave_text_everywhere(widget, puppet):
    puppet.say("for ann's eyes")
    await widget.turn("ann's turn")
    await widget.send("ann's unanswered")
    await eventually(lambda: len(puppet.asked) == 2)
    await widget.box.fill("ann's unsent")


async def test_the_next_user_of_a_tab_gets_none_of_the_last_ones_text(page, site, server, puppet):
    widget = await visit(Widget(page), site, server, token("ann"))
    await leave_text_everywhere(widget, puppet)
    await visit(widget, site, server, token("ann", again=True))
    await expect(widget.box).to_have_value("ann's unsent")
    await expect(widget.asked).to_have_text(["ann's turn", "ann's unanswered"])

    host_page(site, server, '<earlyfill-chat token="wrong"></earlyfill-chat>')
    await page.goto(f"{site.origin}/?nobody")
    await expect(widget.problem).to_contain_text("aren't signed in")
    await expect(widget.box).to_have_value("")
    await expect(widget.asked).to_have_count(0)

    widget.sent.clear()
    await visit(widget, site, server, token("bob"))
    await widget.box.press_sequentially("hi")
    await eventually(lambda: widget.servers_box() == "hi")
    assert "ann's" not in await everything(page) + json.dumps(widget.sent)


@pytest.mark.parametrize(
    "change",
    [
        "chat.signOut(); chat.setAttribute('token', bob)",
        "chat.setAttribute('token', bob)",
        "chat.getToken = () => bob; chat.chat.reconnect()",
    ],
)
async def test_one_user_signs_out_and_another_in(page, site, server, puppet, change):
    widget = await visit(Widget(page), site, server, token("ann"))
    await leave_text_everywhere(widget, puppet)
    await eventually(lambda: widget.servers_box().endswith("unsent"))
    await widget.button("Your chats").click()
    await expect(widget.chats).to_have_count(1)
    widget.sent.clear()
    await widget.element.evaluate(f"(chat, bob) => {{ {change} }}", token("bob"))
    await expect(widget.box).to_have_value("")
    await widget.until("chat.state === 'ready'")
    assert "ann's" not in await everything(page) + json.dumps(widget.sent)

    puppet.say("")  # ends Ann's reply
    await eventually(puppet.lines.empty)
    puppet.say("")
    await widget.turn("bob's turn")
    assert puppet.asked[-1] == ["bob's turn"]


async def test_a_fresh_token_for_the_same_user_keeps_everything(page, site, server):
    widget = await visit(Widget(page), site, server, token())
    await widget.turn("why")
    await widget.box.fill("kept")
    await widget.element.evaluate("(chat, t) => chat.setAttribute('token', t)", token(again=True))
    await eventually(lambda: len(widget.frames("hello")) == 2)
    await expect(widget.asked).to_have_text(["why"])
    await expect(widget.box).to_have_value("kept")


async def test_a_message_with_an_expired_token_comes_back_and_is_rejected(page, site, server):
    widget = await visit(Widget(page), site, server, token())
    (conversation,) = server.registry._open.values()
    object.__setattr__(conversation.editor.client.user, "expires", 0)
    await widget.element.evaluate("(chat, t) => { chat.getToken = () => t }", token(exp=1))
    await widget.box.evaluate("box => { box.value = 'why'; box.dispatchEvent(new Event('input')) }")
    assert await widget.read("submit().catch(error => error.code)") == "unauthorized"
    await expect(widget.problem).to_contain_text("sign-in has expired")
    await expect(widget.box).to_have_value("why")
    await expect(widget.button("Stop")).to_be_hidden()


async def test_a_chat_is_listed_while_its_first_reply_runs(page, site, server, puppet):
    widget = await visit(Widget(page), site, server, token())
    await widget.send("slow")
    await eventually(lambda: puppet.asked)
    bobs = await visit(Widget(await page.context.new_page()), site, server, token("bob"))
    assert await bobs.read("list()") == []
    await widget.button("New chat").click()
    await widget.button("Your chats").click()
    await widget.chats.get_by_text("slow", exact=True).click()
    await expect(widget.asked).to_have_text(["slow"])
    puppet.say("At last")
    await expect(widget.replies).to_have_text(["At last"])
    await widget.until("!chat.busy")
    assert len(await widget.read("list()")) == 1


async def test_a_signed_in_users_chats_are_on_another_device(page, site, server):
    widget = await visit(Widget(page), site, server, token())
    for text in ("one", "two"):
        await widget.turn(text)
        await widget.button("New chat").click()
    phone = await page.context.browser.new_page(viewport={"width": 360, "height": 640})
    widget = await visit(Widget(phone), site, server, token())
    await widget.button("Your chats").click()
    await expect(widget.chats).to_contain_text(["two", "one"])
    await widget.chats.first.get_by_label("Delete chat").click()
    of_the_bare_page = "document-title html-has-lang landmark-one-main page-has-heading-one"
    assert dict(await axe_violations(phone)).keys() <= set(of_the_bare_page.split())
    await widget.button("Delete").click()
    await expect(widget.chats).to_have_count(1)
    await widget.chats.get_by_text("one", exact=True).click()
    await expect(widget.asked).to_have_text(["one"])
    kept = await server.services.store.list_conversations('[null, "ann"]', 9)
    assert [each.title for each in kept] == ["one"]
    assert "one" not in await phone.evaluate("JSON.stringify(localStorage)")


@pytest.mark.parametrize("attribute", ["", "remember"])
async def test_a_left_chat_stays_in_the_tab_and_if_asked_in_the_browser(
    page, site, open_server, attribute
):
    host_page(site, open_server, f"<earlyfill-chat {attribute}></earlyfill-chat>")
    widget = await Widget(page).open(site.origin)
    await widget.turn("one")
    await widget.button("New chat").click()
    await expect(widget.asked).to_have_count(0)
    await widget.button("Your chats").click()
    await widget.chats.get_by_text("one", exact=True).click()
    await expect(widget.asked).to_have_text(["one"])

    tab = await Widget(await page.context.new_page()).open(site.origin)
    assert [each["title"] for each in await tab.read("list()")] == ["one"] * bool(attribute)
    await widget.element.evaluate("chat => chat.signOut()")
    assert await tab.read("list()") == []


async def test_a_delete_is_shown_as_done_only_once_it_is(page, open_server):
    async with relay_to(open_server.http) as relay:
        widget = await Widget(page).open(relay.http)
        await widget.turn("regretted")
        relay.cut()
        await expect(widget.problem).to_be_visible()
        await widget.read("delete().then(() => { window.deleted = true }), 0")
        await expect(widget.asked).to_have_text(["regretted"])
        assert await page.evaluate("window.deleted") is None
        relay.mend()
        await page.wait_for_function("() => window.deleted")
        await expect(widget.asked).to_have_count(0)
        assert (open_server.services.store._records, await widget.read("list()")) == ({}, [])

        await widget.turn("stuck")
        open_server.services.store.delete = None
        assert await widget.read("delete().catch(error => error.code)") == "backend_error"
        await expect(widget.asked).to_have_text(["stuck"])


@pytest.mark.parametrize("user", ["ann", "bob"])
async def test_storage_of_version_1_opens_for_its_own_user(page, site, server, puppet, user):
    async with server.raw(token=token("ann")) as wire:
        puppet.say("First")
        await wire.turn("1", "one")
    stored = {
        "version": 1,
        "session": wire.ready["session"],
        "box": "one, edited",
        "editing": {"id": "1", "setAside": "set aside"},
        "open": {"id": "2", "text": "two"},
    }
    key = json.dumps(f"earlyfill:{server.http}/ws#0")
    await page.add_init_script(f"sessionStorage[{key}] = {json.dumps(json.dumps(stored))}")
    puppet.say("Second")
    widget = await visit(Widget(page), site, server, token(user))
    if user == "bob":
        assert (await widget.read("box"), widget.frames("submit")) == ("", [])
        return
    await expect(widget.replies).to_have_text(["First", "Second"])
    await expect(widget.box).to_have_value("one, edited")
    await widget.box.press("Escape")
    await expect(widget.box).to_have_value("set aside")
