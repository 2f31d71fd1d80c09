import pytest
from playwright.async_api import expect

from tests.support.servers import serve
from tests.support.widget import Widget, host_page

LAUNCHER = """<meta name="viewport" content="width=device-width"><a href="#">behind</a>
    <earlyfill-chat launcher open></earlyfill-chat><a href="#">behind</a>"""


@pytest.mark.parametrize(("width", "height"), [(360, 380), (667, 320)])
async def test_on_a_phone_lines_break_and_everything_stays_in_reach(
    page, site, tiny, puppet, width, height
):
    viewport = {"width": width, "height": height}
    page = await page.context.browser.new_page(viewport=viewport, is_mobile=True, has_touch=True)
    async with serve(tiny, allow_origin=[site.origin]) as server:
        host_page(site, server, LAUNCHER)
        widget = await Widget(page).open(site.origin)
        await widget.box.press_sequentially("one\ntwo")
        puppet.say("Because")
        await widget.button("Send").tap()
        await widget.until("chat.turns[0]?.reason && chat.turns[0].text === 'one\\ntwo'")

        await widget.button("Edit").tap()
        await widget.box.fill("a line\n" * 40)
        await widget.read("attach('notes.txt', 'text')")
        puppet.say(RuntimeError(), end=False)
        await widget.button("Send").tap()
        await expect(widget.problem).to_be_visible()
        buttons = map(widget.button, ["Close chat", "Send", "Cancel"])
        for each in (*buttons, page.get_by_role("switch"), widget.box):
            await expect(each).to_be_in_viewport(ratio=0.99)

        for key in ["Tab"] * 16 + ["Shift+Tab"] * 16:
            await page.keyboard.press(key)
            assert await page.evaluate("document.activeElement.localName") == "earlyfill-chat"
