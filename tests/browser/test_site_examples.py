"""The examples that bring their own server, on the real model."""

import json
import runpy
import subprocess
import sys

import pytest
from playwright.async_api import expect

from tests.support.models import REAL_MODEL
from tests.support.programs import copy_example, find_program, running, with_our_programs
from tests.support.servers import eventually
from tests.support.widget import ROOT, Widget


@pytest.fixture
def environment():
    return with_our_programs() | {"EARLYFILL_MODEL": REAL_MODEL, "EARLYFILL_MAX_TOKENS": "32"}


async def test_mounted_in_fastapi(page, tmp_path, environment):
    (port,) = copy_example("fastapi", tmp_path, [8000])
    with running([sys.executable, tmp_path / "shop.py"], port, env=environment):
        widget = await Widget(page).open(f"http://127.0.0.1:{port}")
        await widget.turn("What kind of shop do you work in?")
        await expect(widget.replies).to_contain_text("bicycle", ignore_case=True)


async def test_questions_about_a_folder(page, tmp_path, environment):
    (port,) = copy_example("documents", tmp_path, [8000])
    (tmp_path / "pets.txt").write_bytes(b"\xef\xbb\xbfOur cat is named Biscuit.\r\n\r\nIt rains.")
    with running([sys.executable, tmp_path / "ask_documents.py", tmp_path], port, env=environment):
        widget = await Widget(page).open(f"http://127.0.0.1:{port}")
        await widget.turn("What is our cat named?")
        await expect(widget.replies).to_contain_text("Biscuit")
        for odd in ('" OR NEAR(* AND', "?"):
            await widget.turn(odd)
        await expect(widget.asked).to_have_count(3)


@pytest.mark.parametrize("layout", ["## {}\n\n{}\n\n", "# {}\n{}\n", "{}\r\n\r\n{}\r\n\r\n"])
async def test_each_answer_of_a_faq_is_found_by_its_question(tmp_path, layout):
    faq = {
        "When do you open?": "At seven.",
        "Is there parking?": "Behind the mill.",
        "Can dogs come?": "Only on a lead.",
        "Are cards accepted?": "No, cash alone.",
    }
    text = "# Bakery\n\n" + "".join(layout.format(*each) for each in faq.items())
    (tmp_path / "NOTES.TXT").write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "dangling.md").symlink_to("nowhere")
    (tmp_path / "folder.md").mkdir()
    index = runpy.run_path(ROOT / "examples/documents/ask_documents.py")["Index"](tmp_path)
    for question, answer in faq.items():
        assert (await index.context({"text": question})).endswith(f"{question}\n{answer}")


async def test_documents_in_utf_16_and_without_spaces_are_found(tmp_path, capsys):
    answers = {
        "猫叫什么名字？": "我们的猫叫饼干。",
        "駐車場はありますか": "駐車場は水車小屋の裏です。",
    }
    for at, text in enumerate([*answers.values(), "The café opens at seven."]):
        (tmp_path / f"{at}.txt").write_bytes(text.encode("utf-16"))
    (tmp_path / "old.txt").write_bytes("The café is shut.".encode("cp1252"))
    index = runpy.run_path(ROOT / "examples/documents/ask_documents.py")["Index"](tmp_path)
    for question, answer in (answers | {"Which café?": "The café opens at seven."}).items():
        assert (await index.context({"text": question})).splitlines()[1:] == [answer]
    assert "old.txt: it isn't Unicode text" in capsys.readouterr().err


async def test_short_words_count_and_a_nul_is_harmless(tmp_path):
    for room in ("the canteen", "the office", "the lab", "the library", "HR"):
        (tmp_path / f"{room[-3:]}.md").write_text(f"This is where {room} can be found.")
    index = runpy.run_path(ROOT / "examples/documents/ask_documents.py")["Index"](tmp_path)
    for question in ("Where is the HR?", "HR\0please"):
        assert "HR can be found" in await index.context({"text": question})


def test_json_replies(tmp_path, environment):
    copy_example("json-replies", tmp_path, [])
    printed = subprocess.check_output(
        [sys.executable, tmp_path / "json_replies.py"], env=environment
    )
    assert "Paris" in json.loads(printed.splitlines()[0])["answer"]


async def test_the_php_site(page, tmp_path, environment):
    find_program("php")
    chat, site = copy_example("php-site", tmp_path, [8000, 8080])
    with running([tmp_path / "run"], chat, env=environment):
        await page.request.get(f"http://127.0.0.1:{chat}/healthz", timeout=120_000)
        assert (await page.request.post(f"http://127.0.0.1:{site}/context")).status == 401
        widget = await Widget(page).open(f"http://127.0.0.1:{site}")
        await widget.turn("Where is the bakery?")
        await expect(widget.replies).to_contain_text("Mill Lane")

        await page.route("**/token", lambda route: route.fulfill(status=502, body="Bad Gateway"))
        await page.reload()
        await expect(widget.problem).to_contain_text("Trying again")
        assert len(widget.frames("hello")) == 1


def test_the_php_site_stops_if_its_port_is_taken(tmp_path, site, environment):
    find_program("php")
    copy_example("php-site", tmp_path, {8000: 0, 8080: site.server_port})
    ended = subprocess.run([tmp_path / "run"], env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "PHP didn't start" in ended.stderr


async def test_the_support_agent_looks_up_early_and_refunds_only_what_is_sent(page, tmp_path):
    (port,) = copy_example("support-agent", tmp_path, [8000])
    printed = tmp_path / "printed"
    script = f"exec '{sys.executable}' '{tmp_path}/support_agent.py' > '{printed}'"
    with running(["sh", "-c", script], port):
        widget = await Widget(page).open(f"http://127.0.0.1:{port}")
        await widget.box.fill("Where is order 12345?")
        await eventually(lambda: "Looking up order 12345" in printed.read_text())
        await widget.turn("Where is order 12345?")
        await widget.box.fill("Can you refund order 777?")
        await eventually(lambda: "Ready to refund order 777" in printed.read_text())
        await widget.turn("Can you refund order 12345?")
        await widget.button("Retry").click()
        await expect(widget.replies.last).to_contain_text("refunded already")
        await widget.until("!chat.busy")
        await widget.turn("And order 777?")
        replies = ["a red kettle", "12345 is refunded", "not yet shipped."]
        await expect(widget.replies).to_contain_text(replies)
    lines = [
        line for line in printed.read_text().splitlines() if line.startswith(("Look", "Refunded"))
    ]
    assert lines == ["Looking up order 12345", "Refunded order 12345", "Looking up order 777"]


async def test_an_application_with_its_own_route_cancels_only_what_is_sent(page, tmp_path):
    (port,) = copy_example("own-route", tmp_path, [8000])
    with running([sys.executable, tmp_path / "orders.py"], port):
        await page.goto(f"http://127.0.0.1:{port}")
        box = page.get_by_label("Message")
        for typed, sent in (("Cancel order 34.", "Cancel order 12."), ("Why?", "What is left?")):
            await box.fill(typed)
            await page.wait_for_timeout(1500)  # its draft gets as far as the side effect
            await box.fill(sent)
            await page.get_by_role("button").click()
        await expect(page.locator(".action")).to_contain_text(["Cancelled a red kettle."])
        await expect(page.locator(".answer")).to_contain_text(["Your orders: two blue mugs."])
    await expect(page.get_by_role("alert")).to_contain_text("connection to the server is lost")
