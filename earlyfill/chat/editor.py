"""An editor keeps a client's unsent text, and makes the request that a submit would make."""

from collections.abc import Iterator

from ..speculation.box import TextBox
from ..text import shared_length
from .client_state import ClientState, DraftStart, HeldDrafts
from .history import History
from .hooks import Hooks
from .prompt import build_request
from .retrieval import Retrieval


class Editor:
    """It passes each edit, and each answer of the context hook, on to the conversation's box.

    While a reply is running the next prompt isn't known, so the editor is `paused`: it only takes
    note of edits, and leaves the box to that reply.
    """

    def __init__(self, client: ClientState, history: History, box: TextBox, hooks: Hooks) -> None:
        self.client = client
        self.text = ""
        self.paused = False
        self._history, self._box, self._hooks = history, box, hooks
        self._replaces: str | None = None
        self._reply_prefix: str | None = None  # the last one that it named, which drafts assume
        self._is_edited = False  # since the last submit
        self._retrieval: Retrieval | None = None

    def edit(self, text: str, replaces: str | None, reply_prefix: str | None) -> None:
        if self.text and not text:
            self.discard()
        self.text, self._replaces, self._is_edited = text, replaces, True
        if reply_prefix is not None:
            self._reply_prefix = reply_prefix
        self._update()
        self.send_drafts()

    def submit(self, text: str, reply_prefix: str | None) -> Retrieval | None:
        """Pause the editor. The caller gets the retrieval, as the reply may want its answer."""
        self._box.hold(text)
        # What was sent is kept, since the next edit may still be given as a change to it.
        self.text = self.text[: shared_length(self.text, text)]
        self.paused, self._is_edited, self._reply_prefix = True, False, reply_prefix
        retrieval, self._retrieval = self._retrieval, None
        if retrieval:
            retrieval.unfollow()
        return retrieval

    def resume(self) -> None:
        self.paused = False
        self._update()

    def discard(self) -> None:
        """Drop the text, with all that came of it."""
        self.text = ""
        if self._retrieval:
            self._retrieval.stop()
            self._retrieval = None
        if not self.paused:
            self._box.clear()
        self.send_drafts()

    def send_drafts(self) -> None:
        if self.client.wants_drafts:
            self.client.send(HeldDrafts(list(self._draft_starts())))

    def _draft_starts(self) -> Iterator[DraftStart]:
        """Yield only drafts whose request is the very one that a submit of their text makes."""
        history, position = self._history, self._history.position(self._replaces)
        if self.paused or not self._is_edited or not self.text or position is None:
            return
        turns, prefix = history.record.turns, self._reply_prefix or ""
        if turns and history.record.is_expired:  # a submit would leave them out
            return
        for text, context in self._drafted_texts(position):
            request = build_request(self.client, history, position, context, text, prefix)
            if (draft := self._box.draft_for(request)) and any(start := draft.start.values()):
                after = turns[-1].id if turns else ""
                yield DraftStart(text, after, self._replaces, prefix, *start)

    def _drafted_texts(self, position: int) -> list[tuple[str, str]]:
        """Each comes with its context. A draft on another text's context is only a guess."""
        if not self._hooks.context:
            return [(each.request.last_text, "") for each in self._box.drafts.held()]
        return [
            (event["text"], context)
            for event, context in (self._retrieval.answers() if self._retrieval else [])
            if event == self._history.event(position, event["text"])
        ]

    def _update(self) -> None:
        if self.paused or not self._is_edited or self._box.declines():
            return
        if (position := self._history.position(self._replaces)) is None:
            return
        text, context, prefix = self.text, "", self._reply_prefix
        if self._hooks.context:
            self._retrieval = self._retrieval or Retrieval(self._hooks, self.send_drafts)
            self._retrieval.follow(self._history.event(position, text), self._update)
            if self._retrieval.latest is None:
                text = ""  # it will come after the context, so only the history is worth caching
            context = self._retrieval.latest or ""
        request = build_request(self.client, self._history, position, context, text, prefix)
        self._box.follow(request, text, self.client.mode)
