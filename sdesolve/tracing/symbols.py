"""Tensors as one member's graph node, and the few ways in which the rules combine them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from sdekernels import Node, const, gather, iota, reduce, slot, widen

MAX_WIDTH = 1 << 16
"""Most numbers in one member's share of a tensor."""

Shape = tuple[int, ...]


class Unfusable(Exception):
    """A per-member kernel cannot do exactly what the function does. The message completes "because ...".

    It may have several such reasons as its arguments. From `translate`, `obstacles` has every call that is refused:
    its place on the tape, and the reason.
    """

    obstacles: Sequence[tuple[int, str]] = ()

    def __str__(self) -> str:
        return ", and because ".join(self.args)


def coupled() -> Unfusable:
    return Unfusable("it couples the members of the batch, or treats them differently; keep to a member's own axes")


@dataclass(frozen=True)
class Symbol:
    """A tensor with its members along `axis`, or the same for all. `node` is one member's share, row-major.

    After `y.view(-1, 2)` and the like, each member has several consecutive places along `axis`.
    """

    node: Node
    shape: Shape
    axis: int | None

    @property
    def ids(self) -> np.ndarray:
        """The component of `node` at each position."""
        return np.arange(self.node.width).reshape([-1 if n == self.axis else x for n, x in enumerate(self.shape)])

    def take(self, ids: np.ndarray) -> Node:
        return gather([self.node], ids.ravel().tolist())

    def narrow(self, dim: int, start: int, stop: int) -> Symbol:
        """A slice along one of the member's own axes."""
        dim %= len(self.shape)
        if dim == self.axis:
            raise coupled()
        shape = (*self.shape[:dim], stop - start, *self.shape[dim + 1 :])
        return Symbol(self.take(self.ids.take(range(start, stop), dim)), shape, self.axis)

    def permute(self, order: Sequence[int]) -> Symbol:
        axis = None if self.axis is None else list(order).index(self.axis)
        return Symbol(self.take(self.ids.transpose(order)), tuple(self.shape[n] for n in order), axis)

    def unsqueeze(self, dim: int) -> Symbol:
        dim %= len(self.shape) + 1
        axis = None if self.axis is None else self.axis + (dim <= self.axis)
        return Symbol(self.node, (*self.shape[:dim], 1, *self.shape[dim:]), axis)


@dataclass(frozen=True)
class Constant:
    """A tensor that does not depend on y: an input of the kernel, with one value for each step if it is `timed`.

    Only its use shows whether one of its axes runs over the members.
    """

    number: int
    shape: Shape
    repeated: tuple[bool, ...]  # axes of stride zero
    dtype: torch.dtype
    timed: bool = False


class Signature(NamedTuple):
    """The function that a rule stands in for, and the shape and dtype of each tensor that it returned."""

    func: Any
    shapes: Sequence[Shape]
    dtypes: Sequence[torch.dtype]


