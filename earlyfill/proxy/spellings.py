"""An application may respell text on its way from the box, and again into the history."""

import inspect
import re
from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

Spelling: TypeAlias = Callable[[str], str]


def _joined_paragraphs(text: str) -> str:
    """A page's text has two line breaks after a paragraph, and three more for an empty one."""
    return re.sub(r"\n\n+", lambda run: "\n" * ((len(run[0]) + 1) // 3), text).strip()


# Gradio puts its history through cleandoc.
_SPELLINGS: tuple[Spelling, ...] = (str, str.strip, inspect.cleandoc, _joined_paragraphs)


class Spellings(NamedTuple):
    """These are the spellings that fit all that was seen, the likeliest first."""

    fitting: tuple[Spelling, ...] = _SPELLINGS

    def apply(self, text: str) -> str:
        return self.fitting[0](text)

    def seeing(self, text: str, fits: Callable[[str], bool]) -> Self:
        """If none of them fits any more, the others get another chance."""
        right = [each for each in _SPELLINGS if fits(each(text))]
        still = [each for each in self.fitting if each in right]
        return self._replace(fitting=tuple(still or right or self.fitting))


class AppSpellings(NamedTuple):
    """They hold no text, so what one visitor's chat has shown can serve the next."""

    sent: Spellings = Spellings()  # from the box to the last message
    stored: Spellings = Spellings()  # from there to the history
    reply: Spellings = Spellings()
    stores_additions: bool = False  # whether passages or a time, put around the text, stay there


_TRIMMING = Spellings((str.strip, inspect.cleandoc, str))
EDITOR_SPELLINGS = AppSpellings(Spellings(_SPELLINGS[::-1]), reply=_TRIMMING)  # as in Open WebUI
