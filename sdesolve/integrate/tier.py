"""What the drivers ask of a way to run steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .grid import Segment

State = tuple[Tensor, ...]
"""y, and whatever else the scheme carries from step to step."""

Outputs = Tensor | Sequence[Tensor]


class Advance(NamedTuple):
    """The time that a solve has reached, its state there, and the outputs on the way.

    With stopping, `when` has each member's time of stopping so far, in the solver's time, or infinity.
    """

    t: float
    state: State
    outputs: Outputs
    when: Tensor | None = None


class Tier(Protocol):
    def looks_ahead(self, state: State) -> bool:
        """Whether steps that may be thrown away are cheap, and harmless."""

    def most_events(self, stretch: int, low_memory: bool) -> int:
        """How long a segment may be. `stretch` is the distance between checkpoints that takes the least memory."""

    def advance(self, state: State, segment: Segment, initial: bool, low_memory: bool) -> tuple[State, Outputs]:
        """The state after a segment, and its outputs, after the state before it if `initial`."""
