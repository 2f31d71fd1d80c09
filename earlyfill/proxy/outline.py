"""An outline has a hash of each line, tool and turn of a prompt, to tell where two prompts part."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

from pydantic_core import to_json

from ..backends.fingerprint import LONGEST_ITEM
from ..slow_turns import Cause
from ..text import shared_length
from ..wire.interface import Json, WireRequest
from ..wire.parts import as_object, as_objects, is_text, without
from .shapes import leading_texts

# No template prints these.
_NO_PROMPT = {"role", "content", "type", "id", "status", "cache_control"}
_TOOL_NAME = re.compile(r"[\w.:-]{1,64}", re.ASCII)


class Parting(NamedTuple):
    shared_chars: int
    cause: Cause | None = None  # none if the later prompt only goes on
    where: str | None = None


class Outline(NamedTuple):
    owner: tuple[object, bytes]  # the model and the caller
    lines: Sequence[int]  # of the system prompt
    system_chars: int
    tools: Sequence[tuple[str, int]]  # each one's name and hash
    turns: Sequence[int]  # after the system prompt
    ends: Sequence[int]  # in characters, of the start and then of each turn
    asked: Sequence[int]  # the places of the person's messages among the turns
    answered: frozenset[int]  # those of these turns that another follows

    @classmethod
    def of(cls, request: WireRequest) -> Self:
        wire, messages = request.wire, request.messages
        at = next((n for n, m in enumerate(messages) if m.role not in ("system", "developer")), 0)
        system = "\n".join([each.text for each in messages[:at]])
        tools = [
            (_name_of(each), to_json(_printed(each)))
            for each in as_objects(request.body.get("tools"))
        ]
        hashes, sizes = [], []
        for message, turn in zip(messages[at:], wire.turns(request.body)[at:], strict=False):
            text, rest = "".join(wire.context_of(turn)) + message.text.strip(), _beside_text(turn)
            hashes.append(hash((message.role, text, rest)))
            sizes.append(len(text) + min(len(rest), LONGEST_ITEM))
        first = len(leading_texts(request))
        asked = [n - at for n in range(first, at + len(hashes)) if messages[n].role == "user"]
        return cls(
            (str(request.body.get("model")), request.key.caller),
            list(map(hash, system.split("\n"))),
            len(system),
            [(name, hash(data)) for name, data in tools],
            hashes,
            list(accumulate(sizes, initial=len(system) + sum(len(data) for _, data in tools))),
            asked,
            frozenset(hashes[each] for each in asked if each < len(hashes) - 1),
        )

    @property
    def chars(self) -> int:
        return self.ends[-1]

    def chars_in(self, earlier: Self) -> int:
        """Return how far this prompt goes in the turns that the earlier one had too."""
        if earlier.asked and (last := earlier.turns[earlier.asked[-1]]) in self.turns:
            at = len(self.turns) - self.turns[::-1].index(last)  # turns before it may have gone
            return self.ends[min(len(self.turns), at + len(earlier.turns) - earlier.asked[-1] - 1)]
        return self.ends[max(0, min(len(earlier.turns), len(self.turns) - 1))]

    def goes_on_from(self, earlier: Self) -> bool:
        """Tell whether the two are one chat's. A subagent shares the history, but not the start."""
        if self.owner != earlier.owner or not (self.asked and earlier.asked):
            return False
        ends = {earlier.turns[earlier.asked[each]] for each in (0, -1)}
        has_history = not self.answered.isdisjoint(ends)
        if not (has_history or self.turns == earlier.turns):
            return False
        # Two assistants with no tools may both be greeted alike.
        if self.tools == earlier.tools and (has_history or self.tools or len(self.lines) == 1):
            return True
        return 2 * len({*self.lines} & {*earlier.lines}) > len({*self.lines})

    def chars_of(self, other: Self) -> int:
        """Return the length of the first turns that both have, whatever precedes them."""
        return self.ends[shared_length(self.turns, other.turns)] - self.ends[0]

    def parting_from(self, earlier: Self) -> Parting:
        """A template may put the tools before the system prompt, or after it."""
        tool = shared_length(self.tools, earlier.tools)
        has_same_tools = self.tools == earlier.tools
        if self.lines != earlier.lines:
            line, count = shared_length(self.lines, earlier.lines), len(self.lines)
            where = f"line {min(line + 1, count)} of {count}"
            where += "" if has_same_tools else f", and so did {self._changed_tool(earlier, tool)}"
            return Parting(self.system_chars * line // count, "system_changed", where)
        if not has_same_tools:
            return Parting(self.system_chars, "tools_changed", self._changed_tool(earlier, tool))
        turn = shared_length(self.turns, earlier.turns)
        # A last message that differs is new text, as when it has been edited.
        if turn == len(earlier.turns) or turn >= len(self.turns) - 1:
            return Parting(self.ends[turn])
        return Parting(
            self.ends[turn], "history_changed", f"message {turn + 1} of {len(self.turns)}"
        )

    def _changed_tool(self, earlier: Self, at: int) -> str:
        ours, theirs = dict(self.tools), dict(earlier.tools)
        differing = (name for name in theirs | ours if ours.get(name) != theirs.get(name))
        name = next(differing, None) or (self.tools[at:] or earlier.tools[at:])[0][0]  # or moved
        return f"the tool {name}" if name else f"tool {at + 1}"


def _name_of(tool: Json) -> str:
    name = as_object(tool.get("function")).get("name") or tool.get("name") or tool.get("type")
    return name if isinstance(name, str) and _TOOL_NAME.fullmatch(name) else ""


def _printed(item: Any) -> Any:
    is_marked = isinstance(item, dict) and "cache_control" in item
    return without(["cache_control"], item) if is_marked else item


def _beside_text(turn: Json) -> bytes:
    """Return a turn's thinking, calls, results and images."""
    content = turn.get("content")
    rest = [_printed(p) for p in content if not is_text(p)] if isinstance(content, list) else []
    rest += [turn[name] for name in sorted(turn.keys() - _NO_PROMPT) if turn[name]]
    return to_json(rest) if rest else b""