@dataclass
class Context:
    """What the translation of one SDE shares, and where it puts each constant tensor in the kernel's inputs.

    With `guess`, a leading axis as long as the batch is taken for the member axis where nothing else says which is.
    A wrong guess makes a later rule refuse; it cannot give a wrong result.

    Integers are held in the state's dtype, and `checks` make sure that they are small enough to be exact there.
    """

    members: int
    dtype: str
    guess: bool
    inputs: dict[str, dict[tuple[Constant, int | None], Node]] = field(
        default_factory=lambda: {"shared": {}, "own": {}, "timed": {}}
    )
    call: Signature = field(default=Signature(None, (), ()))
    checks: list[Node] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        """That of the current call's one result."""
        (shape,) = self.call.shapes
        return shape

    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.float32 if self.dtype == "f32" else torch.float64

    @property
    def largest_integer(self) -> int:
        """Half of what is exact, so that a sum with an integer that was rounded lies beyond it too."""
        return round(1 / torch.finfo(self.torch_dtype).eps)

    def own_shape(self, shape: Sequence[int], axis: int | None) -> Shape:
        """One member's share of a shape."""
        own = self._share(shape, axis)
        if not 0 < math.prod(own) <= MAX_WIDTH:
            raise Unfusable(f"a tensor of shape {tuple(shape)} is empty, or has over {MAX_WIDTH:,} numbers a member")
        return own

    def _share(self, shape: Sequence[int], axis: int | None) -> Shape:
        if axis is None or shape[axis] == 1:
            return tuple(shape)
        if shape[axis] % self.members:
            raise coupled()
        return *shape[:axis], shape[axis] // self.members, *shape[axis + 1 :]

    def leading(self, shape: Sequence[int]) -> int | None:
        return 0 if self.guess and self.members > 1 and tuple(shape[:1]) == (self.members,) else None

    def check(self, condition: Node) -> None:
        """Where a component of `condition` is false the kernel's run is void, and torch takes those steps."""
        self.checks.append(condition if condition.width == 1 else reduce("sum", self.real(~condition)).eq(0))

    def stored(self, x: Constant, axis: int | None) -> tuple[Node, Shape]:
        """The slot that holds a constant without its repeats, and one member's share of its shape there."""
        shape = self._share([1 if skip else length for length, skip in zip(x.shape, x.repeated, strict=True)], axis)
        if axis is not None and (x.shape[axis] == 1 or x.repeated[axis]):
            axis = None
        name = "shared" if axis is None else "own"
        placed = self.inputs["timed" if x.timed else name]
        if (x, axis) not in placed:
            place = (f"timed{len(placed)}", 0) if x.timed else (name, sum(node.width for node in placed.values()))
            placed[x, axis] = slot(*place, self.dtype, math.prod(shape))
        return placed[x, axis], shape

    def in_memory(self, node: Node) -> bool:
        """Whether a node is a stored constant that all members share."""
        stored = self.inputs["shared"] | self.inputs["timed"]
        return any(node is other and axis is None for (_, axis), other in stored.items())

    def integers(self, numbers: np.ndarray) -> Node:
        """Small whole numbers, none of them negative, that are the same for all members."""
        if not numbers.any():
            return widen(const(0, self.dtype), numbers.size)
        return self.real(gather([iota(int(numbers.max()) + 1, "i32")], numbers.ravel().tolist()))

    def guessed(self, x: Any) -> Symbol:
        """An operand as a symbol, where no other operand says which axis runs over the members."""
        return x if isinstance(x, Symbol) else self.symbol(x, self.leading(getattr(x, "shape", ())))

    def symbol(self, x: Any, axis: int | None = None) -> Symbol:
        """Any operand as a symbol. If it has no member axis yet, it gets `axis`."""
        if isinstance(x, Constant):
            own = self.own_shape(x.shape, axis)
            node, shape = self.stored(x, axis)
            node = gather([node], np.broadcast_to(np.arange(node.width).reshape(shape), own).ravel().tolist())
            return Symbol(node.ne(0) if x.dtype == torch.bool else node, x.shape, axis)
        if isinstance(x, Node):
            return Symbol(x, (), None)
        if not isinstance(x, Symbol):
            return Symbol(const(x, "bool" if isinstance(x, bool) else self.dtype), (), None)
        if axis is None or x.axis == axis:
            return x
        if x.axis is not None or len({x.take(row) for row in np.moveaxis(x.ids, axis, 0)}) > 1:
            raise coupled()
        return Symbol(x.take(x.ids.take(range(self._share(x.shape, axis)[axis]), axis)), x.shape, axis)

    def broadcast(self, x: Any, shape: Sequence[int], axis: int | None) -> Node:
        """An operand's node, for a result of this shape. It has the result's width, or width one."""
        missing = len(shape) - len(getattr(x, "shape", ()))
        inner = axis - missing if axis is not None and axis >= missing else None
        if inner is None and getattr(x, "axis", None) is not None:
            raise coupled()
        x = self.symbol(x, inner)
        return x.node if x.node.width == 1 else x.take(np.broadcast_to(x.ids, self.own_shape(shape, axis)))

    def spread(self, x: Any, shape: Sequence[int], axis: int | None) -> Symbol:
        """An operand, broadcast to a shape."""
        return Symbol(widen(self.broadcast(x, shape, axis), math.prod(self.own_shape(shape, axis))), tuple(shape), axis)

    def map(self, function: Callable[..., Node], *operands: Any) -> Symbol:
        """Apply a pointwise function of nodes, with torch's broadcasting."""
        shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
        axes = [x.axis + len(shape) - len(x.shape) for x in operands if getattr(x, "axis", None) is not None]
        axis = axes[0] if axes else self.leading(shape)
        node = function(*(self.broadcast(x, shape, axis) for x in operands))
        return Symbol(widen(node, math.prod(self.own_shape(shape, axis))), shape, axis)

    def real(self, node: Node) -> Node:
        return node.to(self.dtype)

    def fold(
        self, x: Symbol, dims: int | Iterable[int] | None, keepdim: bool, combine: Callable[[Node, int], Node]
    ) -> Symbol:
        """Reduce over axes. `combine(terms, count)` reduces each of `count` runs of consecutive components."""
        gone = reduced_axes(x, dims)
        if x.axis in gone:
            raise coupled()
        left = [n for n in range(len(x.shape)) if n not in gone]
        count = x.node.width // math.prod(x.shape[n] for n in gone)
        node = combine(x.take(x.ids.transpose(left + gone)), count)
        if keepdim:
            return Symbol(node, tuple(1 if n in gone else length for n, length in enumerate(x.shape)), x.axis)
        return Symbol(node, tuple(x.shape[n] for n in left), None if x.axis is None else left.index(x.axis))


def reduced_axes(x: Symbol, dims: int | Iterable[int] | None) -> list[int]:
    """The axes that a reduction's `dim` names. None, or an empty list, names them all."""
    rank = len(x.shape)
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({dim % rank for dim in listed}) if rank else []


def operands(arguments: Any) -> Iterator[Any]:
    """The items of some arguments, however they are nested."""
    if type(arguments) in (tuple, list, dict):
        for item in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from operands(item)
    else:
        yield arguments


def converted(arguments: Any, convert: Callable[[Any], Any]) -> Any:
    """Nested arguments, with each item passed through `convert`."""
    if type(arguments) is dict:
        return {key: converted(item, convert) for key, item in arguments.items()}
    if type(arguments) in (tuple, list):
        return tuple(converted(item, convert) for item in arguments)
    return convert(arguments)
