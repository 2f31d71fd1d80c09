import pytest
from playwright.async_api import expect

from tests.support.servers import eventually
from tests.support.widget import axe_violations

NOTES = "Our cat is named Biscuit.\n```\nIt rains. 🙂 \ufffd"
SENT = f"File: my notes.txt\n````\n{NOTES}\n````\n\n"


async def pick(widget, content, name="my notes.txt"):
    async with widget.page.expect_file_chooser() as choosing:
        await widget.button("Attach a text file").click()
    file = {"name": name, "mimeType": "text/plain", "buffer": content}
    await (await choosing.value).set_files(file)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_is_prefilled_at_once_and_sent_with_the_question(widget, reference, encoding):
    await pick(widget, NOTES.replace("\n", "\r\n").encode(encoding))
    await eventually(lambda: widget.servers_box() == SENT)
    await widget.page.evaluate("addEventListener('earlyfill-status', e => window.last = e.detail)")
    await widget.box.fill("Who?")
    await widget.page.wait_for_function(f"() => window.last?.prefilled_chars >= {len(SENT)}")
    assert await axe_violations(widget.page) == []
    await widget.box.press("Enter")
    await widget.until("chat.turns[0]?.reason")
    turn = await widget.read("turns[0]")
    assert turn["reply"] == reference.reply(f"{SENT}Who?", max_tokens=12)
    assert turn["stats"]["reused_tokens"] > turn["stats"]["prompt_tokens"] - 12
    await expect(widget.asked.get_by_text("Biscuit")).to_be_hidden()

    assert await widget.read("list().then((listed) => listed[0].title)") == "Who?"
    await widget.button("Edit").click()
    await expect(widget.box).to_have_value("Who?")
    await expect(widget.files).to_have_text(["my notes.txt"])


async def test_a_dropped_file_obeys_the_switch_outlasts_a_reload_and_can_go(widget, server):
    await widget.page.get_by_role("switch").uncheck()
    dragged = await widget.page.evaluate_handle(
        """text => { const dragged = new DataTransfer();
          dragged.items.add(new File([text], "my notes.txt")); return dragged }""",
        NOTES,
    )
    await widget.page.get_by_role("log").dispatch_event("drop", {"dataTransfer": dragged})
    await expect(widget.files).to_have_count(1)
    await widget.open(server.http)
    await widget.page.wait_for_timeout(100)
    assert widget.frames("input") == []
    await widget.page.get_by_role("switch").check()
    await widget.box.fill("?")
    await eventually(lambda: widget.servers_box() == f"{SENT}?")
    await widget.button("Remove file").click()
    await eventually(lambda: widget.servers_box() == "?")


async def test_a_file_that_cannot_be_sent_is_refused_and_the_box_stays(widget):
    await widget.box.fill("kept")
    for content, refusal in [
        (b"x" * 990, "too long"),
        (b"\x89PNG\0", "Only text files"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF" * 500_000, "Only text files"),
        ("Unmarked".encode("utf-16-le"), "isn't UTF-8 text"),
        (b"%PDF-1.7\n%\xe2\xe3" + b"x" * 9000, "Only text files"),
        (b" ", "is empty"),
        (b"x" * 5_000_000, "too long"),
        ("café;5 €".encode("cp1252"), "my notes.txt isn't UTF-8 text. Save it as UTF-8"),
    ]:
        await pick(widget, content)
        await expect(widget.problem).to_contain_text(refusal)
    assert (await widget.read("box"), await widget.read("attachments")) == ("kept", [])


async def test_a_small_file_after_a_large_one_is_not_called_too_long(widget):
    await pick(widget, b"x" * 900)
    await expect(widget.files).to_have_count(1)
    await pick(widget, b"y" * 90, "small.txt")
    await expect(widget.problem).to_contain_text("With small.txt, the message would be too long")


async def test_on_a_phone_several_files_show_with_their_count(widget):
    await widget.page.set_viewport_size({"width": 360, "height": 640})
    for number in range(5):
        await widget.read(f"attach('the minutes of our long meeting number {number}.txt', 'x')")
    await expect(widget.page.get_by_text("5 files")).to_be_in_viewport(ratio=1)
    await expect(widget.files.nth(1)).to_be_in_viewport(ratio=0.9)
