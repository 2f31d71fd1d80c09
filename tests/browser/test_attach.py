"""The tag, on a page that knows nothing of it."""

import gzip
import itertools
import json
import re

import pytest
from playwright.async_api import expect

from benchmarks import service
from benchmarks.loopback import free_port
from tests.support.application import asking, in_front_of_a_service
from tests.support.servers import eventually, settled
from tests.support.widget import ROOT

FIRST = "Who built this place?"
TEXTAREA = '<textarea id="box"></textarea>'
EDITOR = '<div id="box"><div contenteditable="true"></div></div>'
# It mounts its box late, and again after each send, and keeps its events to itself.
SCRIPT = """
let history = [], sent = 0;
const form = document.querySelector("#form"), template = document.querySelector("template");
const mount = () => form.replaceChildren(template.content.cloneNode(true));
setTimeout(mount, 300);
const show = ({ role, content }) => log.append(Object.assign(document.createElement("p"), { textContent: `${role}: ${content}` }));
async function send() {
  const box = form.querySelector("textarea, [contenteditable]");
  history.push({ role: "user", content: box.value ?? box.innerText.trim() });
  mount();
  show(history.at(-1));
  if (history.length === 1) window.history.pushState(null, "", `#chat-${++sent}`);
  const body = JSON.stringify({ model: "small", messages: history });
  const answer = await fetch(`${document.body.dataset.api}/v1/chat/completions`, { method: "POST", body });
  history.push((await answer.json()).choices[0].message);
  show(history.at(-1));
  document.querySelector("ol").append(Object.assign(document.createElement("li"), { textContent: answer.headers.get("x-earlyfill") }));
}
for (const type of ["input", "keydown", "click"]) document.body.addEventListener(type, (event) => event.stopPropagation());
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) event.preventDefault(), send();
});
document.querySelector("#send").onclick = send;
document.querySelector("#other").onclick = () => { history = []; log.replaceChildren(); window.history.pushState(null, "", "#other"); };
"""


class Host:
    def __init__(self, page, site, app):
        self.page, self.site, self.app, self.frames = page, site, app, []
        self.box = page.locator("#form textarea, #form [contenteditable]")
        self.outcomes = page.get_by_role("listitem")
        self.switch = page.get_by_role("checkbox", name="Share what I type")
        page.on("websocket", lambda socket: socket.on("framesent", self._note))

    def _note(self, frame):
        self.frames.append(json.loads(frame))

    async def open(self, box=TEXTAREA, attributes='data-selector="#box"', tags=1):
        api = self.app.server.http
        tag = f'<script async src="{api}/earlyfill-attach.js" {attributes}></script>'
        (self.site.folder / "host.js").write_text(SCRIPT)
        (self.site.folder / "index.html").write_text(
            f'<!doctype html><head>{tag * tags}</head><body data-api="{api}"><template>{box}</template>'
            '<button id="other">Other chat</button><div id="log"></div><div id="form"></div><button id="send">Send</button>'
            '<input id="search"><p id="place"></p><ol></ol><script src="host.js"></script>'
        )
        await self.page.goto(self.site.origin)
        await self.box.first.wait_for()

    async def connected(self):
        await eventually(lambda: self.app.metric("typing_sockets", state="untied"))

    async def say(self, text, click=False):
        count = await self.outcomes.count()
        await self.box.press_sequentially(text)
        await (self.page.click("#send") if click else self.box.press("Enter"))
        return await self.outcomes.nth(count).text_content()

    async def say_once_drafted(self, text, click=False):
        await self.box.press_sequentially(text)
        await self.app.drafted(text)
        return await self.say("", click)

    def shared(self):
        return "".join(frame.get("text", "") for frame in self.frames)


@pytest.fixture
async def host(page, site):
    async with in_front_of_a_service(allow_origin=[site.origin]) as app:
        yield Host(page, site, app)


async def test_it_is_under_5_kb(app):
    assert len(gzip.compress((await app.http.get("/earlyfill-attach.js")).content)) < 5000


