"""A recurrent model's state can't be cut short, so a rollback returns to a saved one."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

State = TypeVar("State")

MOST_CHECKPOINTS = 6
_DECODED_TOKENS = 32  # between two checkpoints of a reply, which is seldom rolled back


@dataclass
class Checkpoints(Generic[State]):
    """This keeps saved states by position, closest together at the end, where most edits are."""

    states: dict[int, State] = field(default_factory=dict)

    def copy(self) -> "Checkpoints[State]":
        return Checkpoints(dict(self.states))

    def is_due(self, start: int, tokens: int) -> bool:
        """Tell whether to save a checkpoint at `start`, before a pass of so many tokens."""
        since = start - max(self.states, default=0)
        return since >= (1 if tokens > 1 else _DECODED_TOKENS)

    def add(self, position: int, state: State) -> None:
        self.states[position] = state
        if len(self.states) > MOST_CHECKPOINTS:
            at = [0, *sorted(self.states)]
            # The one whose loss adds the least to the work of an edit just before the next.
            losses = {
                b: (c - a) / (position - c + 8) for a, b, c in zip(at, at[1:], at[2:], strict=False)
            }
            del self.states[min(losses, key=losses.__getitem__)]

    def rewind(self, length: int) -> tuple[int, State | None]:
        """Drop the checkpoints after `length`. Return the last one left, or else position 0."""
        self.states = {at: state for at, state in self.states.items() if at <= length}
        position = max(self.states, default=0)
        return position, self.states.get(position)
