"""Reading a tensor at places that depend on t or y.

A table that all members share is read from memory. From any other, the place is chosen among all that it could be.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from sdekernels import Node, apply, fetch, gather, sums, where

from ..symbols import Constant, Context, Shape, Symbol, Unfusable, coupled
from .movement import moved
from .reductions import total
from .table import rule

_FEW_BOUNDARIES = 128
"""Comparing with this many is quicker than a bisection, each pass of which waits for the one before."""


class Varying(NamedTuple):
    """A tensor of indices, whose last axis has `after` more axes of the result behind it."""

    indices: Symbol | Constant
    after: int = 0


Index = Varying | np.ndarray
"""Where one axis of a table is read. An array is the same on every call, and broadcasts against the result."""


def along(numbers: Any, after: int) -> np.ndarray:
    """Fixed indices, with so many more axes of the result behind them."""
    array = np.asarray(numbers)
    return array.reshape((*array.shape, *[1] * after))


def _member_axis(context: Context, table: Any, indices: Sequence[Index], shape: Shape) -> int | None:
    for index in indices:
        if isinstance(index, Varying) and isinstance(index.indices, Symbol) and index.indices.axis is not None:
            return index.indices.axis + len(shape) - index.after - len(index.indices.shape)
    if getattr(table, "axis", None) is None:
        return context.leading(shape)
    index = indices[table.axis]
    if isinstance(index, Varying) or context.members not in index.shape:
        raise coupled()
    return index.shape.index(context.members) + len(shape) - index.ndim


def _follows_members(index: np.ndarray, shape: Shape, axis: int | None) -> bool:
    """Whether each member reads its own row. Otherwise all must read the same places."""
    inner = -1 if axis is None else axis - len(shape) + index.ndim
    if inner < 0 or index.shape[inner] == 1:
        return False
    if (index != along(range(index.shape[inner]), index.ndim - inner - 1)).any():
        raise coupled()
    return True


def _aligned(context: Context, index: Varying, shape: Shape, axis: int | None) -> Symbol:
    """Indices as a symbol with all the axes of the result."""
    rank = len(index.indices.shape)
    before = len(shape) - index.after - rank
    inner = axis - before if axis is not None and before <= axis < before + rank else None
    symbol = context.symbol(index.indices, inner)
    if not symbol.node.real or getattr(index.indices, "dtype", None) == torch.uint8:
        raise Unfusable("a mask has a fused form only as the one tensor in an index; use torch.where")
    place = None if symbol.axis is None else symbol.axis + before
    return Symbol(symbol.node, (*[1] * before, *symbol.shape, *[1] * index.after), place)


def _within(context: Context, index: Symbol, length: int, wraps: bool) -> Symbol:
    """Indices that are checked as torch checks them. If they may count from the end, those are turned round."""
    context.check((index.node >= (-length if wraps else 0)) & (index.node < length))
    return context.map(lambda k: where(k < 0, k + length, k), index) if wraps else index


def look_up(context: Context, table: Any, indices: Sequence[Index], shape: Shape, wraps: bool | None) -> Symbol:
    """result[p] = table[indices[0][p], indices[1][p], ...]. If `wraps` is None, all are known to be in range."""
    axis = _member_axis(context, table, indices, shape)
    fixed = {dim: index for dim, index in enumerate(indices) if isinstance(index, np.ndarray)}
    own = [dim for dim, index in fixed.items() if _follows_members(index, shape, axis)]
    member_dim = own[0] if own else None
    if own[1:] or (own and table.shape[own[0]] != context.members):
        raise coupled()
    if isinstance(table, Constant):
        node, stored = context.stored(table, member_dim)
    else:
        table = context.symbol(table, member_dim)
        node, stored = context.real(table.node), table.ids.shape
        if table.axis != member_dim:
            raise coupled()
    strides = [math.prod(stored[dim + 1 :]) if length > 1 else 0 for dim, length in enumerate(stored)]
    start = sum(index * strides[dim] for dim, index in fixed.items() if strides[dim])
    starts = np.broadcast_to(start, context.own_shape(shape, axis))
    offset, possible = context.symbol(0), np.zeros(1, int)
    for dim, index in enumerate(indices):
        if isinstance(index, Varying):
            chosen = _aligned(context, index, shape, axis)
            if wraps is not None:
                chosen = _within(context, chosen, table.shape[dim], wraps)
            offset = context.map(operator.add, offset, context.map(operator.mul, chosen, strides[dim]))
            possible = np.add.outer(possible, np.arange(stored[dim]) * strides[dim]).ravel()
    offsets = context.spread(offset, shape, axis).node
    if not context.in_memory(node):
        return Symbol(_choose(context, node, starts.ravel(), offsets, possible), shape, axis)
    if node.width > context.largest_integer:
        raise Unfusable(f"it looks up a table of more than {context.largest_integer:,} numbers")
    return Symbol(fetch(node, offsets + context.integers(starts) if starts.any() else offsets), shape, axis)


def _choose(context: Context, table: Node, starts: np.ndarray, offsets: Node, possible: np.ndarray) -> Node:
    """result[p] = table[starts[p] + offsets[p]], as a sum in which all other `possible` offsets give zero."""
    grid = context.own_shape((len(starts), len(possible)), None)
    wanted = gather([offsets], np.repeat(range(len(starts)), len(possible)).tolist())
    candidates = gather([table], np.add.outer(starts, possible).ravel().tolist())
    return sums(where(wanted.eq(context.integers(np.broadcast_to(possible, grid))), candidates, -0.0), len(starts))


def _coordinates(shape: Shape) -> list[Index]:
    """Each axis of a table is read where the result's is."""
    return [along(range(length), len(shape) - dim - 1) for dim, length in enumerate(shape)]


