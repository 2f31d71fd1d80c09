"""A keeper puts on disk what outlasts a restart: slot files, and if asked, chats."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from ..backends.interface import QUIET_SECONDS, Backend, Wish
from ..limits import RateLimit
from ..settings import Settings
from .chat_files import Place, chat_name, delete_chat, prune_chats, write_chat
from .tracker import ChatTracker, Completion

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_TRIES, _MOST_WISHES = 150, 8
_PRUNING_SECONDS = 3600
# A system prompt that opens with a clock is a new prefix each time, and files are large.
_NEW_PREFIX_SECONDS, _PREFIXES_AT_ONCE = 600, 4


class Keeper:
    def __init__(self, backend: Backend, settings: Settings, tracker: ChatTracker) -> None:
        self._backend, self._settings, self._tracker = backend, settings, tracker
        self._wishes: dict[str, tuple[Wish, int]] = {}  # each with the tries that it has left
        self._prefixes = RateLimit(1 / _NEW_PREFIX_SECONDS, _PREFIXES_AT_ONCE * _NEW_PREFIX_SECONDS)
        self._known: set[str] = set()
        self._disk = ThreadPoolExecutor(1)  # so that a chat's files are written in order
        self._tasks: set[asyncio.Future[None]] = set()
        self._due: asyncio.TimerHandle | None = None
        self._pruning: asyncio.TimerHandle | None = None
        self._saving = asyncio.Lock()
        self.remembered = ""  # the name of the last chat
        self._chat: Wish | None = None

    def prune(self) -> None:
        """Chats expire also if this process remembers none."""
        self._disk.submit(_logged, prune_chats)
        self._pruning = asyncio.get_running_loop().call_later(_PRUNING_SECONDS, self.prune)

    def want(self, wish: Wish) -> None:
        """Save a slot file at the next quiet moment."""
        if not self._backend.info.saves_files:
            return
        if wish.kind == "prefix" and wish.name not in self._known:
            if not self._prefixes.allows():
                return
            self._known.add(wish.name)
        self._wishes.pop(wish.name, None)
        self._wishes[wish.name] = wish, _TRIES
        if len(self._wishes) > _MOST_WISHES:
            del self._wishes[next(iter(self._wishes))]
        self.postpone()

    @property
    def has_wishes(self) -> bool:
        return bool(self._wishes)

    def withdraw(self, name: str) -> None:
        self._wishes.pop(name, None)

    def postpone(self) -> None:
        """Someone is there, and a message may come at any moment."""
        if self._due:
            self._due.cancel()
        loop = asyncio.get_running_loop()
        self._due = loop.call_later(QUIET_SECONDS, self._start_saving) if self._wishes else None

    def remember(self, chat: Completion, place: Place) -> None:
        if not (self._settings.remember_chats and chat.status == 200):
            return
        self.remembered, self._chat = chat_name(chat.request, place), None
        self.withdraw(self.remembered)
        self._spawn(self._remember(chat, place, self.remembered))

    def forget_chat(self) -> None:
        """The last chat's history has been discarded."""
        if name := self.remembered:
            self.withdraw(name)
            self.remembered, self._chat = "", None
            self._disk.submit(_logged, partial(delete_chat, name))

    async def finish(self, *last: Wish) -> None:
        """Save without waiting for quiet. A chat goes first, since saving a prefix cuts it back."""
        if self._due:
            self._due.cancel()
        await asyncio.shield(asyncio.gather(*self._tasks))
        wishes = {each.name: each for each in (*filter(None, [self._chat]), *last)}
        wishes |= {name: wish for name, (wish, _) in self._wishes.items() if name not in wishes}
        for wish in sorted(wishes.values(), key=lambda each: each.kind):
            if await self._backend.save(wish._replace(is_last=True)):
                self.withdraw(wish.name)
        self.postpone()

    def close(self) -> None:
        for each in filter(None, (*self._tasks, self._due, self._pruning)):
            each.cancel()
        self._disk.shutdown()

    async def _remember(self, chat: Completion, place: Place, name: str) -> None:
        write = partial(write_chat, chat.request, chat.reply, place, self._settings)
        is_whole = await asyncio.wrap_future(self._disk.submit(_logged, write))
        self._disk.submit(_logged, prune_chats)
        is_wanted = is_whole and self._backend.info.saves_files and name == self.remembered
        if is_wanted and (prefix := self._tracker.next_prefix(chat, is_awaited=True)):
            self._chat = Wish("chat", name, prefix)
            if not chat.calls_tool:  # else its next request may come at any moment
                self.want(self._chat)

    def _start_saving(self) -> None:
        if not self._saving.locked():
            self._spawn(self._save())

    async def _save(self) -> None:
        async with self._saving:
            due, was_done = self._due, False
            for name, (wish, tries) in sorted(
                self._wishes.items(), key=lambda each: each[1][0].kind
            ):
                if self._due is not due or self._tracker.running:
                    break
                is_done = await self._backend.save(wish)
                was_done |= is_done
                if self._wishes.get(name, (None,))[0] is wish:
                    self._wishes[name] = wish, tries - 1
                    if is_done or tries == 1:
                        self.withdraw(name)
            if was_done and not self._tracker.running:  # a chat may have been moved to RAM
                self._tracker.rewarm()
        self.postpone()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def _logged(work: Callable[[], Result]) -> Result | None:
    try:
        return work()
    except OSError as error:
        log.warning("A chat's file could not be written or deleted: %s", error.strerror)
        return None
