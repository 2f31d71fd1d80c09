"""Behind `serve --api`, any number of clients come and go. This decides what is kept of them."""

from contextlib import suppress

from ..backends.interface import Prefix, Wish
from ..errors import EarlyfillError
from ..private_files import name_for
from ..speculation.speculator import Speculator
from ..wire.interface import WireRequest
from .chat_files import Place, read_chats
from .instructions import may_be_for_title, prefix_of, said_in
from .keeper import Keeper
from .known_chats import Ending, KnownChats
from .prediction import Read
from .quotes import quoting
from .shapes import Shape, has_history, system_texts
from .tracker import ChatTracker, Completion, Exchanged, Watcher

_NAMING_CHARS = 64  # system prompts that begin alike are versions of one


class Clients(Watcher):
    def __init__(
        self,
        speculator: Speculator,
        tracker: ChatTracker,
        keeper: Keeper,
        chats: KnownChats,
        read: Read,
    ) -> None:
        self._settings, self._backend, self._read = speculator.settings, speculator.backend, read
        self._tracker, self._keeper, self._chats = tracker, keeper, chats
        self._place = Place.of(self._settings)
        self._remembered: Exchanged | None = None  # the newest, with --remember-chats

    def start(self) -> None:
        """Take up the chats that an earlier process has remembered, so pages can prove them."""
        info = self._backend.info
        if not self._settings.remember_chats or info.bills:  # nobody's key is kept to pay with
            return
        for saved in reversed(read_chats(self._place)):
            if info.salts_cache and saved.had_caller:  # it isn't known whose cache that was
                continue
            with suppress(EarlyfillError, LookupError):
                request, reply = saved.request(self._read), saved.answer
                self._chats.end(self._chats.begin(request), request, Ending(reply, True), True, 0)
                self._tracker.starts.learn(request, None)
                self._tracker.chats.append(Shape.of(request)._replace(asked=""))
                self._remembered = Exchanged(request, reply=reply)

    def note_sign(self) -> None:
        """A chat's prefix begins with a new chat's, so warming it serves both."""
        tracker, chat = self._tracker, self._remembered
        if tracker.running or tracker.rewarm(is_awaited=True):
            return
        if chat and (prefix := tracker.next_prefix(chat, is_awaited=True)):
            tracker.warm(prefix._replace(is_guess=True))
        else:
            tracker.warm_new_chat("")

    def end(self, completion: Completion) -> None:
        request, info = completion.request, self._backend.info
        if completion.is_compaction and completion.reply:
            self._keeper.forget_chat()
            self._remembered = None
        if completion.is_side or completion.is_held_out or completion.status != 200:
            return
        self._keeper.remember(completion, self._place)
        if self._settings.remember_chats and not (info.bills or info.salts_cache):
            self._remembered = Exchanged(request, reply=completion.reply)
        # After a history, the system prompt may hold a summary of it.
        is_first = completion.reply and not (has_history(request) or completion.calls_tool)
        if info.saves_files and is_first and not may_be_for_title(request):
            with suppress(EarlyfillError):
                self._want_start(request)

    def _want_start(self, first: WireRequest) -> None:
        """Save what chats share, unless that quotes a recent message or this one's key."""
        if not (shared := self._tracker.starts.of("")):
            return
        start, is_cut = shared.request(self._read)
        body = prefix_of(first, quoting({*said_in(first), *self._chats.recent_messages()}, ()), {})
        clean = self._read(first.wire, body, start.envelope, start.size)
        ours, theirs = ("\0".join(system_texts(each)) for each in (start, clean))
        if theirs.startswith(ours) and body.get("tools") == start.body.get("tools"):
            name = name_for(str(body.get("model")), ours[:_NAMING_CHARS])
            self._keeper.want(Wish("prefix", name, Prefix(start, ends_in_system=is_cut)))
