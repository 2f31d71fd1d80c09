"""A reader makes a reply of what an engine streams, and ends it where the engine wouldn't."""

from ...core import Finish, FinishReason, Piece, Reasoning, Text, Usage
from ...stop_filter import StopFilter
from ...text import OPEN, shared_length, well_formed
from ..parser import split_prefix
from .call import Call

_REPEATS = 30  # Ollama breaks off a reply, without a word, after so many equal tokens


class ReplyReader:
    """Stop strings are looked for here, since an engine would find them in the thinking too."""

    def __init__(self, call: Call, echo: str, opens_reasoning: bool, limit: int | None) -> None:
        """`echo` is the prefix, if the engine repeats it. `limit` is one that it wasn't given."""
        request, self._control, self._limit = call.request, call.control, limit
        self.pieces = 0
        self.written: list[str] = []
        self.ending: FinishReason | None = None
        self._echo: dict[type[Text | Reasoning], str] = {Text: echo, Reasoning: ""}
        self._opening = OPEN if opens_reasoning and not request.reply_prefix.strip() else ""
        self._filter = StopFilter(request.sampling.stop, self._opening or request.reply_prefix)
        self._last: Piece | None = None
        self._repeats = 0

    def push(self, piece: Piece) -> None:
        if isinstance(piece, Text | Reasoning):
            if not (text := self._without_echo(piece)):
                return
            piece = type(piece)(well_formed(text))
        self._repeats, self._last = self._repeats * (piece == self._last) + 1, piece
        self.pieces += 1
        if isinstance(piece, Text):
            self._write(self._filter.push(piece.text))
        else:
            self._opening = ""
            self._filter.note_reasoning()
            self._emit(piece)
        if self._filter.stopped or self.pieces == self._limit:  # a piece is at least a token
            self.ending = "length"

    def finish(self, theirs: Finish | None, may_end_early: bool) -> Finish | None:
        """Return the reply's last event, or None if the engine broke off."""
        if not theirs:
            is_cut = self._repeats >= _REPEATS or (may_end_early and self.pieces)
            if not (self.ending or is_cut):
                return None
            theirs = Finish("length", Usage(output_tokens=self.pieces))
        self._write(self._filter.flush())
        return Finish("stop", theirs.usage) if self._filter.stopped else theirs

    def _write(self, text: str) -> None:
        if text:
            self.written.append(self._opening + text)
            self._emit(Text(self._opening + text))
            self._opening = ""

    def _emit(self, piece: Piece) -> None:
        if self._control and not self._control.cancelled.done():
            self._control.count_token(*[piece] if isinstance(piece, Text | Reasoning) else ())
            self._control.emit(piece)

    def _without_echo(self, piece: Text | Reasoning) -> str:
        kind = type(piece)
        if kind is Reasoning and OPEN in self._echo[Text]:  # so the engine has read the tags
            self._echo[Reasoning], self._echo[Text] = split_prefix(self._echo[Text])
        repeated = shared_length(piece.text, self._echo[kind])
        self._echo[kind] = self._echo[kind][repeated:] if repeated == len(piece.text) else ""
        return piece.text[repeated:]
