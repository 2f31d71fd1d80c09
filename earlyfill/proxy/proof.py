"""A page proves its chat by showing that chat's last turns, and no other chat's equally well."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from .known_chats import KnownChat, KnownChats
from .prediction import Prediction
from .screen import Screen, Turn, turn_of
from .titles import Race

SEND_SECONDS = 50  # from a send to its completion, which may wait in a queue or for retrieval
_LATE_SECONDS = 1  # a send may be overtaken by its own completion
_QUOTE_REACH = 4096  # a quote is looked for this far from either end of the message

_NEEDED_TURNS, _NEEDED_PHRASES = 5, 400  # a page may have dropped what is older than either
_LEAST_REPLY = 8  # letters; less may be found among a page's buttons


class Letters(NamedTuple):
    user: int
    total: int


# Less than this is a greeting and its stock reply. A page that has just sent the message needs
# less, since its own completion is then known too, and would stand against a stranger's.
_ENOUGH_IF_SENT, _ENOUGH = Letters(12, 40), Letters(24, 64)


@dataclass(eq=False)
class Send:
    """A send is what the box held at an Enter or a click. It may not have left the page."""

    text: str
    at: float
    before: Prediction | None
    owner: int | None  # of the chat that the page had proved then
    was_emptied: bool = False
    was_carried: bool = False  # by a completion, so that it is no unsent text
    race: Race = field(default_factory=Race)

    def __post_init__(self) -> None:
        self.words = words_of(self.text)

    def is_all_of(self, asked: str) -> bool:
        return self.words == words_of(asked[: 2 * len(self.text)])

    def is_carried_by(self, chat: KnownChat) -> bool:
        """An application may put passages or a template around the text."""
        if not -_LATE_SECONDS <= chat.at - self.at <= SEND_SECONDS:
            return False
        asked, reach = chat.asked, 2 * len(self.text) + _QUOTE_REACH
        ends = [asked] if len(asked) <= 2 * reach else [asked[:reach], asked[-reach:]]
        is_carried = any(self.words in words_of(each) for each in ends)
        self.was_carried |= is_carried
        return is_carried


class Fit(NamedTuple):
    """This tells how well a screen shows a chat."""

    place: int  # of its last user's message
    letters: Letters
    send: Send | None  # if this page has sent that message, and shows it as it was typed
    has_reply: bool  # if not, the chat can't be proved, and only stands against others


class Proof:
    """Each check costs only as much as has changed since the last one."""

    def __init__(self, chats: KnownChats) -> None:
        self._chats = chats
        self._screen: Screen | None = None
        self._fits: dict[KnownChat, Fit] = {}
        self._serial = 0  # of the last chat that was compared with this screen
        self._shown_as: LRUCache[int, Turn] = LRUCache(32)  # what was typed, by the turn it became

    @property
    def cost(self) -> int:
        """Return about how many chats the next check has to compare. A new screen adds to that."""
        if not self._screen:
            return 0
        changed = min(self._chats.serial - self._serial, len(self._chats))
        return changed if self._serial else changed + len(self._screen.fingerprints) // 64

    def forget_sends(self) -> None:
        self._shown_as.clear()
        self.show(self._screen)

    def show(self, screen: Screen | None) -> None:
        self._screen, self._fits, self._serial = screen, {}, 0

    def check(self, sends: Iterable[Send]) -> tuple[KnownChat, Send | None] | None:
        """Return the chat that the page has proved to be its own, and the send that began it."""
        if not (screen := self._screen):
            return None
        for chat in self._candidates(screen):
            self._fits.pop(chat, None)
            if fit := self._fit(screen, chat, sends):
                self._fits[chat] = fit
        self._serial = self._chats.serial
        answered = {chat: fit for chat, fit in self._fits.items() if fit.has_reply}
        ranks = {chat: (fit.place, fit.letters.total) for chat, fit in answered.items()}
        if not (best := max(reversed(ranks), key=ranks.__getitem__, default=None)):
            return None
        fit = answered[best]
        enough = _ENOUGH_IF_SENT if fit.send else _ENOUGH
        is_telling = fit.letters.user >= enough.user and fit.letters.total >= enough.total
        has_rival = any(self._stands_against(each, best) for each in self._fits)
        return (best, fit.send) if is_telling and best.is_unique and not has_rival else None

    def _candidates(self, screen: Screen) -> Iterable[KnownChat]:
        changed = self._chats.changed_since(self._serial)
        if self._serial:
            return changed
        shown, fingerprint = set(screen.fingerprints.split()), screen.fingerprint
        return (
            chat
            for chat in changed
            if not (chat.reply and chat.reply.phrases)
            or fingerprint(chat.reply.phrases[-1]) in shown
        )

    def _stands_against(self, other: KnownChat, best: KnownChat) -> bool:
        """One with no reply yet may be the page's own, and have come as far as the best one's."""
        theirs, ours = self._fits[other], self._fits[best]
        assert best.reply
        letters = ours.letters.total - (0 if theirs.has_reply else best.reply.letters)
        is_as_good = theirs.place >= ours.place and theirs.letters.total >= letters
        return is_as_good and other.identity != best.identity

    def _fit(self, screen: Screen, chat: KnownChat, sends: Iterable[Send]) -> Fit | None:
        """Match the turns in order, from the last one back, until one isn't on the screen."""
        if chat.is_void or not chat.turns:
            return None
        before, reply = len(screen.fingerprints), chat.reply or turn_of("", is_user=False)
        if not (found := screen.find(reply, before)):
            return None
        carried = (each for each in sends if each.is_carried_by(chat))
        if send := max(carried, key=lambda each: (len(each.words), each.at), default=None):
            self._shown_as[chat.turns[-1].digest] = turn_of(send.text, is_user=True)
        # Before what the page has just sent, there may be examples that it never shows.
        needed = 1 if send and reply.letters >= _LEAST_REPLY else _NEEDED_TURNS
        before, place, user, total, phrases = found[0], 0, 0, reply.letters, len(reply.phrases)
        for count, turn in enumerate(reversed(chat.turns)):
            shown = turn if screen.find(turn, before) else self._shown_as.get(turn.digest, turn)
            phrases += len(shown.phrases)
            if not (found := screen.find(shown, before)):
                if not count or (count < needed and phrases <= _NEEDED_PHRASES):
                    return None
                break
            if not count and send and shown.phrases != turn_of(send.text, is_user=True).phrases:
                return self._fit(screen, chat, ())  # someone else's message only has those words
            before, place = found[0], place if count else found[1]
            user, total = user + shown.letters * shown.is_user, total + shown.letters
        # A very short reply needs support. After a send, the page must have proved the same owner's
        # chat before. Without one it is only warmed, so any other reply on the screen will do.
        is_supported = send.owner == chat.owner if send else total > user
        has_reply = reply.letters >= _LEAST_REPLY or (chat.reply and is_supported)
        return Fit(place, Letters(user, total), send, bool(has_reply)) if user else None


def words_of(text: str) -> str:
    return " ".join(text.split())
