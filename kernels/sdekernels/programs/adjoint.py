"""The derivative of one step of a trajectory, and what it needs kept of the forward pass."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.derivatives import cotangent_of, named, vjp
from ..ir.graph import Node, dependents, first_reached, ordered, slot
from ..ir.program import planes_for

_WIDEST_KEPT = 4096
"""Wider values, such as pairwise terms, cost more to write and read back than to compute again."""


class Adjoint:
    """cotangent' = (d step / d state)^T cotangent, and likewise for the inputs named in `gradients`.

    All is in terms of the slot "cotangent" and of `kept`: the forward values that go on the tape. An input that each
    member has a row of, listed in `own` with its width, gets one cotangent. For the others, see `Pullback`.
    With a `jump` after the step, `jump` is its adjoint, and the step's result is kept, to take the jumps again from.
    With an `opening` before it, `opening` is its adjoint, and `opened` the cotangent that this takes.
    """

    def __init__(
        self,
        step: Node,
        width: int,
        own: dict[str, int],
        gradients: Sequence[str],
        jump: Node | None = None,
        opening: Node | None = None,
    ) -> None:
        cotangent = slot("cotangent", 0, step.dtype, step.width)
        pullback = vjp([step], [cotangent], named("state", "opening", *gradients))

        def whole(name: str, width: int) -> Node:
            return cotangent_of(slot(name, 0, step.dtype, width), pullback.leaves)

        self.state = whole("state", width)
        self.opened = [] if opening is None else [whole("opening", opening.width)]
        self.own = {name: whole(name, width) for name, width in own.items() if name in gradients}
        self.shared = {leaf: x for leaf, x in pullback.leaves.items() if not named("state", "opening", *own)(leaf)}
        self.outers = pullback.outers
        self.scatters = pullback.scatters
        factors = [x for _, *pair in self.outers + self.scatters for x in pair]
        self.roots = [self.state, *self.opened, *self.own.values(), *self.shared.values(), *factors]
        self.kept = _kept(step, self.roots)
        self.jump = None if jump is None else Adjoint(jump, width, own, gradients)
        self.opening = None if opening is None else Adjoint(opening, width, own, gradients)
        if jump is not None and step not in self.kept:
            self.kept.append(step)
        self.tape: int = sum(planes_for(x.width) for x in self.kept) + (self.opening.tape if self.opening else 0)

    @property
    def reaches_shared(self) -> bool:
        """Whether anything is added to the gradient of "shared"."""
        leaves = [*self.shared, *(leaf for leaf, _, _ in self.outers + self.scatters)]
        return any(map(named("shared"), leaves)) or any(x and x.reaches_shared for x in (self.jump, self.opening))

    @property
    def summed(self) -> dict[Node, Node]:
        """The slots whose gradients can be carried through the loop as sums, each with its root."""
        own = {slot("own", 0, root.dtype, root.width): root for name, root in self.own.items() if name == "own"}
        return own | {leaf: root for leaf, root in self.shared.items() if named("shared")(leaf)}


def _kept(step: Node, roots: Sequence[Node]) -> list[Node]:
    """The values of the forward pass that `roots` read, and that change with the state or the noise."""
    moving = dependents([step, *roots], lambda leaf: leaf.attr[0].startswith(("state", "noise", "chances", "opening")))
    forward = set(ordered([step]))
    stored = {x for x in moving if x.op == "slot"}
    stored |= {x for x in moving & forward if x.real and x.op != "gather" and x.width <= _WIDEST_KEPT}
    return first_reached(roots, stored)
