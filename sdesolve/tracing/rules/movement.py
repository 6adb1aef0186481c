"""Operations that only move numbers about.

Most run as they are, on small tensors of labels. The labels show where each number goes, and whether it stays with
its member.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from sdekernels import const, gather, widen

from ..symbols import Context, Shape, Symbol, Unfusable, coupled, own_shape
from .table import rule

_STAND_INS = 3
"""How many members the labels have."""


def _relabel(
    context: Context, operation: Callable[..., Any], operands: Sequence[Symbol], shapes: Sequence[Shape] = ()
) -> list[Symbol]:
    """Run `operation` on the operands' labels. Label 0 is a zero that the operation itself filled in."""
    count = min(context.members, _STAND_INS)
    real = any(x.node.real for x in operands)
    nodes = [context.real(x.node) if real else x.node for x in operands]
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
    results, shapes = results if isinstance(results, tuple | list) else [results], shapes or context.results
    if len(results) != len(shapes):
        raise coupled()
    batched = any(x.axis is not None for x in operands)
    symbols = []
    for result, shape in zip(results, shapes, strict=True):
        ids, axis = result.numpy() // count, _member_axis(result.numpy(), shape, context.members) if batched else None
        own_shape(shape, axis)
        symbols.append(
            Symbol(gather(nodes, (ids if axis is None else ids.take(0, axis)).ravel().tolist()), shape, axis)
        )
    return symbols


def _member_axis(labels: np.ndarray, shape: Shape, members: int) -> int:
    count = min(members, _STAND_INS)
    for axis, length in enumerate(shape):
        if length == members and labels.shape == (*shape[:axis], count, *shape[axis + 1 :]):
            rows = np.moveaxis(labels, axis, 0)
            if all((row == np.where(rows[0], rows[0] // count * count + n, 0)).all() for n, row in enumerate(rows)):
                return axis
    raise coupled()


def _moves(name: str, operation: Callable[..., Any]) -> None:
    @rule(name)
    def translate(context: Context, x: Symbol, *args: Any, **kwargs: Any) -> list[Symbol]:
        if name in ("roll", "tril", "triu") and x.axis is not None:  # three members can hide what these do to many
            dims = kwargs.get("dims", args[1] if len(args) > 1 else None) if name == "roll" else (-1, -2)
            if dims is None or x.axis in np.mod(dims, len(x.shape)).ravel():
                raise coupled()
        return _relabel(context, lambda labels: operation(labels, *args, **kwargs), [x])


_METHODS = "split split_with_sizes chunk tensor_split unbind select narrow index_select unsqueeze squeeze transpose t"
_METHODS += " swapaxes swapdims permute movedim moveaxis flip roll diag_embed diagonal tril triu repeat_interleave"
for _name in _METHODS.split():
    _moves(_name, getattr(torch.Tensor, _name))
_moves("getitem", torch.Tensor.__getitem__)
_moves("T", lambda x: x.permute(*reversed(range(x.dim()))))
_moves("mT", lambda x: x.mT)


@rule("pad", literal=("value", 3), special=lambda value: value == 0)
def _pad(context: Context, x: Symbol, pad: Sequence[int], mode: str = "constant", value: Any = None) -> list[Symbol]:
    if value not in (None, 0):
        raise Unfusable("padding with a constant other than zero has no fused form")
    return _relabel(context, lambda labels: torch.nn.functional.pad(labels.double(), pad, mode).long(), [x])


def _joins(name: str) -> None:
    @rule(name)
    def translate(context: Context, tensors: Sequence[Any], *args: Any, **kwargs: Any) -> list[Symbol]:
        axes = [x.axis for x in tensors if getattr(x, "axis", None) is not None]
        operands = [context.symbol(x, axes[0] if axes else context.leading(x.shape)) for x in tensors]
        return _relabel(context, lambda *labels: getattr(torch, name)(labels, *args, **kwargs), operands)


for _name in ("cat", "concat", "concatenate", "stack", "hstack", "column_stack"):
    _joins(_name)


@rule("setitem", numbers=(2,))
def _assign(context: Context, x: Any, index: Any, value: Any) -> list[Symbol]:
    x = x if isinstance(x, Symbol) else context.symbol(x, context.leading(x.shape))
    shape = tuple(torch.empty((), device="cpu").expand(x.shape)[index].shape)
    (place,) = _relabel(context, lambda labels: labels[index], [x], [shape])
    new = Symbol(widen(context.broadcast(value, shape, place.axis), place.node.width), shape, place.axis)
    if x.axis is None and getattr(value, "axis", None) is not None:
        raise coupled()

    def assign(labels: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        labels[index] = update
        return labels

    return _relabel(context, assign, [x, new])


@rule("view reshape flatten unflatten ravel view_as reshape_as")
def _reshape(context: Context, x: Any, *args: Any, **kwargs: Any) -> Symbol:
    """The sizes in the call may include the batch's, so this goes by the shape that came out."""
    (shape,) = context.results
    if any(isinstance(arg, torch.dtype) for arg in args):
        raise Unfusable("viewing as another dtype has no fused form")
    x = x if isinstance(x, Symbol) else context.symbol(x, context.leading(x.shape))
    if x.axis is None:
        return Symbol(x.node, shape, None)
    for axis, length in enumerate(shape):
        if length == context.members and math.prod(shape[:axis]) == math.prod(x.shape[: x.axis]):
            return Symbol(x.node, shape, axis)
    raise coupled()


@rule("expand expand_as broadcast_to")
def _expand(context: Context, x: Any, *args: Any, **kwargs: Any) -> Symbol:
    (shape,) = context.results
    axis = getattr(x, "axis", None)
    axis = context.leading(shape) if axis is None else axis + len(shape) - len(x.shape)
    return Symbol(widen(context.broadcast(x, shape, axis), math.prod(own_shape(shape, axis))), shape, axis)


rule("full")(lambda context, size, fill_value, **options: _expand(context, fill_value))
rule("new_full")(lambda context, like, size, fill_value, **options: _expand(context, fill_value))


@rule("repeat tile")
def _repeat(context: Context, x: Symbol, *args: Any, **kwargs: Any) -> Symbol:
    (shape,) = context.results
    while len(x.shape) < len(shape):
        x = x.unsqueeze(0)
    axis = context.leading(shape) if x.axis is None and x.shape[:1] == (1,) else x.axis
    if x.axis is not None and shape[x.axis] != context.members:
        raise coupled()
    return Symbol(x.take(np.tile(x.ids, np.floor_divide(own_shape(shape, axis), x.ids.shape))), shape, axis)
