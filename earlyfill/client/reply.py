"""This module collects a reply as it arrives, and joins it to the start that a draft supplied."""

import asyncio
from collections.abc import AsyncIterator

from ..errors import EarlyfillError
from ..protocol import Delta, Done
from ..text import shared_length


class Reply:
    """A reply arrives in pieces. Iterate over it for those, or await `done()` for the whole.

    If its first piece was a draft that the server then didn't use, the iteration raises
    EarlyfillError with the code `withdrawn`. Iterate again for the real reply, from its start.
    """

    def __init__(self, id: str) -> None:
        self.id = id
        self.reasoning = ""
        """This holds a reasoning model's thinking so far."""
        self._pieces: list[str] = []  # a new list if a draft is withdrawn
        self._streamed: list[str] = []
        self._ahead = ""  # what a draft has given, and the stream has yet to reach
        self._end: Done | Exception | None = None
        self._news = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[str]:
        given, pieces = 0, self._pieces
        while True:
            if given and pieces is not self._pieces:
                raise EarlyfillError("withdrawn", "The reply isn't the draft. Read it again.")
            pieces = self._pieces
            if given < len(pieces):
                yield pieces[given]
                given += 1
            elif self._end is None:
                await self._news.wait()
            else:
                break
        await self.done()

    async def done(self) -> Done:
        """Wait until the turn is stored, and return its `text`, `reason` and `stats`.

        Raises:
            EarlyfillError: The server refused the message, or couldn't answer it.
            ConnectionError: The connection closed first. The server still stores the reply.
        """
        while self._end is None:
            await self._news.wait()
        if isinstance(self._end, Exception):
            raise self._end
        return self._end

    def _receive(self, news: Delta | Done | Exception) -> None:
        if isinstance(news, Delta):
            self._streamed.append(news.text)
            known = shared_length(self._ahead, news.text)
            self._ahead, text = self._ahead[known:], news.text[known:]
            if text and self._ahead:
                self._withdraw()
            elif text:
                self._pieces.append(text)
        else:
            self._end = news
            if self._ahead and isinstance(news, Done):
                self._withdraw()
        self._tell()

    def _show(self, draft: str) -> None:
        """Begin the reply with a draft, or extend the draft that it began with."""
        if not self._streamed and draft.startswith(self._ahead) and draft != self._ahead:
            self._pieces.append(draft[len(self._ahead) :])
            self._ahead = draft
            self._tell()

    def _withdraw(self) -> None:
        self._pieces, self._ahead = list(self._streamed), ""

    def _tell(self) -> None:
        self._news.set()
        self._news = asyncio.Event()