@pytest.mark.parametrize("click", [False, True])
@pytest.mark.parametrize("box", [TEXTAREA, EDITOR])
async def test_drafts_are_adopted_from_the_second_message_on(host, box, click):
    api = host.app.server.http
    host.site.policy = (
        f"default-src 'self' {api} {api.replace('http', 'ws')}; require-trusted-types-for 'script'"
    )
    await host.open(box, tags=2)
    await host.connected()
    assert await host.say(FIRST, click) == "miss"
    assert [await host.say_once_drafted(text, click) for text in ("Why 🙂?", "And?")] == [
        "draft"
    ] * 2


@pytest.mark.parametrize("typed", ["", "Half a thought"])
async def test_a_switch_of_chats_unties_the_box(host, typed):
    await host.open()
    await host.connected()
    await host.say(FIRST)
    await host.say_once_drafted("Why?")
    await host.box.fill(typed)
    await host.page.click("#other")
    await eventually(lambda: not host.app.metric("typing_sockets", state="tied"))
    await host.box.clear()
    assert await host.say("For the other chat?") == "miss"
    assert "For the other chat?" not in host.app.drafts()
    assert await host.say_once_drafted("And?") == "draft"


@pytest.mark.parametrize(
    "html",
    [
        "<p><b>You</b> Is it café weather in 東京 today?</p><p>Yes, <em>it is</em>: take the 10 o’clock train, and sit outside 🙂</p>",
        "<div><span>You</span><span>Is it café weather in 東京 today?</span></div>"
        + "".join(f"<span>{word} </span>" for word in ["Yes,", "it", "is:", "take", "the", "10", "o'clock", "train,", "and", "sit", "outside"]),
        '<div><template shadowrootmode="open"><p>Is it café weather in 東京 today?</p><slot></slot></template>'
        "Yes, it is: take the 10 o'clock train, and sit outside</div>",
    ],
    ids=["rendered", "in spans", "in a shadow root"],
)  # fmt: skip
async def test_a_reopened_chat_is_proved_by_its_screen_and_a_hidden_one_is_not(
    host, html, monkeypatch
):
    turns = [
        "Is it café weather in 東京 today?",
        "Yes, *it is*: take the 10 o'clock train, and sit outside 🙂",
    ]
    monkeypatch.setattr(service, "reply_to", lambda _: turns[1])
    await host.app.complete(asking(turns[0], user="ann"))
    await host.open()
    await host.connected()
    await host.page.evaluate("html => { log.hidden = true; log.setHTMLUnsafe(html) }", html)
    await host.box.fill("Hidden?")
    await eventually(lambda: "Hidden?" in host.shared())
    assert not host.app.metric("typing_sockets", state="tied")
    await host.box.clear()
    await host.page.evaluate("log.hidden = false")
    await host.box.fill("Shown?")
    await eventually(lambda: host.app.metric("typing_sockets", state="tied"))
    await eventually(lambda: "Shown?" in host.shared())
    await settled()
    assert len(host.app.service.requests) == 1  # this page hasn't written in that chat
    assert "café" not in json.dumps(host.frames, ensure_ascii=False)


@pytest.mark.parametrize(("reply", "html"), [("Yes.", "Yes."), ("```\nls\n```", "<pre>ls</pre>")])
async def test_a_reopened_chat_is_tied_though_its_last_reply_has_hardly_any_text(
    host, monkeypatch, reply, html
):
    turns = [
        FIRST,
        "Some monks built it, a very long time ago, from stones of the river.",
        "Is that so?",
    ]
    monkeypatch.setattr(service, "reply_to", lambda _: reply)
    await host.app.complete(asking(*turns, user="ann"))
    await host.open()
    await host.connected()
    await host.page.evaluate("html => log.setHTMLUnsafe(html)", "<p>" + "<p>".join([*turns, html]))
    await host.box.fill("Unsent?")
    await eventually(lambda: host.app.metric("typing_sockets", state="tied"))
    await eventually(lambda: "Unsent?" in host.shared())
    await settled()
    assert "Unsent?" not in json.dumps(host.app.service.requests)


async def test_a_focus_is_reported_before_any_key(host):
    await host.open()
    await host.connected()
    await host.box.focus()
    await eventually(lambda: {"type": "focus"} in host.frames)


