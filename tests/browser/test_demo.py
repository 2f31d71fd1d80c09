import asyncio
import re

import pytest
from playwright.async_api import expect

from earlyfill.backends.http.backend import HttpBackend
from tests.support.models import REAL_MODEL
from tests.support.one_slot import OneSlot
from tests.support.relay import relay_to
from tests.support.scripted import scripted
from tests.support.servers import eventually, serve, serve_function, site
from tests.support.widget import Widget, axe_violations

ABOVE_ZERO = re.compile(r"^[1-9]")
A_WAIT = re.compile(r"^[\d.,]+ ms$")
FIGURES = [f"#{side}-first-{what}" for side in ("with", "without") for what in ("text", "line")]
# Pairs of texts that are drawn over each other, and texts that leave their cell.
COLLISIONS = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), boxes = [];
  while (walker.nextNode()) {
    const node = walker.currentNode, range = new Range();
    if (!node.data.trim() || node.parentElement.closest("legend, q, #model, #mirror")) continue;
    range.selectNode(node);
    for (const box of range.getClientRects()) boxes.push([node.data, box]);
  }
  return boxes.flatMap(([text, a], at) => boxes.slice(at + 1).filter(([other, b]) =>
    text !== other && Math.min(a.right, b.right) - Math.max(a.left, b.left) > 0.5
      && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4
  ).map(([other]) => [text, other]));
}"""


NO_TYPING = """() => {
  const send = WebSocket.prototype.send;
  WebSocket.prototype.send = function (frame) { frame.includes('"input"') || send.call(this, frame) };
}"""


async def agent(request):
    yield f"You said {request.messages[-1].text}"


def demo_of(function=agent, **settings):
    return serve_function(function, demo=True, **settings)


async def compared(page):
    for figure in FIGURES:
        await expect(page.locator(figure)).to_have_text(A_WAIT)


async def test_the_demo_shows_the_work_both_waits_and_a_race(page):
    async with serve(REAL_MODEL, demo=True, max_tokens=24) as server:
        widget = await Widget(page).open(server.http)
        await expect(widget.button("What you just typed")).to_be_disabled()
        await widget.box.fill("What is the capital of Spain?")
        await expect(page.locator("#mirror mark")).to_have_text("What is the capital of Spain?")
        await widget.box.fill("What is the capital of France?")
        await expect(page.locator("#last-edit del")).to_have_text("Spain?")
        for figure in ("#cached", "#rolled-back", "#drafted"):
            await expect(page.locator(figure)).to_have_text(ABOVE_ZERO)
        await widget.box.fill("")
        await expect(page.locator("#activity")).to_contain_text("Idle")
        await widget.box.fill("What is the")
        await expect(page.locator("#mirror mark")).to_have_text("What is the")
        await expect(page.locator("#rolled-back")).to_have_text("0")
        await widget.box.fill("What is the capital of France?")
        await widget.box.press("Enter")
        await expect(widget.replies).to_contain_text("Paris")
        await compared(page)

        widget.sent.clear()
        await widget.button("What you just typed").click()
        await expect(page.get_by_role("status")).to_contain_text("Every mode gave the same reply")
        await expect(page.locator(".lane .text")).to_contain_text(["Paris"] * 3)
        hellos = [(hello["mode"], hello.get("session")) for hello in widget.frames("hello")]
        assert hellos == [("off", None), ("prefill", None), ("draft", None)]
        assert len(widget.frames("delete")) == 3
        await expect(page.locator("#chart path:not(.grid)")).to_have_count(3)

        for scheme, width in (("light", 1280), ("dark", 360), ("light", 320)):
            await page.emulate_media(color_scheme=scheme)
            await page.set_viewport_size({"width": width, "height": 900})
            assert await axe_violations(page) == []
            assert await page.evaluate("document.documentElement.scrollWidth") == width
            assert await page.evaluate(COLLISIONS) == []


async def test_a_loss_is_called_a_loss(page):
    async def slow_if_early(request):
        await asyncio.sleep(0 if calls else 1.5)
        calls.append(request)
        yield "Because."

    calls = []
    async with demo_of(slow_if_early) as server:
        widget = await Widget(page).open(server.http)
        await widget.box.fill("Why is the sky blue?")
        await expect(page.locator("#activity")).not_to_contain_text("Idle")
        await page.wait_for_timeout(300)
        await widget.box.press("Enter")
        await expect(page.locator("#saving")).to_contain_text("later. One measurement can be noise")


async def test_waits_of_over_a_second_fit_a_narrow_screen(page):
    async def slow(request):
        await request.submitted()
        await asyncio.sleep(1)
        yield "Because"
        await asyncio.sleep(0.1)
        yield " it is."

    await page.set_viewport_size({"width": 320, "height": 900})
    async with demo_of(slow) as server:
        widget = await Widget(page).open(server.http)
        await widget.turn("why?")
        await compared(page)
        await widget.button("What you just typed").click()
        await expect(page.get_by_role("status")).to_contain_text("Every mode gave the same reply")
        assert await page.evaluate("document.documentElement.scrollWidth") == 320
        assert await page.evaluate(COLLISIONS) == []


@pytest.mark.parametrize(("width", "height"), [(1280, 800), (360, 640), (320, 520), (360, 340)])
async def test_one_message_puts_both_waits_on_the_screen(page, width, height):
    await page.set_viewport_size({"width": width, "height": height})
    async with demo_of() as server:
        widget = await Widget(page).open(server.http)
        await widget.turn("why?")
        await compared(page)
        for shown in (*map(page.locator, [*FIGURES, "#saving"]), widget.box):
            await expect(shown).to_be_in_viewport(ratio=1)
        assert await page.evaluate("scrollY") == 0
        if height > 500:  # with no keyboard open
            await expect(widget.replies).to_be_in_viewport(ratio=1)


async def test_the_baseline_is_cold_and_has_the_engine_to_itself(page):
    calls, may_end = [], asyncio.Queue()

    async def agent(request):
        calls.append(([message.text for message in request.messages], request.conversation))
        yield "Because"
        await request.submitted()
        await may_end.get()

    async with demo_of(agent) as server:
        widget = await Widget(page).open(server.http)
        await widget.send("why?")
        await expect(page.locator("#with-first-text")).to_have_text(A_WAIT)
        await widget.box.fill("and then?")
        assert len(widget.frames("hello")) == 1  # it waits for the end of the reply
        calls.clear()
        may_end.put_nowait(True)
        await eventually(lambda: calls)
        assert "and then?" not in str(widget.sent)
        may_end.put_nowait(True)
        await compared(page)
        await eventually(lambda: calls[-1][0][-1] == "and then?")
    assert calls[0][0] == ["why?"]
    assert calls[0][1] != calls[-1][1]
    assert widget.frames("hello")[1]["mode"] == "off"


async def test_typing_that_was_held_back_is_explained_and_never_replayed(page):
    may_end = asyncio.Event()

    async def agent(request):
        yield "Because"
        await request.submitted()
        await may_end.wait()

    async with demo_of(agent) as server:
        widget = await Widget(page).open(server.http)
        await widget.send("why?")
        await expect(page.get_by_role("combobox")).to_be_disabled()
        await widget.button("Stop").click()
        await expect(page.locator("#saving")).to_contain_text("Sending it again")
        await widget.box.press_sequentially("a secret", delay=20)
        await widget.send("and then?")
        await expect(page.locator("#cause")).to_contain_text("held back")
        may_end.set()
        await compared(page)
        await expect(widget.button("What you just typed")).to_be_disabled()
    assert "secret" not in str(widget.sent)


async def test_a_withdrawn_draft_counts_as_no_saving(page):
    fail = asyncio.Event()

    async def agent(_):
        if not fail.is_set():
            yield "A draft. " * 10
            await fail.wait()
            raise ValueError
        yield "Another reply. " * 10

    async with demo_of(agent, send_drafts=True) as server:
        widget = await Widget(page).open(server.http)
        await widget.box.fill("why?")
        await expect(page.locator("#drafted")).to_have_text(ABOVE_ZERO)
        await page.get_by_role("combobox").select_option("200")
        await page.expose_function("fail", fail.set)
        await widget.box.evaluate(
            """box => {
              const send = WebSocket.prototype.send;  // the submit waits until the draft has failed
              WebSocket.prototype.send = function (frame) {
                WebSocket.prototype.send = send;
                fail().then(() => send.call(this, frame));
              };
              box.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", composed: true }));
            }"""
        )
        await compared(page)
        felt = await page.locator("#with-first-line").inner_text()
        assert server.metric("shown_drafts_total", outcome="replaced") == 1
        assert float(felt.removesuffix(" ms").replace(",", "")) >= 200


async def test_both_sides_of_a_follow_up_are_one_request_with_the_history_cached(page):
    async with site(*(engine := OneSlot()).routes()) as url:
        settings = {"backend": "ollama", "backend_url": [url], "demo": True}
        async with serve("small", **settings) as server:
            widget = await Widget(page).open(server.http)
            await page.evaluate(NO_TYPING)
            for text in ("Why do otters hold hands?", "And what about beavers?"):
                await widget.turn(text)
                await expect(page.locator("#saving")).to_contain_text("no saving to show")
                await compared(page)
            felt, baseline = (
                each for each in engine.work if each.prompt.endswith(f"{text}</><assistant>")
            )
            assert felt.prompt == baseline.prompt
            assert felt.computed == baseline.computed == len(f"{text}</><assistant>")

            await page.reload()
            await widget.button("A short question").click()
            await expect(page.get_by_role("status")).to_contain_text("the same reply")
            engine.work.clear()
            await widget.button("A short question").click()
            await expect(page.locator(".clock").first).to_have_text("measured")
            assert next(w for w in engine.work if "blue" in w.prompt).computed > len("sky blue?")


async def test_an_engine_that_would_have_the_message_cached_gets_no_comparison(page, monkeypatch):
    monkeypatch.setattr(HttpBackend, "_shares_text", lambda *_: True)
    async with scripted() as engine, engine.serve(demo=True, mode="draft") as server:
        widget = await Widget(page).open(server.http)
        await widget.turn("Why?")
        await expect(page.locator("#saving")).to_contain_text("no comparison would be fair")
        await expect(widget.button("A short question")).to_be_disabled()
        await expect(page.locator("#without-first-text")).not_to_have_text(A_WAIT)


async def test_the_added_round_trip_is_in_both_waits_unless_drafts_are_sent_ahead(page):
    async with demo_of(send_drafts=True) as server:
        widget = await Widget(page).open(server.http)
        await page.get_by_role("combobox").select_option("200")
        await widget.box.fill("why?")
        await expect(page.locator("#drafted")).to_have_text(ABOVE_ZERO)
        await widget.box.press("Enter")
        await compared(page)
        without = await page.locator("#without-first-text").inner_text()
        assert float(without.removesuffix(" ms").replace(",", "")) >= 200
        assert server.metric("shown_drafts_total", outcome="kept") == 1


@pytest.mark.parametrize("control", ["[value=off]", "[role=switch]"])
async def test_private_typing_is_never_recorded_or_sent_after_a_reload(page, control):
    async with demo_of() as server:
        widget = await Widget(page).open(server.http)
        await widget.turn("first?")
        await compared(page)
        await page.locator(control).click()
        await widget.until("chat.server?.mode == 'off' || !chat.shareTyping")
        await widget.box.fill("a secret")
        await widget.turn("second?")
        await expect(page.locator("#saving")).to_contain_text("sent without earlyfill")
        await expect(widget.button("What you just typed")).to_be_disabled()  # not even the first

        await widget.box.fill("another secret")
        await widget.open(server.http)
        await expect(widget.box).to_have_value("another secret")
        await expect(page.locator("[value=off]")).to_be_checked(checked="off" in control)
        await widget.box.press_sequentially("s!", delay=60)
        await widget.turn("third?")
    assert "secret" not in str(widget.sent)


async def test_a_retry_or_an_edit_is_not_listed_as_a_wait(page):
    async with demo_of(mode="off") as server:
        widget = await Widget(page).open(server.http)
        await widget.turn("why?")
        await expect(page.locator("#without-first-text")).to_have_text(A_WAIT)
        await widget.read("retry(document.querySelector('earlyfill-chat').chat.turns[0].id)")
        await widget.read("edit(document.querySelector('earlyfill-chat').chat.turns[0].id)")
        await widget.turn("why not?")
        await expect(page.locator("#waits li")).to_contain_text(["not timed", "not timed", " ms"])
        await expect(page.locator("#without-first-text")).not_to_have_text(A_WAIT)


async def test_a_run_of_backspaces_shows_as_one_rollback(page, tiny):
    async with serve(tiny, demo=True, mode="prefill") as server:
        widget = await Widget(page).open(server.http)
        for word in ("cats", "cat", "ca", "c", ""):
            await widget.box.fill(text := f"Why do {word} sleep so much?")
            await expect(page.locator("#mirror mark")).to_have_text(text)
        await expect(page.locator("#last-edit del")).to_have_text("cats sleep so much?")


async def test_backspaces_in_text_that_is_no_longer_cached_join_the_rollback(page, tiny):
    async with serve(tiny, demo=True, mode="prefill") as server:
        widget = await Widget(page).open(server.http)
        await widget.box.fill("why cats")
        await expect(page.locator("#mirror mark")).to_have_text("why cats")
        await widget.box.press("Backspace")
        await widget.element.evaluate("""widget => {
            const detail = {prefilled_chars: "why".length};
            widget.dispatchEvent(new CustomEvent("earlyfill-status", {detail}));
            for (const _ of "cat") document.execCommand("delete");
        }""")
        await expect(page.locator("#last-edit del")).to_have_text("cats", timeout=5000)


async def test_a_change_of_mode_during_a_reply_keeps_its_wait(page):
    may_end = asyncio.Event()

    async def agent(request):
        yield "Because"
        await may_end.wait()

    async with demo_of(agent) as server:
        widget = await Widget(page).open(server.http)
        await widget.send("why?")
        await expect(widget.replies).to_have_text("Because")
        await page.locator("[value=off]").check()
        await widget.until("chat.server?.mode == 'off'")
        may_end.set()
        await compared(page)
        await expect(page.locator("#waits li")).to_have_text(re.compile(r"draftwhy\?.* without"))


async def test_a_race_can_be_stopped_and_ends_if_the_server_goes(page):
    async with demo_of() as server, relay_to(server.http) as relay:
        widget = await Widget(page).open(relay.http)
        for stop in (widget.button("Stop the race").click, lambda: asyncio.sleep(0, relay.cut())):
            await widget.button("A long paste").click()
            await expect(page.locator(".clock").first).to_have_text("typing")
            await stop()
            await expect(page.get_by_role("status")).to_contain_text("The race stopped")
            await expect(page.locator(".clock")).to_have_text(["stopped"] * 3)
    assert widget.frames("submit") == []


async def test_the_demo_offers_only_the_servers_modes_and_compares_no_single_lane(page):
    async with demo_of(mode="off") as server:
        widget = await Widget(page).open(server.http)
        await expect(page.locator("[value=prefill]")).to_be_disabled()
        await expect(widget.button("An edit in the middle")).to_be_disabled()
        await widget.turn("why?")
        for said in (page.get_by_role("status"), page.locator("#cause")):
            await expect(said).to_contain_text("mode is off, so there is nothing to compare")
        assert len(widget.frames("hello")) == 1
