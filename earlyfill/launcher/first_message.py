"""A launch's first message shows the program's prefix. This module decides what of it is saved."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime

from ..proxy.instructions import may_be_for_title, prefix_of, said_in, setup_of
from ..proxy.quotes import quoting
from ..proxy.shapes import Shape, has_history, is_side
from ..proxy.tracker import Completion
from ..wire.interface import Json, WireRequest
from .commands import resumes, tasks_in
from .keys import sources_of
from .prefix_files import PrefixFile, SavedPrefix


@dataclass(eq=False)
class FirstMessage:
    """This is the request that so far looks most like the person's first message."""

    completion: Completion
    warming: str  # what had been warmed by then, in words
    asked: list[str]  # the messages that had been sent by then, which it may quote
    waited: float = math.inf
    is_continued: bool = False  # so it is certainly no side request

    @property
    def was_refused(self) -> bool:
        return 400 <= self.completion.status < 500

    def gives_way_to(self, request: WireRequest) -> bool:
        ours = self.completion.request
        is_lesser = is_side(ours, [Shape.of(request)]) and not is_side(request, [Shape.of(ours)])
        return self.was_refused or (is_lesser and not self.is_continued)

    def prefix(self, file: PrefixFile, before: SavedPrefix | None) -> SavedPrefix | None:
        """Return None if it shows nothing better than what was saved before."""
        request = self.completion.request
        is_doubtful = may_be_for_title(request) and not self.is_continued
        # After a history, the instructions may hold a summary of it, which no search would find.
        if has_history(request) or resumes(file.command) or (is_doubtful and before):
            return None
        return SavedPrefix(
            version=2,
            program=file.program,
            folder=file.folder,
            engine=file.engine,
            saved_at=datetime.now(UTC),
            route=request.wire.path,
            headers=tuple(
                h for h in request.envelope.keyed if h[0] in request.wire.version_headers
            ),
            body=setup_of(request) if is_doubtful else self._instructions(file, before),
            is_streamed=request.is_streamed,
            keys=sources_of(request.envelope),
            settings=file.settings,
            had_backend_key=file.has_backend_key,
        )

    def _instructions(self, file: PrefixFile, before: SavedPrefix | None) -> Json:
        request = self.completion.request
        tasks = (each for each in tasks_in(file.command) if each != request.body.get("model"))
        # A file of version 1 may hold a task, so its text doesn't count as known instructions.
        known = before.body if before and before.version > 1 else {}
        return prefix_of(request, quoting({*said_in(request), *self.asked}, tasks), known)