async def test_an_enter_that_confirms_a_composition_is_no_send(host):
    await host.open()
    await host.connected()
    await host.say(FIRST)
    await host.box.focus()
    host.frames.clear()
    keyboard = await host.page.context.new_cdp_session(host.page)
    await keyboard.send(
        "Input.imeSetComposition", {"text": "なぜ", "selectionStart": 2, "selectionEnd": 2}
    )
    await keyboard.send(
        "Input.dispatchKeyEvent",
        {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229},
    )
    await keyboard.send("Input.insertText", {"text": "何故？"})
    await host.app.drafted("何故？")
    assert "send" not in {frame["type"] for frame in host.frames}
    assert await host.say("") == "draft"


async def test_deleting_the_text_drops_its_draft_also_after_a_click(host):
    await host.open()
    await host.connected()
    await host.say(FIRST)
    await host.box.fill("My secret?")
    await host.page.click("#search")
    await host.app.drafted("My secret?")
    await host.box.press("ControlOrMeta+a")
    await host.box.press("Backspace")
    await eventually(lambda: not host.app.metric("channels"))
    assert host.app.metric("typing_sockets", state="tied")


async def test_the_switch_stops_all_sharing_and_outlasts_cleared_storage(host):
    await host.open()
    await host.connected()
    await host.say(FIRST)
    await host.box.fill("Shared?")
    await host.app.drafted("Shared?")
    await host.switch.uncheck()
    await eventually(lambda: not host.app.metric("channels"))
    await host.say(" private one")
    await host.page.evaluate("localStorage.clear(); location.reload()")
    await expect(host.outcomes).to_have_count(0)
    await host.say("private two")
    await expect(host.switch).not_to_be_checked()
    assert "private" not in host.shared()
    await host.switch.check()
    await host.box.fill("public")
    await eventually(lambda: "public" in host.shared())


async def test_the_notice_is_above_a_raised_panel_and_hides_with_a_covered_box(host):
    await host.open(
        f'<div style="position: fixed; inset: 0; padding: 9em; z-index: 1000; background: #fff">{TEXTAREA}</div>'
    )
    await host.switch.uncheck()
    await host.page.evaluate(
        "document.body.appendChild(document.createElement('div')).style = 'position: fixed; inset: 0; z-index: 2000'"
    )
    await expect(host.switch).to_be_hidden()


async def test_only_what_the_visitor_types_in_that_box_is_shared(host):
    await host.open('<textarea id="box">restored</textarea>')
    await host.connected()
    await host.page.fill("#search", "elsewhere")
    await host.page.click("#other")
    await eventually(lambda: host.frames)
    assert host.shared() == ""


async def test_a_site_may_word_and_place_the_notice_and_start_with_it_off(host):
    given = 'data-label="Teilen" data-notice="#place" data-share-typing="false"'
    await host.open(attributes=f'data-selector="#box" {given}')
    await host.say("private")
    await expect(
        host.page.locator("#place").get_by_role("checkbox", name="Teilen")
    ).not_to_be_checked()
    assert not host.frames


@pytest.mark.parametrize(
    ("attributes", "sabotage"),
    [
        ("", ""),
        ('data-selector="#[["', ""),
        ('data-selector="#box" data-notice="#[["', ""),
        ('data-selector="#box"', "window.WebSocket = function () { throw new Error('No.') }"),
        ('data-selector="#box"', "Object.defineProperty(window, 'localStorage', { get() { throw new Error('No.') } })"),
        ('data-selector="#box"', f"window.WebSocket = class extends WebSocket {{ constructor() {{ super('ws://127.0.0.1:{free_port()}') }} }}"),
    ],
    ids=["no selector", "bad selector", "bad place", "no sockets", "no storage", "no server"],
)  # fmt: skip
async def test_the_page_works_whatever_goes_wrong(host, attributes, sabotage):
    await host.page.add_init_script(sabotage or ";")
    await host.open(attributes=attributes)
    assert await host.say(FIRST) == "miss"
    await host.say("Why?", click=True)
    await expect(host.outcomes).to_have_count(2)


