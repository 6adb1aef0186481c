"""Tensors as one member's graph node, and the few ways in which the rules combine them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sdekernels import Node, concat, const, gather, slot, widen

MAX_WIDTH = 4096
"""Most numbers in one member's share of a tensor."""

Shape = tuple[int, ...]


class Unfusable(Exception):
    """A per-member kernel cannot do exactly what the function does. The message completes "because ..."."""


def coupled() -> Unfusable:
    return Unfusable("it couples the members of the batch, or treats them differently")


def own_shape(shape: Sequence[int], axis: int | None) -> Shape:
    """One member's share of a shape."""
    own = tuple(1 if n == axis else length for n, length in enumerate(shape))
    if not 0 < math.prod(own) <= MAX_WIDTH:
        raise Unfusable(f"a tensor of shape {tuple(shape)} is empty, or has more than {MAX_WIDTH} numbers a member")
    return own


@dataclass(frozen=True)
class Symbol:
    """A tensor with its members along `axis`, or the same for all. `node` is one member's share, row-major."""

    node: Node
    shape: Shape
    axis: int | None

    @property
    def ids(self) -> np.ndarray:
        """The component of `node` at each position."""
        return np.arange(self.node.width).reshape(own_shape(self.shape, self.axis))

    def take(self, ids: np.ndarray) -> Node:
        return gather([self.node], ids.ravel().tolist())

    def permute(self, order: Sequence[int]) -> Symbol:
        axis = None if self.axis is None else list(order).index(self.axis)
        return Symbol(self.take(self.ids.transpose(order)), tuple(self.shape[n] for n in order), axis)

    def unsqueeze(self, dim: int) -> Symbol:
        dim %= len(self.shape) + 1
        axis = None if self.axis is None else self.axis + (dim <= self.axis)
        return Symbol(self.node, (*self.shape[:dim], 1, *self.shape[dim:]), axis)


@dataclass(frozen=True)
class Constant:
    """A tensor that depends on neither t nor y. Only its use shows whether one of its axes runs over the members."""

    number: int
    shape: Shape
    repeated: tuple[bool, ...]  # axes of stride zero
    boolean: bool


@dataclass
class Context:
    """What the translation of one SDE shares, and where it puts each constant tensor in the kernel's inputs.

    With `guess`, a leading axis as long as the batch is taken for the member axis where nothing else says which is.
    A wrong guess makes a later rule refuse; it cannot give a wrong result.
    """

    members: int
    dtype: str
    guess: bool
    inputs: dict[str, dict[tuple[Constant, int | None], Node]] = field(
        default_factory=lambda: {"shared": {}, "own": {}}
    )
    results: Sequence[Shape] = ()  # the true shapes that the current call returned

    def leading(self, shape: Sequence[int]) -> int | None:
        return 0 if self.guess and self.members > 1 and tuple(shape[:1]) == (self.members,) else None

    def stored(self, x: Constant, axis: int | None) -> tuple[Node, Shape]:
        """The slot that holds a constant without its repeats, and one member's share of its shape there."""
        shape = tuple(1 if skip or n == axis else x.shape[n] for n, skip in enumerate(x.repeated))
        axis = axis if axis is not None and x.shape[axis] > 1 and not x.repeated[axis] else None
        name = "shared" if axis is None else "own"
        placed = self.inputs[name]
        if (x, axis) not in placed:
            placed[x, axis] = slot(name, sum(node.width for node in placed.values()), self.dtype, math.prod(shape))
        return placed[x, axis], shape

    def symbol(self, x: Any, axis: int | None = None) -> Symbol:
        """Any operand as a symbol. If it has no member axis yet, it gets `axis`."""
        if isinstance(x, Constant):
            own = own_shape(x.shape, axis)
            node, shape = self.stored(x, axis)
            node = gather([node], np.broadcast_to(np.arange(node.width).reshape(shape), own).ravel().tolist())
            return Symbol(node.ne(0) if x.boolean else node, x.shape, axis)
        if not isinstance(x, Symbol):
            return Symbol(
                x if isinstance(x, Node) else const(x, "bool" if isinstance(x, bool) else self.dtype), (), None
            )
        if axis is None or x.axis == axis:
            return x
        if x.axis is not None or len({x.take(row) for row in np.moveaxis(x.ids, axis, 0)}) > 1:
            raise coupled()
        return Symbol(x.take(x.ids.take([0], axis)), x.shape, axis)

    def broadcast(self, x: Any, shape: Sequence[int], axis: int | None) -> Node:
        """An operand's node, for a result of this shape. It has the result's width, or width one."""
        missing = len(shape) - len(getattr(x, "shape", ()))
        inner = axis - missing if axis is not None and axis >= missing else None
        if inner is None and getattr(x, "axis", None) is not None:
            raise coupled()
        x = self.symbol(x, inner)
        return x.node if x.node.width == 1 else x.take(np.broadcast_to(x.ids, own_shape(shape, axis)))

    def map(self, function: Callable[..., Node], *operands: Any) -> Symbol:
        """Apply a pointwise function of nodes, with torch's broadcasting."""
        shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
        axes = [x.axis + len(shape) - len(x.shape) for x in operands if getattr(x, "axis", None) is not None]
        axis = axes[0] if axes else self.leading(shape)
        node = function(*(self.broadcast(x, shape, axis) for x in operands))
        return Symbol(widen(node, math.prod(own_shape(shape, axis))), shape, axis)

    def real(self, node: Node) -> Node:
        return node.to(self.dtype)

    def fold(
        self,
        x: Symbol,
        dims: int | Iterable[int] | None,
        keepdim: bool,
        whole: Callable[[Node], Node] | None,
        pair: Callable[[Node, Node], Node],
    ) -> Symbol:
        """Reduce over axes: by `whole` for each result or by `pair` across all, whichever takes fewer nodes."""
        rank = len(x.shape)
        listed = [dims] if isinstance(dims, int) else list(dims or range(rank))
        gone = sorted({dim % rank for dim in listed} if rank else ())
        if x.axis in gone:
            raise coupled()
        left = [n for n in range(rank) if n not in gone]
        groups = x.ids.transpose(left + gone).reshape(-1, math.prod(x.shape[n] for n in gone))
        if whole and len(groups) < groups.shape[1]:
            node = concat([whole(x.take(group)) for group in groups])
        else:
            node, *columns = (x.take(column) for column in groups.T)
            for column in columns:
                node = pair(node, column)
        if keepdim:
            return Symbol(node, tuple(1 if n in gone else length for n, length in enumerate(x.shape)), x.axis)
        return Symbol(node, tuple(x.shape[n] for n in left), None if x.axis is None else left.index(x.axis))
