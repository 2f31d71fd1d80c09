"""Drafts that are sent ahead, in the widget and against the real server."""

import asyncio
import itertools
import json
import random

from playwright.async_api import expect

from earlyfill.bench.network import delayed
from earlyfill.bench.target import Target
from tests.support.relay import relay_to
from tests.support.servers import eventually, serve_function
from tests.support.widget import CHAT, Widget

# Returns what the widget shows when the key's handlers have run, and notes every later change.
PRESS_ENTER = """box => {
  box.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
  const root = box.getRootNode(), read = () => root.querySelector("[part~=reply]")?.textContent;
  window.seen = [read()];
  new MutationObserver(() => seen.at(-1) === read() || seen.push(read()))
    .observe(root, { subtree: true, childList: true, characterData: true });
  return read();
}"""


def drafts_to(page):
    drafts = []
    note = lambda frame: drafts.append(json.loads(frame).get("reply"))  # noqa: E731
    page.on("websocket", lambda socket: socket.on("framereceived", note))
    return drafts


async def test_a_draft_is_in_no_dom_or_storage_until_enter_and_then_only_grows(page):
    async def agent(request):
        yield "Because of "
        await request.submitted()
        yield "scattering."

    async with serve_function(agent, send_drafts=True) as server:
        drafts, widget = drafts_to(page), await Widget(page).open(server.http)
        await widget.box.fill("why?")
        await eventually(lambda: "Because of " in drafts)
        everything = (
            "it => it.shadowRoot.innerHTML + JSON.stringify([sessionStorage, it.chat.turns])"
        )
        assert "Because" not in await widget.element.evaluate(everything)
        assert (await widget.box.evaluate(PRESS_ENTER)).strip() == "Because of"
        await widget.until("!chat.busy")
        assert [each.strip() for each in await page.evaluate("seen")] == [
            "Because of",
            "Because of scattering.",
        ]
        assert server.metric("shown_drafts_total", outcome="kept") == 1


async def test_a_refusal_takes_the_draft_off_the_page(page):
    async def agent(_):
        yield "Because."

    async with serve_function(agent, send_drafts=True) as server:
        drafts, widget = drafts_to(page), await Widget(page).open(server.http)
        await widget.box.fill("why?")
        await eventually(lambda: "Because." in drafts)
        server.services.replies.is_draining = True
        assert await widget.box.evaluate(PRESS_ENTER) == "Because."
        await expect(widget.replies).to_have_count(0)
        await expect(widget.box).to_have_value("why?")


async def test_timings_run_from_the_key_press_to_the_paint(page):
    async def agent(_):
        yield "Because."

    async with serve_function(agent, mode="off") as server:
        widget = await Widget(page).open(server.http)
        await page.evaluate(f"""() => {{
          const stall = () => {{ for (const from = performance.now(); performance.now() - from < 200;); }};
          addEventListener("keydown", stall, {{ capture: true }});
          const stop = {CHAT}.on("change", ({{ turns }}) => {{
            if (!turns[0]?.reply) return;
            stop();
            stall();
          }});
        }}""")
        await widget.turn("why?")
        assert await widget.read("turns[0].timings.firstTextMs") >= 400


async def test_the_page_ends_as_the_store_and_never_shows_a_draft_for_other_text(page):
    """`frontend/test` has many more seeds, against a model of the server."""
    rng, runs = random.Random(0), itertools.count()

    async def agent(request):
        asked = [message.text for message in request.messages if message.role == "user"]
        yield f"{json.dumps(asked, separators=(',', ':'))} run {next(runs)}"
        await asyncio.sleep(0.01)
        yield " ends"

    async with serve_function(agent, send_drafts=True, draft_requests=100) as server:
        with delayed(Target(server.http), 60) as far:
            async with relay_to(f"http://127.0.0.1:{far.relay_port}") as relay:
                widget = await Widget(page).open(relay.http)
                await page.evaluate(f"""() => {{
                  window.wrong = [];
                  {CHAT}.on("change", ({{ turns }}) => turns.forEach(({{ reply }}, at) => {{
                    const asked = JSON.stringify(turns.slice(0, at + 1).map(({{ text }}) => text));
                    if (reply && !reply.startsWith(asked)) wrong.push([asked, reply]);
                  }}));
                }}""")
                for _ in range(30):
                    if rng.random() < 0.3:
                        await widget.read(
                            "edit(document.querySelector('earlyfill-chat').chat.turns[0]?.id)"
                        )
                    for text in rng.choices(["2+2?", "2+20?", "2+2"], k=rng.randint(1, 3)):
                        await widget.read(f"input('{text}')")
                        await asyncio.sleep(rng.choice([0, 0.05, 0.2, 0.2]))
                    server.services.replies.is_draining = rng.random() < 0.15
                    await widget.read("submit().catch(() => {}) && 0")
                    if rng.random() < 0.15:
                        await asyncio.sleep(rng.choice([0, 0.04]))
                        relay.cut()
                        relay.mend()
                    await widget.until("!chat.busy")
                    server.services.replies.is_draining = False
                shown, session = await widget.read("turns"), await widget.read("session")
                assert await page.evaluate("wrong") == []
                await page.close()
        async with server.connect(session=session) as chat:
            stored = [(turn.id, turn.reply) for turn in chat.ready.history]
        assert [(turn["id"], turn["reply"]) for turn in shown] == stored != []
        assert server.metric("shown_drafts_total", outcome="kept")