async def test_private_text_stays_when_the_switch_is_turned_on_until_it_is_changed(host):
    await host.open()
    await host.page.get_by_text("Share what I type").click()
    await expect(host.switch).not_to_be_checked()
    await host.box.press_sequentially("a secret")
    await host.switch.check()
    await host.connected()
    await host.box.press("ArrowLeft")
    await host.page.wait_for_timeout(300)
    assert "secret" not in host.shared()
    await host.box.fill("a secret no more")
    await eventually(lambda: "no more" in host.shared())


async def test_the_notice_covers_none_of_the_pages_words_or_controls(host):
    words = "<p id=words style='margin: 0; text-align: right'>" + "Your message " * 40 + "</p>"
    await host.open(f"{words}<textarea id=box style='width: 100%'></textarea>")
    notice = await host.page.get_by_text("Share what I type").bounding_box()
    for other in ("#words", "#box", "#send", "#search"):
        taken = await host.page.locator(other).bounding_box()
        assert any(
            a[at] + a[size] <= b[at]
            for a, b in ((notice, taken), (taken, notice))
            for at, size in (("x", "width"), ("y", "height"))
        ), other


async def test_it_backs_off_from_a_full_server_and_tries_again_for_a_new_message(host):
    await host.page.clock.install()
    await host.page.add_init_script(
        """window.tries = []; window.WebSocket = class { constructor() { tries.push(performance.now());
        setTimeout(() => (this.onopen(), this.onclose())) } send() {} close() {} }"""
    )
    await host.open()
    await host.page.clock.run_for(240_000)
    tries = await host.page.evaluate("tries")
    gaps = [round(later - sooner, -2) for sooner, later in itertools.pairwise(tries)]
    assert 6 <= len(tries) <= 14
    assert len(set(gaps[4:])) > 1  # at random
    await host.page.clock.run_for(2500)
    count = await host.page.evaluate("tries.length")
    await host.box.fill("Is it back?")
    await host.page.clock.run_for(2500)
    assert await host.page.evaluate("tries.length") > count


@pytest.mark.parametrize(
    ("log", "away"),
    [
        ("<p role=log>", "chat.hidden = true; settings.hidden = false"),
        ("<p role=log>", "chat.firstChild.nextSibling.hidden = true; settings.hidden = false"),
        ("<p role=log>", "chat.firstChild.nextSibling.remove(); settings.hidden = false"),
        ("<p role=log>", "chat.remove(); settings.hidden = false"),
        ("<p>", "chat.hidden = true; settings.hidden = false"),
    ],
)
async def test_no_other_field_takes_the_place_of_the_chats_box(host, log, away):
    fields = f"<div id=chat>{log}</p><textarea></textarea></div><p id=settings hidden><textarea name=key></textarea></p>"
    await host.open(fields, 'data-selector="textarea"')
    await host.box.first.fill("why?")
    if "log" in log:
        await eventually(lambda: host.shared() == "why?")
    await host.page.evaluate(away)
    await host.page.locator("[name=key]").press_sequentially("a secret", delay=40)
    assert host.shared() == ("why?" if "log" in log else "")


@pytest.mark.parametrize("log", ["log.role = 'log'", ""])
async def test_a_field_that_comes_and_goes_in_the_log_is_ignored(host, log):
    await host.open(attributes='data-selector="textarea"')
    if not log:  # then only its first key tells the box from others
        await host.box.fill("w")
    await host.page.evaluate(f"{log}; log.innerHTML = '<textarea></textarea>'")
    await host.page.locator("#log textarea").press_sequentially("a secret", delay=40)
    await host.page.evaluate("log.replaceChildren()")
    await host.box.fill("why?")
    await eventually(lambda: host.shared() == "why?")


async def test_a_lone_field_on_another_screen_is_not_taken_for_the_chats_box(host):
    await host.open(attributes='data-selector="textarea"')
    await host.box.fill("why?")
    await eventually(lambda: host.shared() == "why?")
    await host.page.evaluate("box.outerHTML = '<textarea name=key></textarea>'")
    await host.box.press_sequentially("a secret", delay=40)
    assert host.shared() == "why?"


async def test_no_documented_tag_holds_up_its_page():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.py")]
    tags = re.findall(r"<script[^>]*earlyfill-attach", "".join(each.read_text() for each in pages))
    assert len(tags) > 2
    assert all(" async " in each for each in tags)
