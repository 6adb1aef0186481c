"""Operations that only move numbers about.

Most run as they are, on small tensors of labels. The labels show where each number goes, and whether it stays with
its member.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sdekernels import components, const, gather, iota

from ..symbols import Context, Shape, Symbol, Unfusable, coupled, reduced_axes
from .table import rule

_STAND_INS = 3
"""How many members the labels have."""


def relabel(
    context: Context, operation: Callable[..., Any], operands: Sequence[Symbol], shapes: Sequence[Shape] = ()
) -> list[Symbol]:
    """Run `operation` on the operands' labels. Label 0 is a zero that the operation itself filled in."""
    count = min(context.members, _STAND_INS)
    nodes = [x.node for x in operands]
    if len({node.dtype for node in nodes}) > 1:
        nodes = [context.real(node) for node in nodes]
    nodes.insert(0, const(0, nodes[0].dtype))
    labels = []
    for n, x in enumerate(operands, 1):
        ids = (x.ids + sum(node.width for node in nodes[:n])) * count
        stacked = ids if x.axis is None else np.concatenate([ids + member for member in range(count)], x.axis)
        labels.append(torch.tensor(stacked, device="cpu"))
    try:
        results = operation(*labels)
    except (IndexError, RuntimeError):  # it ran on the real tensors, so it depends on the number of members
        raise coupled() from None
    results, shapes = results if isinstance(results, tuple | list) else [results], shapes or context.call.shapes
    if len(results) != len(shapes):
        raise coupled()
    batched = any(x.axis is not None for x in operands)
    symbols = []
    for result, shape in zip(results, shapes, strict=True):
        axis = _member_axis(result.numpy(), shape, context.members) if batched else None
        ids = (result.numpy() if axis is None else np.split(result.numpy(), count, axis)[0]) // count
        if ids.shape != context.own_shape(shape, axis):
            raise coupled()
        symbols.append(Symbol(gather(nodes, ids.ravel().tolist()), shape, axis))
    return symbols


