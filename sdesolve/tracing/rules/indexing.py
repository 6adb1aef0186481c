"""`x[index]` and `x[index] = value`, for indices that are fixed, are looked up, or are a mask."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from sdekernels import Node, where

from ..symbols import Constant, Context, Symbol, Unfusable, converted, operands
from .lookups import Index, Varying, along, look_up
from .movement import assigned, moved, part
from .table import RULES, rule


@dataclass(frozen=True)
class Selected:
    """x[mask], whose length changes from call to call, held as all of x. `mask` is aligned with `whole`."""

    whole: Symbol
    mask: Symbol
    after: int  # axes behind those of the mask


def _misused() -> Unfusable:
    return Unfusable("what a mask selects can only be changed element by element and assigned back; use torch.where")


def _varies(item: Any) -> bool:
    return isinstance(item, Symbol | Constant)


def _is_mask(item: Any) -> bool:
    return item.dtype == torch.bool if isinstance(item, Constant) else isinstance(item, Symbol) and not item.node.real


def _items(index: Any, rank: int) -> list[Any]:
    """An index with its ellipsis, written or implied, spelled out."""
    items = list(index) if isinstance(index, tuple) else [index]
    if any(isinstance(item, tuple) or (isinstance(item, torch.Tensor) and item.dtype.itemsize == 1) for item in items):
        raise Unfusable("a list or a fixed mask beside an index that depends on t or y has no fused form")
    used = sum(len(item.shape) if _is_mask(item) else 1 for item in items if item is not None and item is not ...)
    place = next((n for n, item in enumerate(items) if item is ...), len(items))
    return [*items[:place], *[slice(None)] * (rank - used), *items[place + 1 :]]


def _masked(context: Context, x: Symbol, index: Any) -> tuple[tuple, Selected]:
    """The index with its one mask replaced by whole axes, and what the mask selects of that part of x."""
    items = _items(index, len(x.shape))
    places = [n for n, item in enumerate(items) if _varies(item) or isinstance(item, torch.Tensor)]
    mask, place = items[places[0]], places[0]
    if places[1:] or not _is_mask(mask) or not mask.shape:
        raise Unfusable("assigning at places that depend on t or y has a fused form only by one mask; use torch.where")
    plain = (*items[:place], *[slice(None)] * len(mask.shape), *items[place + 1 :])
    after = sum(not isinstance(item, int | np.integer) for item in items[place + 1 :])
    mask = context.guessed(mask)
    return plain, Selected(part(context, x, plain), replace(mask, shape=(*mask.shape, *[1] * after)), after)


def _looked_up(context: Context, x: Any, index: Any) -> Symbol:
    """Whole numbers drop their axes. Tensors broadcast together, and their axes lead unless they are adjacent."""
    shape, items = context.shape, _items(index, len(x.shape))
    tensors = [n for n, item in enumerate(items) if len(getattr(item, "shape", ())) > 0]
    others = [n for n, item in enumerate(items) if item is None or isinstance(item, slice)]
    adjacent = tensors and not any(tensors[0] < n < tensors[-1] for n in others)
    ahead = [n for n in others if n < tensors[0]] if adjacent else []
    behind = others[len(ahead) :]
    indices: list[Index] = []
    for n, item in enumerate(items):
        if item is None:
            continue
        length = x.shape[len(indices)]
        if isinstance(item, slice):
            after = len(shape) - 1 - ahead.index(n) if n in ahead else len(behind) - 1 - behind.index(n)
            indices.append(along(range(length)[item], after))
        elif _varies(item):
            indices.append(Varying(item, len(behind) if item.shape else 0))
        else:
            indices.append(along(np.asarray(item) % length, len(behind) if n in tensors else 0))
    return look_up(context, x, indices, shape, wraps=True)


@rule("getitem")
def _get(context: Context, x: Any, index: Any) -> Any:
    given = list(operands(index))
    if any(map(_is_mask, given)):
        return _masked(context, context.guessed(x), index)[1]
    return _looked_up(context, x, index) if any(map(_varies, given)) else moved(context, x, index)


@rule("setitem", numbers=(2,), bare=True)
def _set(context: Context, x: Any, index: Any, value: Any) -> Symbol:
    x = context.guessed(x)
    if not any(map(_varies, operands(index))):
        return assigned(context, x, index, value)
    plain, old = _masked(context, x, index)
    new = context.map(
        lambda m, a, b: where(m, context.real(a), context.real(b)), old.mask, _whole(value, old), old.whole
    )
    return assigned(context, x, plain, new)


def _whole(x: Any, like: Selected) -> Any:
    """An operand that meets what a mask selects, for every place that the mask could select."""
    if not isinstance(x, Selected):
        if len(getattr(x, "shape", ())) > like.after:
            raise _misused()
        return x
    if x.mask != like.mask or len(x.whole.shape) != len(like.whole.shape):
        raise _misused()
    return x.whole


def on_wholes(context: Context, name: str, run: Callable[..., list[Any]], args: tuple, kwargs: dict) -> list[Selected]:
    """A call with selected operands, as `run(args, kwargs)` at every place."""
    like = next(x for x in operands((args, kwargs)) if isinstance(x, Selected))
    if name not in RULES or not RULES[name].pointwise:
        raise _misused()

    def harmless(mask: Node, node: Node) -> Node:
        """Outside the mask an operand is 1, and no gradient comes back from there, not even NaN."""
        return where(mask, node, 1)

    def convert(x: Any) -> Any:
        return context.map(harmless, like.mask, _whole(x, like)) if _varies(x) or isinstance(x, Selected) else x

    return list(
        map(functools.partial(Selected, mask=like.mask, after=like.after), run(*converted((args, kwargs), convert)))
    )
