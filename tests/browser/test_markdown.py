import pytest
from playwright.async_api import expect

from earlyfill.api import pages
from tests.support.widget import Widget, axe_violations

RICH = """### A *title*

Some **bold**, `a < b`, ~~gone~~, AT&amp;T and [a link](https://example.com/?a=1&amp;b=2).

3. three
   - [x] nested
4. four

> quoted

| name | count |
| --- | --: |
| one | 1 |

```python
print("<b>" * 200)  # a line that is long enough to need a scroll bar in a narrow widget, or a wide one
```
"""

AS_WRITTEN = [
    "Bake for 20~25 minutes at 180~200 degrees.",
    "2*3*4, 2**3**4, (a+b)*(c+d)*(e) and src/*/a/*.py",
    "[Note]: important",
    r"C:\Users\me\.config, C:\_new\*.txt and \\server\share, with \d+\.\d+",
    "Call __init__, or handlers[0](event), as in \\[1\\]",
    "It costs $5, or $10 with $HOME/$USER, or 5$/10$",
    "| a |\n| - |\n| 1 | lost |",
    r"\(\nosuchcommand{1}\)",
]

HOSTILE = [
    "<script>window.ran = 1</script>",
    "<img src=/leak onerror='window.ran = 1'> and <svg onload='window.ran = 1'>",
    "<iframe src=/leak></iframe><link rel=stylesheet href=/leak><style>@import '/leak'</style>",
    "<meta http-equiv=refresh content='0;/leak'><base href=/leak><form action=/leak>",
    "![x](http://127.0.0.1:9/leak) ![y](/leak) ![z][r]\n\n[r]: /leak",
    "[a](javascript:window.ran=1) [b](JaVa&#x09;Script:window.ran=1) <javascript:window.ran=1>",
    "[c](data:text/html,x) [d](//127.0.0.1:9/leak) [e](/leak) [f](vbscript:x)",
    '[g](https://example.com "x\\" onclick=\\"window.ran=1")',
    '```"><img src=/leak>\n</code><img src=/leak>\n```',
    "| <img src=/leak> |\n| - |\n| <img src=/leak> |",
    r"$\href{/leak}{a}$ $\includegraphics{/leak}$ $\ref{leak}$ $\def\a{\a\a}\a$",
    "> " * 3000 + "deep",
]


async def test_markdown_is_the_same_whole_and_by_the_character(widget, puppet):
    puppet.say(RICH)
    await widget.turn("whole")
    await widget.send("by the character")
    for length, character in enumerate(RICH, 1):
        puppet.say(character, end=False)
        await widget.until(f"chat.turns[1]?.reply.length == {length}")
    whole, streamed = await widget.replies.all()
    assert await streamed.inner_html() == await whole.inner_html()

    await expect(whole.get_by_role("heading")).to_have_text("A title")
    await expect(whole.get_by_role("cell")).to_have_text(["one", "1"])
    await expect(whole.locator("ol")).to_have_attribute("start", "3")
    await expect(whole.get_by_role("link")).to_have_attribute(
        "href", "https://example.com/?a=1&b=2"
    )
    await expect(whole).to_contain_text("a < b, gone, AT&T")


async def test_what_the_model_wrote_does_not_change_on_screen(widget, puppet):
    changed = {
        r"3 &times; 4, \*plain\*, **bold**, 这是**重点**。": "3 \u00d7 4, *plain*, bold, 这是重点。"
    }
    puppet.say(r"$x \le 5$")  # until the typesetter has loaded, everything stays as written
    await widget.turn("first")
    await expect(widget.replies.locator("math")).to_have_count(1)
    for written, shown in ({each: each for each in AS_WRITTEN} | changed).items():
        puppet.say(written)
        await widget.turn("why")
        await expect(widget.replies.last).to_have_text(shown)
    puppet.say("1990. one\n1995. two")
    await widget.turn("when")
    await expect(widget.replies.last.locator("li").last).to_have_attribute("value", "1995")


async def test_formulas_are_typeset_or_else_stay_as_written(widget, puppet):
    written = "The set is \\(\\{1, 2\\}\\), $a_1*b_1$ or $50%$.\n$$\nx\n- y\n\n= z\n$$\nEnd"
    await widget.page.route("**/earlyfill-math.js", lambda route: route.abort())
    puppet.say(written)
    await widget.turn("why")
    await expect(widget.replies).to_contain_text(r"The set is \(\{1, 2\}\), $a_1*b_1$ or $50%$.")
    await widget.page.unroute_all()
    await widget.open(widget.page.url)
    typeset = ["{1,2}", "a1\u2217b1", "50%", "x\u2212y=z"]
    await expect(widget.replies.locator("math")).to_have_text(typeset)
    assert await axe_violations(widget.page) == []


