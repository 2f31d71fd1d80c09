"""No slip of the hand sends unfinished text, or erases a finished turn."""

import pytest
from playwright.async_api import expect

from tests.support.servers import ask, eventually

REPLIES = ["First", "Second", "Third"]


@pytest.fixture
async def widget(widget, puppet):
    for reply in REPLIES:
        puppet.say(reply)
        await widget.turn(reply.lower())
    return widget


async def stored_replies(widget):
    await widget.until("!chat.busy")
    await widget.open(widget.page.url)
    return await widget.read("turns.map(turn => turn.reply)")


async def test_a_double_click_neither_stops_a_reply_nor_sends_the_next(widget, puppet):
    await widget.box.fill("fourth")
    await widget.button("Send").dblclick(delay=30)
    puppet.say("Fou", end=False)
    await expect(widget.replies.last).to_have_text("Fou")
    assert widget.frames("cancel") == []
    await widget.box.fill("unfinished")
    await widget.button("Stop").dblclick(delay=60)
    assert await stored_replies(widget) == [*REPLIES, "Fou"]
    await expect(widget.box).to_have_value("unfinished")


async def test_retry_after_a_failure_sends_only_the_failed_message(widget, puppet):
    await widget.send("why")
    await widget.box.fill("unfinished")
    puppet.say(RuntimeError(), end=False)
    await expect(widget.box).to_have_value("why\n\nunfinished")
    puppet.say("Because")
    await widget.problem.get_by_text("Retry").click()
    await expect(widget.replies.last).to_have_text("Because")
    assert puppet.asked[-1][-1] == "why"
    await expect(widget.box).to_have_value("unfinished")


async def test_a_tab_that_was_taken_over_erases_no_turn_that_it_never_saw(widget, server, puppet):
    async with server.connect(session=await widget.read("session")) as other:
        puppet.say("Elsewhere")
        await ask(other, "fourth")
        await expect(widget.problem).to_contain_text("open in another window")
        await widget.page.get_by_role("log").get_by_label("Retry").last.click()
        await expect(widget.problem).to_contain_text("has gone on in another window")
    assert await stored_replies(widget) == [*REPLIES, "Elsewhere"]


async def test_a_failed_edit_that_is_cancelled_cannot_be_retried(widget, puppet):
    await widget.button("Edit").first.click()
    puppet.say(RuntimeError(), end=False)
    await widget.send("edited")
    await expect(widget.problem).to_contain_text("Retry")
    await widget.box.press("Escape")
    await expect(widget.problem).to_be_hidden()
    assert await widget.read("resend().catch(error => error.code)") == "bad_message"
    assert await stored_replies(widget) == REPLIES


async def test_a_stopped_retry_or_edit_leaves_the_finished_replies(widget, puppet):
    for said in ("", "Anoth"):
        await widget.button("Retry").click()
        puppet.say(*said, end=False)
        await expect(widget.replies.last).to_have_text(said)
        await widget.button("Stop").click()
        await expect(widget.replies).to_have_text(REPLIES)
    await widget.button("Edit").first.click()
    await widget.send("edited")
    await eventually(lambda: puppet.asked[-1] == ["edited"])
    await widget.button("Stop").click()
    assert await stored_replies(widget) == REPLIES
    await expect(widget.box).to_have_value("edited")


async def test_a_second_edit_sets_the_first_aside(widget):
    await widget.box.fill("next")
    for at in (0, 1):
        await widget.button("Edit").nth(at).click()
        await widget.box.fill(f"edit {at}")
    await widget.button("Edit").first.click()
    for text in ("edit 0", "edit 1", "next"):
        await expect(widget.box).to_have_value(text)
        await widget.box.press("Escape")
