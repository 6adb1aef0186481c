"""The derivative of one step of a trajectory, and what it needs kept of the forward pass."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.derivatives import cotangent_of, named, vjp
from ..ir.graph import Node, ordered, slot

_WIDEST_KEPT = 4096
"""Wider values, such as pairwise terms, cost more to write and read back than to compute again."""


class Adjoint:
    """cotangent' = (d step / d state)^T cotangent, and likewise for the inputs named in `gradients`.

    All is in terms of the slot "cotangent" and of `kept`: the forward values that go on the tape. An input that each
    member has a row of, listed in `own` with its width, gets one cotangent. For the others, see `Pullback`.
    With a `jump` after the step, `jump` is its adjoint, and the step's result is kept, to take the jumps again from.
    """

    def __init__(self, step: Node, own: dict[str, int], gradients: Sequence[str], jump: Node | None = None) -> None:
        pullback = vjp([step], [slot("cotangent", 0, step.dtype, step.width)], named("state", *gradients))

        def whole(name: str, width: int) -> Node:
            return cotangent_of(slot(name, 0, step.dtype, width), pullback.leaves)

        self.state = whole("state", step.width)
        self.own = {name: whole(name, width) for name, width in own.items() if name in gradients}
        self.shared = {leaf: x for leaf, x in pullback.leaves.items() if not named("state", *own)(leaf)}
        self.outers = pullback.outers
        self.scatters = pullback.scatters
        factors = [x for _, *pair in self.outers + self.scatters for x in pair]
        self.roots = [self.state, *self.own.values(), *self.shared.values(), *factors]
        self.kept = _kept(step, self.roots)
        self.jump = None if jump is None else Adjoint(jump, own, gradients)
        if jump is not None and step not in self.kept:
            self.kept.append(step)
        self.tape = sum(x.width for x in self.kept)

    @property
    def reaches_shared(self) -> bool:
        """Whether anything is added to the gradient of "shared"."""
        leaves = [*self.shared, *(leaf for leaf, _, _ in self.outers + self.scatters)]
        return any(map(named("shared"), leaves)) or (self.jump is not None and self.jump.reaches_shared)


def _kept(step: Node, roots: Sequence[Node]) -> list[Node]:
    """The values of the forward pass that `roots` read, and that change with the state or the noise."""
    moving: set[Node] = set()
    for node in ordered([step, *roots]):
        source = node.op == "slot" and node.attr[0].startswith(("state", "noise", "chances"))
        if source or any(arg in moving for arg in node.args):
            moving.add(node)
    forward = set(ordered([step]))
    stored = {x for x in moving if x.op == "slot"}
    stored |= {x for x in moving & forward if x.real and x.op != "gather" and x.width <= _WIDEST_KEPT}
    reached = [*roots, *(arg for node in ordered(roots, stored) for arg in node.args)]
    return list(dict.fromkeys(x for x in reached if x in stored))
