"""Turns a reply's tokens into pieces of text that are safe to send."""

from collections.abc import Callable, Sequence


class Detokenizer:
    """Holds back half a character, and any ending that may grow into a stop string."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop: Sequence[str] = (),
        after: Sequence[int] = (),
    ) -> None:
        self.stopped = False
        self._decode = decode
        self._stop = stop
        self._context = list(after)  # decoded already; a token's text can depend on them
        self._pending: list[int] = []
        self._held = ""

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith("\ufffd"):
            return ""
        self._context, self._pending = self._pending, []
        return self._release(text)

    def flush(self) -> str:
        """All that is still held back, now that the reply has ended."""
        text = self._release(self._pending_text()) + self._held
        self._pending, self._held = [], ""
        return text

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _release(self, text: str) -> str:
        text = self._held + text
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = next(
            (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stop)),
            len(text),
        )
        self._held = text[safe:]
        return text[:safe]
