"""An unsent edit stays with its conversation."""

import json
import re
import time

import pytest
from playwright.async_api import expect

from tests.support.servers import SECRET, eventually, serve, token
from tests.support.widget import Widget, axe_violations, everything, host_page


@pytest.fixture(params=[False, True], ids=["anonymous", "signed in"])
async def widget(request, page, site, tiny):
    """Signed in, a chat from the list has another session than it had at first."""
    secret = {"auth_secret": SECRET} if request.param else {}
    async with serve(tiny, max_tokens=4, allow_origin=[site.origin], **secret) as server:
        given = f'token="{token()}"' if request.param else ""
        host_page(site, server, f"<earlyfill-chat {given}></earlyfill-chat>")
        widget = await Widget(page).open(site.origin)
        await widget.read("attach('notes.txt', 'private notes')")
        await widget.send("first")
        await widget.until("chat.turns[0]?.reason")
        await widget.box.fill("next")
        await widget.button("Edit").click()
        await widget.box.fill("private edit")
        yield widget


async def reload(widget):
    await widget.open(f"{widget.page.url.partition('?')[0]}?{time.time()}")


@pytest.mark.parametrize("before", ["nothing", "Escape", "New chat"])
async def test_deleting_its_chat_takes_an_edit_and_its_file_along(widget, before):
    if before == "Escape":
        await widget.box.press("Escape")
    elif before == "New chat":
        await widget.button("New chat").click()
    await widget.button("Your chats").click()
    await widget.button("Delete chat").click()
    widget.sent.clear()
    await widget.button("Delete").click()
    await expect(
        widget.page.get_by_text(re.compile("has been deleted|no chats yet"))
    ).to_be_visible()
    await expect(widget.box).to_have_value("next")
    await widget.box.fill("go on")
    await eventually(lambda: widget.servers_box().endswith("go on"))
    assert "private" not in await everything(widget.page) + json.dumps(widget.sent)


async def test_an_edit_is_back_on_show_after_another_chat_and_a_reload(widget):
    await widget.button("New chat").click()
    await expect(widget.box).to_have_value("next")
    await widget.turn("second")
    await reload(widget)
    await widget.button("Your chats").click()
    await widget.chats.get_by_text("first", exact=True).click()
    await expect(widget.box).to_have_value("private edit")
    await expect(widget.files).to_have_text(["notes.txt"])


async def test_escape_keeps_an_edit_through_a_retry_and_a_reload_and_cancel_drops_it(widget):
    resume = widget.button("Continue your unsent edit")
    await widget.box.press("Escape")
    await expect(resume).to_be_visible()
    assert "color-contrast" not in dict(await axe_violations(widget.page))
    await widget.button("Retry").click()
    await widget.until("!chat.busy")
    await reload(widget)
    await expect(widget.box).to_have_value("next")
    await resume.click()
    await expect(widget.box).to_have_value("private edit")
    await widget.button("Cancel").click()
    await expect(resume).to_be_hidden()
    assert "private edit" not in await everything(widget.page)


async def test_an_edit_of_a_chat_that_was_deleted_elsewhere_is_kept_but_not_shared(widget):
    await widget.read("close()")
    session = await widget.read("session")
    other = await Widget(await widget.page.context.new_page()).open(widget.page.url)
    await other.read(f"delete({json.dumps(session)})")
    widget.sent.clear()
    await widget.read("reconnect()")
    await expect(widget.box).to_have_value("private edit\n\nnext")
    await expect(widget.files).to_have_count(0)
    await widget.page.wait_for_timeout(200)  # five ticks of the typing
    assert "private" not in json.dumps(widget.sent)


async def test_edits_in_storage_of_version_3_open_whole(widget):
    await widget.read("close()")
    await widget.page.evaluate(
        """() => { const key = Object.keys(sessionStorage).find((each) => each.endsWith("#0"));
        const { setAside, seenSignOut, ...stored } = JSON.parse(sessionStorage[key]);
        stored.box.splice(1, 0, { files: [], text: "of a turn that has gone", replaces: "gone" });
        addEventListener("pagehide", () => sessionStorage[key] = JSON.stringify({ ...stored, version: 3 })) }"""
    )
    await reload(widget)
    await expect(widget.box).to_have_value("private edit")
    await widget.box.press("Escape")
    await expect(widget.box).to_have_value("of a turn that has gone\n\nnext")