@rule("gather")
def _gather(context: Context, input: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Symbol:
    assert not sparse_grad
    indices = _coordinates(context.shape)
    indices[dim] = Varying(index)
    return look_up(context, input, indices, context.shape, wraps=False)


@rule("index_select")
def _index_select(context: Context, input: Any, dim: int, index: Any) -> Symbol | list[Symbol]:
    if isinstance(index, torch.Tensor):
        return moved(context, input, dim, index)
    indices = _coordinates(context.shape)
    indices[dim] = Varying(index, len(indices) - 1 - dim % len(indices))
    return look_up(context, input, indices, context.shape, wraps=False)


@rule("embedding", literal=("norm_type",))
def _embedding(context: Context, input: Any, weight: Any, **options: Any) -> Symbol:
    if context.call.func is not torch.nn.functional.embedding:
        input, weight = weight, input
    if any(options.get(name) not in (None, False) for name in ("max_norm", "scale_grad_by_freq", "sparse")):
        raise Unfusable("only a plain embedding has a fused form")
    if options.get("padding_idx") is not None:
        raise Unfusable("an embedding with a padding_idx has no fused form")
    return look_up(context, weight, [Varying(input, 1), along(range(weight.shape[1]), 0)], context.shape, wraps=False)


@rule("searchsorted", numbers=(1, "self"))
def _search(
    context: Context,
    sorted_sequence: Any,
    input: Any,
    *,
    right: bool = False,
    side: Any = None,
    out_int32: bool = False,
) -> Symbol:
    """How many boundaries each value lies beyond. NaN lies beyond all."""
    values, length = context.map(context.real, input), sorted_sequence.shape[-1]

    def beyond(boundary: Node, value: Node) -> Node:
        return ~(boundary > value if right or side == "right" else boundary >= value)

    if len(sorted_sequence.shape) == 1 and length > _FEW_BOUNDARIES:
        return _bisect(context, sorted_sequence, values, beyond)
    boundaries = context.guessed(sorted_sequence) if sorted_sequence.shape[1:] else context.symbol(sorted_sequence)
    if length > 1:  # out of order, the result depends on which of them torch looks at
        context.check(boundaries.narrow(-1, 0, length - 1).node <= boundaries.narrow(-1, 1, length).node)
    rows = boundaries.unsqueeze(-2) if boundaries.shape[1:] else boundaries
    return total(context, context.map(beyond, rows, values.unsqueeze(-1)), -1)


def _bisect(context: Context, boundaries: Any, values: Symbol, beyond: Callable[[Node, Node], Node]) -> Symbol:
    """torch's own bisection, which gives its result even for boundaries that are out of order."""
    (length,) = boundaries.shape
    low, high = context.symbol(0), context.symbol(length)
    for _ in range(length.bit_length()):
        middle = context.map(lambda a, b, _: apply("floor", (a + b) * 0.5), low, high, values)
        boundary = look_up(context, boundaries, [Varying(middle)], values.shape, wraps=None)
        onward = context.map(lambda a, b, *pair: (a < b) & beyond(*pair), low, high, boundary, values)
        low = context.map(lambda go, k, old: where(go, k + 1, old), onward, middle, low)
        high = context.map(where, onward, high, middle)
    return low


rule("bucketize", numbers=(0, "self"))(
    lambda context, input, boundaries, **options: _search(context, boundaries, input, **options)
)
