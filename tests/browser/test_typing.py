import random

import pytest
from playwright.async_api import expect

from tests.support.servers import eventually
from tests.support.widget import CHAT, Widget


async def test_typing_is_prefilled_and_enter_sends(widget, reference):
    await widget.page.evaluate(
        """for (const type of ["status", "turn"])
           document.addEventListener(`earlyfill-${type}`, e => window[`last_${type}`] = e.detail)"""
    )
    await widget.box.press_sequentially("what is the universx")
    await widget.box.press("Backspace")
    await widget.box.press("e")
    await widget.box.press("Shift+Enter")
    await widget.box.press_sequentially("why?")
    text = "what is the universe\nwhy?"
    await widget.page.wait_for_function(f"() => window.last_status?.prefilled_chars == {len(text)}")
    await widget.box.press("Enter")

    turn = await (await widget.page.wait_for_function("() => window.last_turn")).json_value()
    assert (turn["text"], turn["reply"]) == (text, reference.reply(text, max_tokens=12))
    assert turn["stats"]["reused_tokens"] >= turn["stats"]["prompt_tokens"] - 1
    assert 0 < turn["timings"]["firstTextMs"] <= turn["timings"]["doneMs"]
    await expect(widget.box).to_have_value("")


async def test_a_paste_from_windows_arrives_whole(widget):
    await widget.page.evaluate("navigator.clipboard.writeText('one\\r\\ntwo '.repeat(50))")
    await widget.box.press("ControlOrMeta+v")
    await eventually(lambda: widget.servers_box() == "one\ntwo " * 50)
    await widget.box.press("Enter")
    await widget.until("chat.turns[0]?.reason")
    assert await widget.read("turns[0].text") == "one\ntwo " * 50


async def test_edits_among_emoji_count_code_points(widget):
    rng, box = random.Random(0), ""
    for _ in range(30):
        at = rng.randint(0, len(box))
        # The faces share their first UTF-16 unit.
        box = box[:at] + rng.choice(["🙂", "🙃", "a", "é", "👩‍👧"]) + box[at + rng.randint(0, 1) :]
        await widget.box.fill(box)
        await eventually(lambda box=box: widget.servers_box() == box)
    assert any(frame["keep"] > 0 for frame in widget.frames("input"))


async def test_half_an_emoji_is_replaced_and_not_refused(widget):
    await widget.page.evaluate(f"{CHAT}.submit('why \\ud83d')")
    await expect(widget.asked).to_have_text("why \ufffd")


async def test_enter_during_composition_does_not_send(widget):
    await widget.box.focus()
    devtools = await widget.page.context.new_cdp_session(widget.page)
    enter = {"type": "rawKeyDown", "key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 13}
    await devtools.send(
        "Input.imeSetComposition", {"text": "にほん", "selectionStart": 3, "selectionEnd": 3}
    )
    await devtools.send("Input.dispatchKeyEvent", enter)
    await devtools.send("Input.insertText", {"text": "日本"})
    await devtools.send("Input.dispatchKeyEvent", enter | {"windowsVirtualKeyCode": 229})  # Safari
    await eventually(lambda: widget.servers_box() == "日本")
    assert widget.frames("submit") == []

    await widget.box.press("Enter")
    await expect(widget.asked).to_have_text("日本")


async def test_the_privacy_switch_stops_the_typing_for_good(widget, server):
    await expect(widget.page.get_by_text("The server sees your text")).to_be_visible()
    other_tab = await Widget(await widget.page.context.new_page()).open(server.http)
    await widget.box.fill("public")
    await eventually(lambda: widget.servers_box() == "public")

    await widget.page.get_by_role("switch").uncheck()
    await eventually(lambda: widget.servers_box() == "")
    await expect(widget.page.get_by_text("stays in this browser")).to_be_visible()
    await expect(other_tab.page.get_by_role("switch")).not_to_be_checked()
    widget.sent.clear()
    await widget.box.press_sequentially(" secret", delay=50)
    await widget.open(server.http)
    await widget.box.press_sequentially("more", delay=50)
    await widget.turn("why")
    assert [frame["type"] for frame in widget.sent] == ["hello", "submit"]

    await widget.page.get_by_role("switch").check()
    await widget.box.fill("shared again")
    await eventually(lambda: widget.servers_box() == "shared again")


@pytest.mark.parametrize("when", ["before the reload", "at each load"])
async def test_a_page_that_clears_its_storage_leaves_the_switch_off(widget, server, when):
    await widget.page.get_by_role("switch").uncheck()
    await widget.box.fill("private")
    if when == "at each load":
        await widget.page.add_init_script("localStorage.clear()")
    else:
        await widget.page.evaluate("localStorage.clear(); sessionStorage.clear()")
    await widget.open(server.http)
    await expect(widget.page.get_by_role("switch")).not_to_be_checked()
    await widget.box.press_sequentially("more", delay=50)
    assert widget.frames("input") == []


async def test_text_typed_in_private_is_not_sent_by_a_page_that_shares(widget, server):
    await widget.element.evaluate("chat => chat.setAttribute('mode', 'off')")
    await widget.box.fill("private")
    await widget.open(server.http)
    await expect(widget.box).to_have_value("private")
    await widget.page.wait_for_timeout(200)
    assert widget.frames("input") == []


async def test_mode_off_sends_no_typing_and_says_so(widget):
    await widget.page.locator("earlyfill-chat").evaluate("chat => chat.setAttribute('mode', 'off')")
    await expect(widget.page.get_by_text("stays in this browser")).to_be_visible()
    await widget.box.press_sequentially("secret", delay=50)
    await widget.turn("why")
    assert widget.frames("input") == []
