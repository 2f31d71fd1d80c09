"""The work for a message that is still in the box: its retrieval, and speculation on the result."""

from ..backends.interface import Slot
from ..core.request import with_context
from ..protocol import Status
from ..speculation.speculator import Box, Speculation
from .client_state import ClientState
from .history import History
from .retrieval import Retrieval
from .services import Services


class Unsent:
    """Lasts from a message's first key to its submit, or to a disconnect."""

    def __init__(self, peer: ClientState, history: History, slot: Slot, services: Services) -> None:
        self._peer, self._history, self._hooks = peer, history, services.hooks
        settings = services.settings
        budget = settings.draft_budget if peer.preferences.mode == "draft" else 0
        self._speculation = Speculation(
            slot, peer.rhythm, budget, settings.guess_endings, services.metrics
        )
        self._retrieval: Retrieval | None = None

    def follow(self) -> None:
        """The box or its context has changed."""
        peer, text = self._peer, self._peer.box
        position = self._history.position(peer.replaces)
        if position is None:
            return
        if self._hooks.context:
            self._retrieval = self._retrieval or Retrieval(self._hooks)
            self._retrieval.follow(self._history.event(position, text), self.follow)
            if self._retrieval.latest is None:
                text = ""  # it will come after the context, so only the history is worth caching
        chat = self._history.chat(peer.system, position, self._with_context(text))
        sampling = peer.preferences.sampling(position, peer.reply_prefix)
        self._speculation.edit(Box(chat, sampling, text))

    def report(self, status: Status) -> None:
        # The backend counts the context and a guessed ending too.
        chars = (status.prefilled_chars or 0) - len(self._with_context(""))
        chars = min(max(0, chars), len(self._peer.box))
        ours = {"prefilled_chars": chars, "debounce_ms": self._peer.debounce_ms}
        self._peer.send(status.model_copy(update=ours))

    def withdraw(self) -> None:
        """Drop the text, with all that came of it."""
        self._speculation.forget()
        if self._retrieval:
            self._retrieval.stop()
            self._retrieval = None

    def end(self) -> Retrieval | None:
        """Stop speculating. The caller gets the retrieval, as a submit may want its answer."""
        self._speculation.stop()
        if self._retrieval:
            self._retrieval.unfollow()
        return self._retrieval

    def _with_context(self, text: str) -> str:
        return with_context((self._retrieval and self._retrieval.latest) or "", text)
