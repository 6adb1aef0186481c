"""The jumps that follow a step: a loop that runs until no lane of the tile has one left."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..ir.graph import Node, all_checks, any_lane, const, where
from ..ir.program import Program
from .events import Event
from .layout import MemberTile

MOST_JUMPS = 1 << 14
"""Passes of the loop, after which it ends whatever is left."""

_SPARE_PART, _STREAMS_APART = 3, 8


def step_chances(width: int) -> int:
    """The stream of a step's chances, counted from that of its increments, which are `width` wide.

    Chances take the last two words of a Philox block. Up to two normals leave those unused, and then they are free.
    """
    return 0 if width <= 2 else _SPARE_PART


def jump_streams(number: Any, width: int) -> tuple[Any, Any]:
    """The streams of the `width` normals of a step's jump with this number, and of its chances."""
    normals = (number * 2 + 1) * _STREAMS_APART + _SPARE_PART
    return normals, normals if width <= 2 else normals + _STREAMS_APART


class Jump(NamedTuple):
    """state <- `step`, for as long as `pending` holds. Where it does not, `step` must change nothing.

    Both are graphs over a trajectory's slots. In place of its noise, `step` reads "sizes", which are `width` normals,
    and "chances", both new for each jump.
    """

    step: Node
    pending: Node
    width: int

    @property
    def passes(self) -> Node | None:
        return all_checks(self.step)


@dataclass(frozen=True)
class JumpLoop:
    """Builds the jumps of one event. `bound(roots, **slots)` puts that event's values into graphs."""

    jump: Jump
    program: Program
    tile: MemberTile
    event: Event
    bound: Callable[..., list[Node]]

    def at(self, number: Node, roots: Sequence[Node], **slots: Node) -> list[Node]:
        """`roots`, with the noise of one jump."""
        event, width, dtype = self.event, self.jump.width, self.jump.step.dtype
        normals, chances = jump_streams(number, width)
        slots["sizes"] = self.tile.normals(event.step, event.stream + normals, width, dtype)
        slots["chances"] = self.tile.chances(event.step, event.stream + chances, dtype)
        return self.bound(roots, **slots)

    def _any_pending(self, state: Node) -> Node:
        return any_lane(self.bound([self.jump.pending], state=state)[0])

    def run(self, state: Node, *failed: Node, most: Node | int = MOST_JUMPS) -> list[Node]:
        """The number of passes taken, and the state after them. `failed` becomes 1 where a check does."""
        passes = self.jump.passes
        checks = [passes] if failed and passes is not None else []

        def take(number: Node, _going: Node, _count: Node, state: Node, *failed: Node) -> list[Node]:
            result, *passed = self.at(number, [self.jump.step, *checks], state=state)
            self.program.let(result, *passed)
            if passed:
                failed = (where(passed[0], failed[0], 1),)
            return [self._any_pending(result), number + 1, result, *failed]

        return self.program.loop_while(most, take, self._any_pending(state), const(0, "i64"), state, *failed)[1:]
