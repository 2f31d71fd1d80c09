"""Real applications behind the OpenAI routes, as the examples set them up."""

import asyncio
import json
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager

from playwright.async_api import expect

from benchmarks.loopback import free_port
from benchmarks.pages import GRADIO, send_trace
from benchmarks.run import Run
from benchmarks.service import Service, reply_to
from tests.support.application import asking, in_front_of_a_service
from tests.support.programs import copy_example, running
from tests.support.servers import eventually


@asynccontextmanager
async def example(name, folder, its_port=None, service=None):
    port = free_port()
    origin = f"http://127.0.0.1:{port}"
    async with in_front_of_a_service(service, allow_origin=[origin]) as app:
        copy_example(name, folder, {8000: app.server.http.rpartition(":")[2], its_port: port})
        with ExitStack() as stack:

            async def start(*command):  # on a thread, since it asks us for the models
                await asyncio.to_thread(stack.enter_context, running(command, port, cwd=folder))
                return origin

            yield app, start


async def test_of_gradios_fields_only_the_chats_box_is_reported(page, tmp_path):
    frames = []
    page.on("websocket", lambda socket: socket.on("framesent", lambda frame: frames.append(frame)))
    async with example("gradio", tmp_path, 7860) as (_, start):
        script = (tmp_path / "gradio_chat.py").read_text()
        script = script.replace("#chat-input", "textarea[data-testid=textbox]").replace(
            "chat = gradio.ChatInterface(respond, textbox=box, analytics_enabled=False)",
            "with gradio.Blocks(analytics_enabled=False) as chat:\n"
            "    with gradio.Tab('Chat'):\n"
            "        gradio.Textbox(label='Key', submit_btn=True)\n"
            "        gradio.ChatInterface(respond, analytics_enabled=False)\n"
            "        gradio.Textbox(label='Notes')\n"
            "    with gradio.Tab('Settings'):\n"
            "        gradio.Textbox(label='Token', submit_btn=True)",
        )
        (tmp_path / "fields.py").write_text(script)
        await page.goto(await start(sys.executable, "fields.py"))
        for name in ("Key", "Notes"):
            await page.get_by_label(name).press_sequentially("a secret", delay=30)
        await page.get_by_role("tab", name="Settings").click()
        await page.get_by_label("Token").press_sequentially("a secret", delay=30)
        await page.get_by_role("tab", name="Chat").click()
        await page.get_by_placeholder("Type a message").press_sequentially("why?", delay=60)
        await eventually(lambda: any('?"' in each for each in frames))
    assert "".join(json.loads(each).get("text", "") for each in frames) == "why?"


async def test_the_gradio_chat_starts_before_earlyfill_and_says_that_it_is_away(page, tmp_path):
    _, port = copy_example("gradio", tmp_path, [8000, 7860])
    with running([sys.executable, "gradio_chat.py"], port, cwd=tmp_path):
        await page.goto(f"http://127.0.0.1:{port}")
        await page.locator("#chat-input textarea").fill("Anyone there?")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("Is it running?")).to_be_visible()


async def test_a_gradio_chat_adopts_most_drafts_of_clicked_messages(page, tmp_path):
    first, *rest = Run(None, None, tmp_path).traces("click", 6)
    async with example("gradio", tmp_path, 7860, Service(0.6)) as (app, start):
        await page.goto(await start(sys.executable, "gradio_chat.py"))
        for trace in (first, *rest):
            await send_trace(page, GRADIO, trace)
        # Gradio may swallow a key just after a reply, so go by what it sent.
        sent = [each.strip() for each in await page.locator("[data-testid=user]").all_inner_texts()]
        history = []
        assert len(sent) == 1 + len(rest)
        for text in sent:
            history += [text, reply_to(asking(*history, text))]
        await expect(page.locator(GRADIO.reply)).to_contain_text(history[1::2])
    assert app.metric("completions_total", outcome="draft") >= 0.7 * len(rest)


async def test_use_chat_sends_hints_through_its_own_route(page, tmp_path):
    async with example("ai-sdk", tmp_path, 8080) as (app, start):
        for command in (["install", "--no-audit", "--no-fund"], ["run", "build"]):
            await asyncio.to_thread(subprocess.run, ["npm", *command], cwd=tmp_path, check=True)
        await page.goto(await start("node", "server.js"))
        for text in ("Who are you?", "Why?"):
            await page.get_by_label("Message").fill(text)
            await app.drafted(text)
            await page.get_by_role("button").click()
            await expect(page.locator("p:nth-last-of-type(2).assistant")).to_contain_text("to say.")
            await page.wait_for_timeout(300)  # useChat is ready a moment after the last word
    assert app.metric("completions_total", outcome="draft") == 2


async def test_a_final_transcript_adopts_the_draft_of_a_partial_one(tmp_path):
    async with example("speech", tmp_path) as (app, _):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        agent = await asyncio.create_subprocess_exec(
            sys.executable, tmp_path / "speech.py", **pipes
        )
        agent.stdin.write(b"what is\nwhat is 2.5 times two\n")
        await app.drafted("what is 2.5 times two")
        finals = {"द क न": "दुकान", "is c 5": "Is C++ -5 €?", "tell us": "tell US", "x": "Bye."}
        later = "".join(f"{partial}\n{final}\n\n" for partial, final in finals.items())
        printed, _ = await agent.communicate(b"What is 2.5 times two?\r\n\r\n" + later.encode())
    assert printed.decode().startswith(f"[draft] {reply_to(asking('what is 2.5 times two'))}\n")
    assert [each["content"] for each in app.service.requests[-1]["messages"][2::2]] == [
        *finals.values()
    ]
