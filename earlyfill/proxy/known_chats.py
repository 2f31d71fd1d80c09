"""The proxy remembers recent completions, so that a page can prove which of them it shows."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Iterator
from functools import cached_property
from itertools import islice, takewhile
from sys import getsizeof
from typing import NamedTuple

from pydantic_core import to_json

from ..core import Message, Messages, Reasoning, Text
from ..settings import Settings
from ..wire.interface import Envelope, Thought, Wire, WireRequest, thought_in
from .screen import Turn, turn_of
from .shapes import system_texts

LARGE_BYTES = 2**21
_MOST_CHATS = 10_000  # which a page's screen is compared with in milliseconds
_KEPT_TURNS, _KEPT_REPLIES, _RECENT_CHATS = 12, 256, 32
_CHAT_BYTES = 1500  # of a chat's objects, without its text and its phrases


class Saved(NamedTuple):
    """This is what it takes to predict a chat's next request."""

    wire: Wire
    envelope: Envelope
    body: bytes
    reply: Message


class Ending(NamedTuple):
    reply: Message | None  # None if the completion failed or was cut off
    has_output: bool


class KnownChat:
    """This is a chat as one completion left it. Until that has a reply, it only stops others' ties.

    It keeps its fingerprints when its text has gone, so that no chat that looks the same is taken
    for it.
    """

    def __init__(self, request: WireRequest, at: float) -> None:
        self.identity, self.at = hash((request.key, request.last_text)), at
        self.reply: Turn | None = None
        self.saved: Saved | None = None
        self.owner = hash((request.key.owner, *system_texts(request)))
        self.is_running = True
        self.is_unique = True  # no other identity's chat looks like it, even in mid-reply
        self.is_void = False  # no page shows it: it failed at once, or its reply calls a tool
        self.serial = self.size = 0
        self.history: Messages = request.messages  # dropped with its text

    @cached_property
    def turns(self) -> list[Turn]:
        """Return its last turns before the reply. They end with the user's message."""
        said = [each for each in self.history if each.role in ("user", "assistant")]
        while said and said[-1].role != "user":
            said.pop()
        return [turn_of(each.text, each.role == "user") for each in said[-_KEPT_TURNS:]]

    @property
    def asked(self) -> str:
        return next((each.text for each in reversed(self.history) if each.role == "user"), "")


