"""This terminal chat is an ordinary client, which streams keystrokes and prints replies."""

import asyncio
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.input import Input
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.keys import Keys
from rich.console import Console

from .bench.replay import Contender, replay_all
from .bench.summary import summarise
from .bench.table import table
from .bench.target import Target
from .bench.traces import Recorder, Trace, generate_traces
from .client import Client, Reply
from .errors import EarlyfillError
from .protocol import MODES, Mode, Options, Stats

_COMMANDS = {
    "/race": "replay your last message in each mode",
    "/private": "stop or resume sending as you type",
    "/new": "erase this chat",
    "/quit": "leave, as Ctrl-D does",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a reply must not drive the terminal
_RACE_OPTIONS = Options(temperature=0, max_tokens=48)


async def chat_in_terminal(target: Target, mode: Mode | None) -> None:
    async with target.connect(mode) as client:
        await _Terminal(target, client).run()


class _Terminal:
    def __init__(self, target: Target, client: Client) -> None:
        self._target = target
        self._client = client
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._sharing = client.ready.mode != "off"
        self._recorder = Recorder()
        self._last_typed: Trace | None = None
        self._edited = asyncio.Event()
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._prompt: PromptSession[str] = PromptSession(
            "> ", bottom_toolbar=self._progress, refresh_interval=0.1, key_bindings=keys
        )
        self._prompt.default_buffer.on_text_changed += self._notice_edit

    async def run(self) -> None:
        ready = self._client.ready
        self._console.print(f"{_printable(ready.model)}, in mode {ready.mode}", style="bold")
        self._note("Enter sends, Alt-Enter breaks the line, and Ctrl-C stops a reply.")
        self._note("\n".join(f"{name:<9} {does}" for name, does in _COMMANDS.items()) + "\n")
        unsent = ""
        while (text := await self._read(unsent)).strip() != "/quit":
            try:
                await self._act(text)
                unsent = ""
            except EarlyfillError as error:
                self._console.print(_printable(error.message), style="red")
                unsent = text

    async def _read(self, unsent: str) -> str:
        self._recorder = Recorder()
        streaming = asyncio.create_task(self._stream_keys())
        try:
            return await self._prompt.prompt_async(default=unsent)
        except KeyboardInterrupt:
            return "" if self._prompt.default_buffer.text else "/quit"
        except EOFError:
            return "/quit"
        finally:
            streaming.cancel()

    def _notice_edit(self, box: Buffer) -> None:
        if self._sharing:
            self._recorder.edit(box.text)
            self._edited.set()

    async def _stream_keys(self) -> None:
        with suppress(ConnectionError, EarlyfillError):  # the submit will report it
            while await self._edited.wait():
                self._edited.clear()
                await self._client.input(self._prompt.default_buffer.text if self._sharing else "")

    def _progress(self) -> str:
        if not self._sharing:
            return " Your text stays here until you send it."
        status = self._client.status
        return (
            f" The server sees your typing: {status.prefilled_tokens} tokens cached, "
            f"{status.rolled_back_tokens} rolled back, {status.drafted_tokens} drafted"
        )

    async def _act(self, text: str) -> None:
        if text.strip() and text.strip() not in _COMMANDS:
            await self._send(text)
            return
        if self._sharing:
            await self._client.input("")
        match text.strip():
            case "/race":
                await self._race()
            case "/private":
                self._sharing = not self._sharing and self._client.ready.mode != "off"
            case "/new":
                await self._client.delete()

    async def _send(self, text: str) -> None:
        self._last_typed = self._recorder.submit(text)
        submitted, wait_ms = time.perf_counter(), None
        reply = await self._client.submit(text)
        with catching_interrupts(self._prompt.input) as interrupted:
            stopping = asyncio.create_task(self._stop_when(interrupted, reply))
            try:
                async for piece in reply:
                    wait_ms = wait_ms or (time.perf_counter() - submitted) * 1000
                    print(_printable(piece), end="", flush=True)
            finally:
                stopping.cancel()
        done = await reply.done()
        ending = {"stop": "", "length": "Reached the length limit. ", "cancelled": "Stopped. "}
        self._note(f"\n{ending[done.reason]}{_wait(wait_ms, done.stats)}\n")

    async def _stop_when(self, interrupted: asyncio.Event, reply: Reply) -> None:
        await interrupted.wait()
        await self._client.cancel(reply.id)

    async def _race(self) -> None:
        trace = self._last_typed or generate_traces(1)[0]
        modes = MODES[: MODES.index(self._client.ready.mode) + 1]
        contenders = [Contender(mode, mode, self._target) for mode in modes]
        source = "your typing" if self._last_typed else "generated typing"
        self._note(f"Replaying {source} in each mode, one after the other…")
        racing = asyncio.create_task(replay_all(contenders, [trace], _RACE_OPTIONS))
        with catching_interrupts(self._prompt.input) as interrupted:
            stopping = asyncio.create_task(interrupted.wait())
            await asyncio.wait([racing, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        if not racing.cancel():
            self._console.print(table(summarise(source, racing.result())))

    def _note(self, text: str) -> None:
        self._console.print(text, style="dim")


def _printable(text: str) -> str:
    return _CONTROLS.sub("", text)


def _wait(wait_ms: float | None, stats: Stats) -> str:
    if wait_ms is None:
        return ""
    if stats.queue_ms is None or stats.prefill_ms is None:
        return f"First text after {wait_ms:.1f} ms."
    delivery = max(0, wait_ms - stats.queue_ms - stats.prefill_ms)
    return (
        f"First text after {wait_ms:.1f} ms: queue {stats.queue_ms:.1f}, "
        f"prefill {stats.prefill_ms:.1f}, delivery {delivery:.1f}."
    )


@contextmanager
def catching_interrupts(keyboard: Input) -> Iterator[asyncio.Event]:
    """Yield an event that Ctrl-C sets, sending no signal. Other keys wait for the next prompt."""
    interrupted = asyncio.Event()

    def read() -> None:
        for press in keyboard.read_keys():
            if press.key == Keys.ControlC:
                interrupted.set()
            else:
                store_typeahead(keyboard, [press])

    with keyboard.raw_mode(), keyboard.attach(read):
        yield interrupted