def _member_axis(labels: np.ndarray, shape: Shape, members: int) -> int:
    count = min(members, _STAND_INS)
    for axis, length in enumerate(shape):
        each, left = divmod(length, members)
        if not left and labels.shape == (*shape[:axis], count * each, *shape[axis + 1 :]):
            rows = np.split(labels, count, axis)
            if all((row == np.where(rows[0], rows[0] // count * count + n, 0)).all() for n, row in enumerate(rows)):
                return axis
    raise coupled()


def moved(context: Context, x: Any, *args: Any, **kwargs: Any) -> list[Symbol]:
    """The current call, on labels."""
    return relabel(context, lambda labels: context.call.func(labels, *args, **kwargs), [context.guessed(x)])


rule("split unsafe_split split_with_sizes chunk tensor_split unbind select slice narrow unsqueeze squeeze")(moved)
rule("transpose t T mT swapaxes swapdims permute movedim moveaxis flip diag_embed diagonal repeat_interleave")(moved)


@rule("roll")
def _roll(context: Context, x: Symbol, shifts: Any, dims: Any = None) -> list[Symbol]:
    if x.axis in reduced_axes(x, dims):  # three members can hide what this does to many
        raise coupled()
    return moved(context, x, shifts, dims or ())


@rule("tril triu")
def _triangle(context: Context, x: Symbol, diagonal: int = 0) -> list[Symbol]:
    if x.axis in reduced_axes(x, (-1, -2)):  # likewise
        raise Unfusable("it couples the members of the batch, by taking a triangle of them")
    return moved(context, x, diagonal)


@rule("pad", literal=("value", 3), special=lambda value: value == 0)
def _pad(context: Context, x: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> list[Symbol]:
    if value not in (None, 0):
        raise Unfusable("padding with a constant other than zero has no fused form")
    return relabel(
        context, lambda labels: torch.nn.functional.pad(labels.double(), pad, mode).long(), [context.guessed(x)]
    )


@rule("cat concat concatenate stack")
def _join(context: Context, tensors: Sequence[Any], *args: Any, **kwargs: Any) -> list[Symbol]:
    axes = [x.axis for x in tensors if getattr(x, "axis", None) is not None]
    parts = [context.symbol(x, axes[0] if axes else context.leading(x.shape)) for x in tensors]
    return relabel(context, lambda *labels: context.call.func(labels, *args, **kwargs), parts)


def part(context: Context, x: Symbol, index: Any) -> Symbol:
    """x[index], for an index that is the same on every call."""
    shape = tuple(torch.empty((), device="cpu").expand(x.shape)[index].shape)
    return relabel(context, lambda labels: labels[index], [x], [shape])[0]


def assigned(context: Context, x: Symbol, index: Any, value: Any) -> Symbol:
    """x after x[index] = value, for an index that is the same on every call."""
    place = part(context, replace(x, node=iota(x.node.width, "i32")), index)
    if len(set(components(place.node))) < place.node.width:
        raise Unfusable("it assigns to one place twice")
    if x.axis is None and getattr(value, "axis", None) is not None:
        raise coupled()

    def assign(labels: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        labels[index] = update
        return labels

    return relabel(context, assign, [x, context.spread(value, place.shape, place.axis)], [x.shape])[0]


def places(shape: Shape, layout: Any) -> np.ndarray:
    """Where a tensor's elements lie in its storage. `layout` is its strides and its offset."""
    strides, offset = layout
    return offset + np.tensordot(np.array(strides, int), np.indices(shape), 1).ravel()


@rule("overlay")
def _overlay(context: Context, x: Any, layout: tuple[Shape, int], written: Any, other: tuple[Shape, int]) -> Symbol:
    """x after a view of the same memory was written to. Each layout is the strides and the offset in that memory."""
    written = context.guessed(written)
    stride = None if written.axis is None else other[0][written.axis]
    axes = [n for n, length in enumerate(x.shape) if (length, layout[0][n]) == (context.members, stride)]
    x = context.symbol(x, axes[0] if axes else None)
    if written.axis is not None and not (stride and axes and written.shape[written.axis] == context.members):
        raise coupled()
    if written.axis is None and x.axis is not None:
        raise coupled()
    mine, theirs = places(x.ids.shape, layout), places(written.ids.shape, other)
    if stride:
        rows, columns = np.divmod(np.union1d(mine, theirs), stride)
        order = np.lexsort((rows, columns))
        if ((np.diff(columns[order]) == 0) & (np.diff(rows[order]) < context.members)).any():
            raise coupled()  # one member's share of a view overlaps another's
    sources = {place: x.node.width + k for k, place in enumerate(theirs.tolist())}
    indices = [sources.get(place, k) for k, place in enumerate(mine.tolist())]
    return replace(x, node=gather([context.real(x.node), context.real(written.node)], indices))


@rule("view unsafe_view reshape flatten unflatten ravel view_as reshape_as")
def _reshape(context: Context, x: Any, *args: Any, **kwargs: Any) -> Symbol:
    """The sizes in the call may include the batch's, so this goes by the shape that came out."""
    shape = context.shape
    if any(isinstance(arg, torch.dtype) for arg in args):
        raise Unfusable("viewing as another dtype has no fused form")
    x = context.guessed(x)
    if x.axis is None:
        return Symbol(x.node, shape, None)
    for axis, length in enumerate(shape):
        if length % context.members == 0 and math.prod(shape[:axis]) == math.prod(x.shape[: x.axis]):
            return Symbol(x.node, shape, axis)
    raise coupled()


@rule("expand expand_as broadcast_to")
def _expand(context: Context, x: Any, *args: Any, **kwargs: Any) -> Symbol:
    shape, axis = context.shape, getattr(x, "axis", None)
    return context.spread(x, shape, context.leading(shape) if axis is None else axis + len(shape) - len(x.shape))


rule("full")(lambda context, size, fill_value, **options: _expand(context, fill_value))
rule("new_full")(lambda context, like, size, fill_value, **options: _expand(context, fill_value))
rule("scalar_tensor")(_expand)
rule("zeros empty new_zeros new_empty")(lambda context, *args, **options: _expand(context, 0))
rule("ones new_ones")(lambda context, *args, **options: _expand(context, 1))


@rule("repeat tile")
def _repeat(context: Context, x: Any, *args: Any, **kwargs: Any) -> Symbol:
    shape, x = context.shape, context.guessed(x)
    while len(x.shape) < len(shape):
        x = x.unsqueeze(0)
    axis = context.leading(shape) if x.axis is None and x.shape[:1] == (1,) else x.axis
    if x.axis is not None and shape[x.axis] != context.members:
        raise coupled()
    return Symbol(x.take(np.tile(x.ids, np.floor_divide(context.own_shape(shape, axis), x.ids.shape))), shape, axis)