class KnownChats:
    """It keeps them in memory alone. To stay within its bytes, it drops the oldest text first."""

    def __init__(self, settings: Settings) -> None:
        self.serial = 0  # of the last change
        self._most_bytes, self._seconds = settings.chat_memory, settings.chat_memory_hours * 3600
        self._largest = min(settings.max_hint_size, settings.chat_memory // 4)
        self._chats: OrderedDict[KnownChat, asyncio.TimerHandle] = OrderedDict()  # by last change
        self._with_text: OrderedDict[KnownChat, None] = OrderedDict()  # in the order of dropping
        self._by_question: dict[int, deque[KnownChat]] = {}  # by their turns before the reply
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._chats)

    def changed_since(self, serial: int) -> Iterator[KnownChat]:
        """Yield them in the order of their changes."""
        return reversed([*takewhile(lambda each: each.serial > serial, reversed(self._chats))])

    def recent_messages(self) -> list[str]:
        return [each.asked for each in islice(reversed(self._with_text), _RECENT_CHATS)]

    def begin(self, request: WireRequest) -> KnownChat:
        self._note_change(chat := KnownChat(request, asyncio.get_running_loop().time()))
        return chat

    def end(
        self, chat: KnownChat, request: WireRequest, ending: Ending, is_watched: bool, taken: int
    ) -> None:
        """A large one keeps its text only if it `is_watched`, since a page has just sent it.

        The rest of the proxy has `taken` so much of the memory for chats.
        """
        reply, has_output = ending
        turns, asked = chat.turns, chat.asked  # they are read before the history goes
        calls_tool = reply and reply.calls_tool
        chat.history, chat.is_running, chat.is_void = (), False, bool(calls_tool) or not has_output
        if reply and not chat.is_void:
            chat.reply = turn_of(reply.text, is_user=False)
            self._compare_replies(chat, chat.reply, _look_of(turns))
            largest = self._largest if is_watched else min(self._largest, LARGE_BYTES)
            if request.size <= largest and request.wire.is_safe_early(request.body):
                chat.history = (Message("user", asked),)
                chat.saved = Saved(
                    request.wire, request.envelope, to_json(request.body), _joined(reply)
                )
                self._with_text[chat] = None
        # The chat has moved on, so the text of its earlier state is the first to go.
        for earlier in self._by_question.get(_look_of(turns[:-2]), ()):
            if earlier in self._with_text and earlier.reply in turns[-2:-1]:
                self._with_text.move_to_end(earlier, last=False)
        self._note_change(chat)
        self._resize(chat)
        most = self._most_bytes - taken
        while self.bytes > most and self._with_text:
            self._drop_text(next(iter(self._with_text)))
        while len(self._chats) > _MOST_CHATS or (self.bytes > most and self._chats):
            self._forget(next(iter(self._chats)))

    def close(self) -> None:
        for chat in list(self._chats):
            self._forget(chat)

    def _compare_replies(self, chat: KnownChat, reply: Turn, question: int) -> None:
        """Such a mark outlasts the other chat, and spreads to later ones that look the same."""
        others = self._by_question.setdefault(question, deque(maxlen=_KEPT_REPLIES))
        for other in others:
            assert other.reply
            if other.identity != chat.identity or not other.is_unique:
                chat.is_unique &= not reply.may_start(other.reply)
                other.is_unique &= not other.reply.may_start(reply)
        others.append(chat)

    def _note_change(self, chat: KnownChat) -> None:
        if expiry := self._chats.pop(chat, None):
            expiry.cancel()
        self._chats[chat] = asyncio.get_running_loop().call_later(self._seconds, self._forget, chat)
        self.serial = chat.serial = self.serial + 1

    def _resize(self, chat: KnownChat) -> None:
        turns = [*chat.turns, *filter(None, [chat.reply])]
        size = _CHAT_BYTES + sum(4 * len(each.phrases) for each in turns) + getsizeof(chat.asked)
        if saved := chat.saved:
            parts = (each.text for each in saved.reply.parts if isinstance(each, Text | Reasoning))
            size += len(saved.body) + 2 * sum(map(getsizeof, parts)) + len(repr(saved.envelope))
            size += sum(len(each.item) for each in saved.reply.parts if isinstance(each, Thought))
        self.bytes, chat.size = self.bytes + size - chat.size, size

    def _drop_text(self, chat: KnownChat) -> None:
        del self._with_text[chat]
        chat.saved, chat.history = None, ()
        self._resize(chat)

    def _forget(self, chat: KnownChat) -> None:
        self._chats.pop(chat).cancel()
        if chat in self._with_text:
            self._drop_text(chat)
        if chat.reply and chat in (
            others := self._by_question.get(look := _look_of(chat.turns), ())
        ):
            self._by_question[look].remove(chat)
            if not others:
                del self._by_question[look]
        self.bytes, chat.size = self.bytes - chat.size, 0


def _look_of(turns: list[Turn]) -> int:
    """Return a hash that is equal for chats whose last turns look the same on a screen."""
    return hash(tuple(each.phrases.tobytes() for each in turns[2 - _KEPT_TURNS :]))


def _joined(reply: Message) -> Message:
    """A streamed reply has an object for each token, which takes far more memory than its text."""
    signed: list[Reasoning] = [each for each in reply.parts if isinstance(each, Thought)]
    return Message("assistant", [*(signed or [Reasoning(thought_in(reply))]), Text(reply.text)])
