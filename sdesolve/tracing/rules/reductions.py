"""Reductions over a member's own axes, and the normalisations built on them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from sdekernels import Node, at_least, call, concat, reduce, sqrt, surrogate, where

from ..symbols import Constant, Context, Symbol, Unfusable, coupled
from .elementwise import maximum, minimum
from .table import rule


def _axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Accept NumPy's keywords, as torch does. A dtype is checked on the result."""

    @functools.wraps(function)
    def renamed(*args: Any, **kwargs: Any) -> Any:
        names = {"axis": "dim", "keepdims": "keepdim", "ord": "p"}
        return function(*args, **{names.get(key, key): x for key, x in kwargs.items() if key != "dtype"})

    return renamed


@rule("sum")
@_axes
def total(context: Context, x: Symbol, dim: Any = None, keepdim: bool = False) -> Symbol:
    return context.fold(context.map(context.real, x), dim, keepdim, functools.partial(reduce, "sum"), operator.add)


@rule("mean")
@_axes
def _mean(context: Context, x: Symbol, dim: Any = None, keepdim: bool = False, correction: int = 0) -> Symbol:
    summed = total(context, x, dim, keepdim)
    return context.map(lambda s: s / max(x.node.width // summed.node.width - correction, 0), summed)


@rule("prod")
@_axes
def _product(context: Context, x: Symbol, dim: Any = None, keepdim: bool = False) -> Symbol:
    return context.fold(x, dim, keepdim, None, operator.mul)


rule("any")(lambda context, x, dim=None, keepdim=False: context.fold(x, dim, keepdim, None, operator.or_))
rule("all")(lambda context, x, dim=None, keepdim=False: context.fold(x, dim, keepdim, None, operator.and_))


@rule("var")
@_axes
def _variance(
    context: Context, x: Symbol, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Symbol:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    squares = context.map(lambda a, m: (a - m) * (a - m), x, _mean(context, x, dim, True))
    return _mean(context, squares, dim, keepdim, int(unbiased) if correction is None else correction)


def _root(x: Node) -> Node:
    """A square root whose gradient at zero is zero, as that of torch's norms is."""
    return where(x.eq(0), 0, sqrt(where(x.eq(0), 1, x)))


rule("std")(lambda context, *args, **kwargs: context.map(_root, _variance(context, *args, **kwargs)))


def _peak(context: Context, x: Symbol, dim: Any, keepdim: bool) -> Symbol:
    """The largest value, with no gradient, for shifting exponentials."""
    peak = context.fold(x, dim, keepdim, functools.partial(reduce, "peak"), lambda a, b: where(a > b, a, b))
    return context.map(lambda m: surrogate(m, 0), peak)


@rule("amax")
@_axes
def _largest(context: Context, x: Symbol, dim: Any = None, keepdim: bool = False) -> Symbol:
    """Ties share the gradient evenly."""
    hits = context.map(lambda a, m: a.eq(m), x, _peak(context, x, dim, True))
    shares = total(context, context.map(lambda hit, a: where(hit, a, 0), hits, x), dim, keepdim)
    missing = total(context, context.map(lambda a: a.ne(a), x), dim, keepdim)
    parts = _peak(context, x, dim, keepdim), missing, shares, total(context, hits, dim, keepdim)
    return context.map(lambda m, nans, s, n: surrogate(where(nans > 0, math.nan, m), s / n), *parts)


@rule("amin")
def _smallest(context: Context, x: Symbol, *args: Any, **kwargs: Any) -> Symbol:
    return context.map(operator.neg, _largest(context, context.map(operator.neg, x), *args, **kwargs))


def _extremes(name: str, pair: Callable[..., Node], whole: Callable[..., Symbol], beats: Callable[..., Node]) -> None:
    @rule(name)
    @_axes
    def translate(context: Context, x: Any, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
        if other is not None or isinstance(dim, Symbol | Constant):
            return context.map(pair, x, dim if other is None else other)
        if dim is None:
            return whole(context, x)
        # Along an axis the first of equal values takes the gradient. The indices cannot be used.
        return [context.fold(x, dim, keepdim, None, lambda a, b: where(beats(a, b) | a.ne(a), a, b)), None]


_extremes("max", maximum, _largest, operator.ge)
_extremes("min", minimum, _smallest, operator.le)


@rule("norm vector_norm", literal=(1, "p", "ord"))
@_axes
def _norm(context: Context, x: Symbol, p: Any = None, dim: Any = None, keepdim: bool = False) -> Symbol:
    axes = 1 if isinstance(dim, int) else len(x.shape if dim is None else dim)
    if p not in (None, "fro") and axes > 1:  # linalg.norm and torch.norm read this differently
        raise Unfusable("a norm over several axes has a fused form only with the default order")
    if p in (None, "fro", 2):
        return context.map(_root, total(context, context.map(lambda a: a * a, x), dim, keepdim))
    if p not in (1, math.inf):
        raise Unfusable(f"the norm of order {p} has no fused form")
    return (total if p == 1 else _largest)(context, context.map(abs, x), dim, keepdim)


@rule("normalize", literal=(1, "p"))
def _normalize(context: Context, x: Symbol, p: float = 2, dim: int = 1, eps: Any = 1e-12) -> Symbol:
    return context.map(lambda a, norm: a / at_least(norm, eps), x, _norm(context, x, p, dim, True))


@rule("cumsum")
def _running_sum(context: Context, x: Symbol, dim: int) -> Symbol:
    dim %= len(x.shape)
    if dim == x.axis:
        raise coupled()
    rows = np.moveaxis(x.ids, dim, 0)
    sums = [x.take(rows[0])]
    for row in rows[1:]:
        sums.append(sums[-1] + x.take(row))
    return Symbol(Symbol(concat(sums), (), None).take(np.argsort(rows.ravel())), x.shape, x.axis)


def _shifted(context: Context, x: Symbol, dim: int | None) -> tuple[Symbol, Symbol, Symbol]:
    """x less its peak, the exponentials of that, and their sum."""
    if dim is None:
        raise Unfusable("softmax needs an explicit dim")
    shifted = context.map(operator.sub, x, _peak(context, x, dim, True))
    powers = context.map(lambda a: call("exp", a), shifted)
    return shifted, powers, total(context, powers, dim, True)


@rule("softmax")
@_axes
def _softmax(context: Context, x: Symbol, dim: int | None = None, _stacklevel: int = 0) -> Symbol:
    return context.map(operator.truediv, *_shifted(context, x, dim)[1:])


@rule("log_softmax")
@_axes
def _log_softmax(context: Context, x: Symbol, dim: int | None = None, _stacklevel: int = 0) -> Symbol:
    return context.map(lambda a, s: a - call("log", s), *_shifted(context, x, dim)[::2])


@rule("logsumexp")
@_axes
def _logsumexp(context: Context, x: Symbol, dim: Any, keepdim: bool = False) -> Symbol:
    def finite(kept: bool) -> Symbol:
        return context.map(lambda m: where(abs(m).eq(math.inf), 0, m), _peak(context, x, dim, kept))

    powers = context.map(lambda a, m: call("exp", a - m), x, finite(True))
    return context.map(lambda s, m: call("log", s) + m, total(context, powers, dim, keepdim), finite(keepdim))


@rule("rms_norm")
def _rms_norm(context: Context, x: Symbol, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Symbol:
    eps = torch.finfo(torch.float32 if context.dtype == "f32" else torch.float64).eps if eps is None else eps
    power = _mean(context, context.map(lambda a: a * a, x), range(-len(shape), 0), True)
    scale = context.map(lambda v, e: 1 / sqrt(v + e), power, eps)
    return context.map(lambda a, s, w: a * s * w, x, scale, 1 if weight is None else weight)


@rule("layer_norm")
def _layer_norm(
    context: Context, x: Symbol, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Symbol:
    centred = context.map(operator.sub, x, _mean(context, x, range(-len(shape), 0), True))
    return context.map(operator.add, _rms_norm(context, centred, shape, weight, eps), 0 if bias is None else bias)
