import json

import pytest
from playwright.async_api import expect

from earlyfill import EarlyfillError
from tests.support.relay import relay_to
from tests.support.servers import eventually
from tests.support.widget import Widget


@pytest.fixture
async def relay(server):
    async with relay_to(server.http) as relay:
        yield relay


@pytest.fixture
async def widget(relay, page):
    return await Widget(page).open(relay.http)


async def test_a_reply_goes_on_after_a_dropped_connection(widget, relay, puppet):
    await widget.send("why")
    puppet.say("One ", end=False)
    await expect(widget.replies).to_have_text("One")
    await widget.box.fill("next question")

    relay.cut()
    await expect(widget.problem).to_contain_text("Can't reach the server")
    puppet.say("two ", end=False)
    widget.sent.clear()
    relay.mend()
    await expect(widget.replies).to_have_text("One two")
    puppet.say("three")
    await expect(widget.replies).to_have_text("One two three")
    await expect(widget.problem).to_be_hidden()
    await expect(widget.box).to_have_value("next question")
    await eventually(lambda: widget.servers_box() == "next question")
    assert puppet.asked == [["why"]]


async def test_a_submit_whose_answer_was_lost_adds_one_turn(widget, relay, puppet):
    relay.deaf = True
    puppet.say("Because")
    await widget.send("why")
    await eventually(puppet.lines.empty)
    relay.cut()
    relay.mend()
    await expect(widget.replies).to_have_text(["Because"])
    assert puppet.asked == [["why"]]


async def test_a_socket_that_goes_silent_is_replaced(relay, page, puppet):
    await page.clock.install()
    widget = await Widget(page).open(relay.http)
    relay.deaf = True
    puppet.say("Because")
    await widget.send("why")
    await eventually(puppet.lines.empty)
    await page.wait_for_timeout(100)
    relay.mend()
    await page.clock.fast_forward(31_000)
    await expect(widget.replies).to_have_text(["Because"])
    assert len(widget.frames("hello")) == 2


async def test_a_message_sent_offline_waits_and_can_be_taken_back(widget, relay, puppet):
    relay.cut()
    await expect(widget.problem).to_be_visible()
    await widget.send("never mind")
    await widget.button("Stop").click()
    await expect(widget.box).to_have_value("never mind")

    await widget.send("why")
    puppet.say("Because")
    relay.mend()
    await expect(widget.replies).to_have_text(["Because"])
    assert puppet.asked == [["why"]]


async def test_a_reload_restores_the_turns_the_running_reply_and_the_box(widget, puppet):
    puppet.say("First")
    await widget.turn("one")
    await widget.send("two")
    puppet.say("Sec", end=False)
    await expect(widget.replies.last).to_have_text("Sec")
    await widget.box.fill("thr")

    await widget.page.reload()
    await expect(widget.replies).to_have_text(["First", "Sec"])
    puppet.say("ond")
    await expect(widget.replies).to_have_text(["First", "Second"])
    await expect(widget.asked).to_have_text(["one", "two"])
    await expect(widget.box).to_have_value("thr")
    assert len(puppet.asked) == 2


@pytest.mark.parametrize("stored", ["{", "null", '{"version": 1, "box": 7}', '{"version": 9}'])
async def test_damaged_storage_gives_a_new_chat(widget, relay, stored):
    await widget.page.evaluate("value => sessionStorage[sessionStorage.key(0)] = value", stored)
    await widget.open(relay.http)
    await expect(widget.box).to_have_value("")


async def test_a_failed_message_returns_to_the_box_with_a_retry(widget, puppet):
    puppet.say("Half", EarlyfillError("overloaded", "queue is full"), end=False)
    await widget.send("why")
    await expect(widget.problem).to_contain_text("The server is too busy")
    await expect(widget.box).to_have_value("why")
    await expect(widget.asked).to_have_count(0)

    puppet.say("Because")
    await widget.problem.get_by_role("button", name="Retry").click()
    await expect(widget.replies).to_have_text(["Because"])
    await expect(widget.problem).to_be_hidden()


async def test_a_sites_own_refusal_is_shown_in_its_words(widget, puppet):
    puppet.say(EarlyfillError("forbidden", "Come back <b>tomorrow</b>."), end=False)
    await widget.send("why")
    await expect(widget.problem).to_contain_text("Come back <b>tomorrow</b>.")


async def test_a_failure_keeps_what_was_typed_meanwhile(widget, puppet):
    await widget.send("why")
    await widget.box.fill("and how")
    puppet.say(RuntimeError(), end=False)
    await expect(widget.box).to_have_value("why\n\nand how")


async def test_a_message_over_the_limit_stays_in_the_box(widget):
    await widget.send("x" * 1001)
    await expect(widget.problem).to_contain_text("too long")
    await expect(widget.box).to_have_value("x" * 1001)
    await widget.turn("🙂" * 501)  # 1002 UTF-16 units


async def test_a_superseded_window_waits_to_be_asked(widget, server, puppet):
    puppet.say("First")
    await widget.turn("one")
    first = await widget.read("turns[0].id")
    async with server.connect(session=await widget.read("session")) as other:
        await expect(widget.problem).to_contain_text("open in another window")
        assert await widget.read("state") == "closed"
        await other.submit("uno", replaces=first)
        await eventually(lambda: len(puppet.asked) == 2)
        await widget.problem.get_by_role("button", name="Retry").click()
        await expect(widget.asked).to_have_text(["uno"])
        puppet.say("Primero")
        await expect(widget.replies).to_have_text(["Primero"])


async def test_a_conversation_that_the_server_lost_is_explained(widget, relay, server):
    await widget.turn("why")
    await widget.box.fill("kept")
    relay.cut()
    async with server.connect(session=await widget.read("session")) as other:
        await other.delete()
    relay.mend()
    await expect(widget.problem).to_contain_text("no longer on the server")
    await expect(widget.box).to_have_value("kept")


async def test_each_connection_asks_for_a_fresh_token(widget, relay):
    await widget.page.locator("earlyfill-chat").evaluate(
        """chat => {
          let calls = 0;
          chat.getToken = async () => { if (++calls == 1) throw Error("offline"); return `t${calls}` };
        }"""
    )
    relay.cut()
    relay.mend()
    await eventually(lambda: widget.frames("hello")[-1].get("token") == "t2")


async def test_a_token_that_is_refused_twice_ends_in_plain_words(page, server):
    refusal = json.dumps({"type": "error", "code": "unauthorized", "message": ""})
    sockets = []

    def refuse(socket):
        sockets.append(socket)
        socket.on_message(lambda _: socket.send(refusal))

    await page.route_web_socket("**/ws", refuse)
    await page.goto(server.http)
    await expect(page.get_by_role("alert")).to_contain_text("sign-in has expired")
    assert len(sockets) == 2