async def test_text_without_spaces_and_cells_with_formulas_are_read_as_meant(widget, puppet):
    links = (
        "请看https://example.com/a。然后https://example.com/b继续 https://example.com/wiki/水，好"
    )
    marks = "**注意：**请先备份，见**「说明」**和Python**重点** **Yes**/**No** a<br>b"
    table = "| $|y|$ | n |\n| - | - |\n| $|x|$ | one<br>two |\n| `a|b` | <b>c</b> |\n|$5|$6|"
    long = "$" + " + ".join(f"x_{{{n}}}" for n in range(60)) + "$"
    await widget.page.set_viewport_size({"width": 360, "height": 700})
    puppet.say("\n\n".join([links, marks, table, f"So {long} holds."]))
    await widget.turn("why")
    addresses = [f"https://example.com/{each}" for each in ("a", "b", "wiki/水")]
    await expect(widget.replies.get_by_role("link")).to_have_text(addresses)
    strong = ["注意：", "「说明」", "重点", "Yes", "No"]
    await expect(widget.replies.locator("strong")).to_have_text(strong)
    await expect(widget.replies).to_contain_text("Yes/No a<br>b")
    cells = ["|x|", "onetwo", "a|b", "<b>c</b>", "$5", "$6"]
    await expect(widget.replies.locator("td")).to_have_text(cells)
    await expect(widget.replies.locator("td br")).to_have_count(1)
    await expect(widget.replies.locator("math")).to_have_count(3)
    right, reach = await widget.replies.locator("[part=formula]").last.evaluate(
        "each => [each.getBoundingClientRect().right, (each.scrollLeft = 9999, each.scrollLeft)]"
    )
    assert right <= 360 < reach


async def test_reasoning_outlasts_a_reload_and_an_empty_reply_says_so(widget, server, puppet):
    puppet.say("<think>Let me see.</think>")
    await widget.turn("why")
    await widget.open(server.http)
    await expect(widget.page.locator("[part=reasoning]")).to_contain_text("Let me see.")
    await expect(widget.page.get_by_text("The reply was empty")).to_be_visible()


async def test_blocks_take_the_direction_of_their_text(widget, puppet):
    puppet.say("| API | שם |\n| - | - |\n| אחד | שתיים |\n\n> مرحبا\n\n- אחד\n\n- שתיים")
    await widget.turn("why")
    for block in ("table", "blockquote", "ul"):
        await expect(widget.replies.locator(block)).to_have_css("direction", "rtl")


async def test_a_selection_survives_streaming(widget, puppet):
    await widget.send("why")
    puppet.say("Select me", end=False)
    await widget.replies.get_by_text("Select me").dblclick(position={"x": 10, "y": 10})
    puppet.say(" and **go** on.\n\nMore")
    await expect(widget.replies).to_contain_text("More")
    assert await widget.page.evaluate("String(getSelection())") == "Select"


async def test_a_reply_and_its_code_can_be_copied(widget, puppet):
    puppet.say("Run:\n\n```sh\necho <hi>\n```")
    await widget.turn("how")
    for button, text in {"Copy code": "echo <hi>", "Copy": "Run:\n\n```sh\necho <hi>\n```"}.items():
        await widget.button(button).click()
        await expect(widget.button(button)).to_have_count(0)  # it now says "Copied"
        assert await widget.page.evaluate("navigator.clipboard.readText()") == text


async def test_hostile_markdown_runs_nothing_and_loads_nothing(page, server, puppet, monkeypatch):
    monkeypatch.delitem(pages.HEADERS, "Content-Security-Policy")  # it would hide a fault
    widget = await Widget(page).open(server.http)
    requests = []
    widget.page.on("request", lambda request: requests.append(request.url))
    for text in HOSTILE:
        puppet.say(text)
        await widget.turn(text[:1000])

    found = await widget.page.locator("[part~=message] *").evaluate_all(
        "all => all.map(each => [each.localName, each.getAttributeNames(), each.href])"
    )
    harmless = {"p", "a", "br", "div", "span", "pre", "code", "button", "svg", "path", "blockquote"}
    assert {tag for tag, _, _ in found} <= harmless | {"table", "thead", "tbody", "tr", "th", "td"}
    assert not [name for _, names, _ in found for name in names if name.startswith(("on", "src"))]
    assert {link for _, _, link in found if link} == {
        "http://127.0.0.1:9/leak",
        "https://example.com/",
    }
    assert [url for url in requests if not url.endswith(("/icon.svg", "-math.js"))] == []
    assert await widget.page.evaluate("window.ran") is None
    await expect(widget.replies.first).to_have_text(HOSTILE[0])


@pytest.mark.parametrize(("scheme", "width"), [("light", 1100), ("dark", 340)])
async def test_axe_finds_nothing_in_any_state(widget, puppet, scheme, width):
    await widget.page.emulate_media(color_scheme=scheme)
    await widget.page.set_viewport_size({"width": width, "height": 900})
    assert await axe_violations(widget.page) == []
    puppet.say(RICH)
    await widget.turn("why")
    await widget.send("running")
    assert await axe_violations(widget.page) == []
    await widget.button("Stop").click()
    await widget.button("Edit").first.click()
    await widget.send("x" * 1001)
    await expect(widget.problem).to_be_visible()
    assert await axe_violations(widget.page) == []
    assert await widget.page.evaluate("document.documentElement.scrollWidth") == width
