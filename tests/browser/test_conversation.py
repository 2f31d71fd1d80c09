import json

from playwright.async_api import expect

from tests.support.servers import eventually
from tests.support.widget import Widget


async def press(widget, name):
    """Reach a button with the Tab key alone, and press it."""
    for _ in range(30):
        await widget.page.keyboard.press("Tab")
        if await widget.button(name).and_(widget.page.locator(":focus")).count():
            await widget.page.keyboard.press("Enter")
            return
    raise AssertionError(f"Tab never reaches {name}")


async def test_stop_retry_edit_and_new_chat_work_by_keyboard(widget, puppet):
    puppet.say("First")
    await widget.turn("one")
    await widget.send("two")
    puppet.say("Sec", end=False)
    await expect(widget.replies.last).to_have_text("Sec")
    await press(widget, "Stop")
    await expect(widget.page.get_by_text("Stopped").last).to_be_visible()

    await widget.box.fill("set aside")
    puppet.say("Second")
    await press(widget, "Retry")
    await expect(widget.replies).to_have_text(["First", "Second"])
    await expect(widget.box).to_be_focused()

    await press(widget, "Edit")
    await expect(widget.box).to_have_value("one")
    await widget.page.keyboard.press("Escape")
    await expect(widget.box).to_have_value("set aside")

    await press(widget, "Edit")
    await widget.page.keyboard.type(" more")
    await eventually(lambda: "replaces" in widget.frames("input")[-1])
    puppet.say("Again")
    await widget.page.keyboard.press("Enter")
    await expect(widget.replies).to_have_text(["Again"])
    await expect(widget.box).to_have_value("set aside")

    await press(widget, "New chat")
    await expect(widget.asked).to_have_count(0)
    puppet.say("Fresh")
    await widget.page.keyboard.press("Enter")
    await expect(widget.replies).to_have_text(["Fresh"])
    assert puppet.asked[2:] == [["one", "First", "two"], ["one more"], ["set aside"]]


async def test_the_reader_is_told_when_old_turns_have_left_the_prompt(widget):
    for _ in range(3):
        await widget.turn("x" * 900)
    await expect(widget.page.get_by_text("oldest messages no longer fit").last).to_be_visible()


async def test_enter_during_a_reply_keeps_the_text_and_says_why(widget, puppet):
    await widget.send("one")
    await widget.send("two")
    await expect(widget.box).to_have_value("two")
    await expect(widget.asked).to_have_text(["one"])
    await expect(widget.problem).to_contain_text("still being written")
    puppet.say("First")
    await expect(widget.problem).to_be_hidden()


async def test_scrolling_follows_the_reply_until_the_reader_leaves_it(widget, puppet):
    log = widget.page.get_by_role("log")
    below = "log => log.scrollHeight - log.scrollTop - log.clientHeight"
    await widget.send("why")
    puppet.say("line\n\n" * 60 + "A", end=False)
    await expect(widget.replies).to_contain_text("A")
    assert await log.evaluate(below) < 2

    await log.evaluate("log => log.scrollTop = 100")
    puppet.say("\n\nline" * 10 + "B", end=False)
    await expect(widget.replies).to_contain_text("B")
    assert await log.evaluate("log => log.scrollTop") == 100


async def test_a_screen_reader_hears_a_reply_once_it_is_whole(widget, puppet):
    announcer = widget.page.locator("[aria-live=polite]")
    await widget.send("why")
    puppet.say("**Be", end=False)
    await expect(widget.replies).to_contain_text("Be")
    await expect(announcer).to_be_empty()
    puppet.say("cause**")
    await expect(announcer).to_have_text("Because")


async def test_reasoning_is_folded_away_and_unknown_messages_are_ignored(page, server, puppet):
    def add_reasoning(socket):
        def from_server(frame):
            if (message := json.loads(frame))["type"] == "delta":
                socket.send(json.dumps(message | {"type": "reasoning", "text": "Let me think"}))
                socket.send(json.dumps(message | {"type": "from the future"}))
            socket.send(frame)

        socket.connect_to_server().on_message(from_server)

    await page.route_web_socket("**/ws", add_reasoning)
    widget = await Widget(page).open(server.http)
    puppet.say("Because")
    await widget.turn("why")
    await expect(widget.replies).to_have_text("Because")
    await expect(page.get_by_text("Let me think")).to_be_hidden()
    await page.get_by_text("Reasoning").press("Enter")
    await expect(page.get_by_text("Let me think")).to_be_visible()


async def test_every_string_can_be_replaced(widget, puppet):
    puppet.say("```\n1\n```")
    await widget.turn("2")
    await widget.button("Edit").click()
    await widget.send("3" * 1001)
    await widget.page.locator("earlyfill-chat").evaluate(
        """(chat) => {
          const keys = [...chat.shadowRoot.querySelectorAll("*")].flatMap(each => Object.values(each.dataset));
          chat.strings = Object.fromEntries([...keys, "placeholder"].map(key => [key, "نص"]));
        }"""
    )
    words = await widget.page.locator("earlyfill-chat *").evaluate_all(
        "all => all.flatMap(each => [each.textContent, each.ariaLabel, each.title, each.placeholder])"
    )
    assert {letter for word in words if word for letter in word if letter.isalpha()} == set("نص")


async def test_text_takes_its_own_direction(widget, puppet):
    puppet.say("مرحبا\n\nHello")
    await widget.turn("שלום")
    await expect(widget.asked).to_have_css("direction", "rtl")
    await expect(widget.replies.locator("p").first).to_have_css("direction", "rtl")
    await expect(widget.replies.locator("p").last).to_have_css("direction", "ltr")


async def test_a_double_click_on_send_leaves_the_focus_in_the_box(widget, puppet):
    await widget.box.fill("why")
    await widget.button("Send").dblclick(delay=30)
    await expect(widget.asked).to_have_text(["why"])
    await expect(widget.box).to_be_focused(timeout=2000)
