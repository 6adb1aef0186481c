"""Reductions over a member's own axes, and the normalisations built on them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sdekernels import Node, call, concat, const, gather, reduce, runs, sqrt, sums, surrogate, where

from ..symbols import Constant, Context, Symbol, Unfusable, coupled, reduced_axes
from .elementwise import maximum, minimum, truth
from .pooled import Pooled
from .table import rule


def _axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Accept NumPy's keywords, as torch does. A dtype is checked on the result."""

    @functools.wraps(function)
    def renamed(*args: Any, **kwargs: Any) -> Any:
        names = {"axis": "dim", "keepdims": "keepdim", "ord": "p"}
        return function(*args, **{names.get(key, key): x for key, x in kwargs.items() if key != "dtype"})

    return renamed


def total(context: Context, x: Any, dim: Any = None, keepdim: bool = False) -> Symbol:
    return context.fold(context.map(context.real, x), dim, keepdim, sums)


def mean(context: Context, x: Any, dim: Any = None, keepdim: bool = False, correction: int = 0) -> Symbol:
    count = math.prod(x.shape[n] for n in reduced_axes(x, dim))
    return context.map(lambda s: s / max(count - correction, 0), total(context, x, dim, keepdim))


def _any(context: Context, x: Any, dim: Any = None, keepdim: bool = False) -> Symbol:
    return context.map(lambda count: count > 0, total(context, context.map(truth, x), dim, keepdim))


def _all(context: Context, x: Any, dim: Any = None, keepdim: bool = False) -> Symbol:
    return context.map(operator.invert, _any(context, context.map(lambda a: ~truth(a), x), dim, keepdim))


def _pooling(names: str, kind: str, reduction: Callable[..., Symbol]) -> None:
    """Register a reduction that may run over the members too."""

    @rule(names)
    @_axes
    def translate(context: Context, x: Any, dim: Any = None, keepdim: bool = False) -> Symbol | Pooled:
        x = context.guessed(x)
        if x.axis not in reduced_axes(x, dim):
            return reduction(context, x, dim, keepdim)
        share = reduction(context, Symbol(x.node, x.ids.shape, None), dim, keepdim)
        if share.axis is not None:
            raise coupled()
        return Pooled(kind, replace(share, node=share.node / context.members) if reduction is mean else share)


_pooling("sum", "sum", total)
_pooling("mean", "sum", mean)
_pooling("any is_any_true", "any", _any)
_pooling("all is_all_true", "all", _all)


def _pairwise(pair: Callable[[Node, Node], Node]) -> Callable[[Node, int], Node]:
    """For `Context.fold`: combine all the runs' first terms with their second ones, and so on."""

    def combine(terms: Node, count: int) -> Node:
        length = terms.width // count
        return functools.reduce(pair, (terms[k::length] for k in range(length)))

    return combine


@rule("prod")
@_axes
def _product(context: Context, x: Any, dim: Any = None, keepdim: bool = False) -> Symbol:
    return context.fold(context.map(context.real, x), dim, keepdim, _pairwise(operator.mul))


@rule("var")
@_axes
def _variance(
    context: Context, x: Symbol, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Symbol:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    squares = context.map(lambda a, m: (a - m) * (a - m), x, mean(context, x, dim, True))
    return mean(context, squares, dim, keepdim, int(unbiased) if correction is None else correction)


def _root(x: Node) -> Node:
    """A square root whose gradient at zero is zero, as that of torch's norms is."""
    return where(x.eq(0), 0, sqrt(where(x.eq(0), 1, x)))


rule("std")(lambda context, *args, **kwargs: context.map(_root, _variance(context, *args, **kwargs)))


def _peaks(terms: Node, count: int) -> Node:
    if count < terms.width // count:
        return concat([reduce("peak", run) for run in runs(terms, count)])
    return _pairwise(lambda a, b: where(a > b, a, b))(terms, count)


def _peak(context: Context, x: Any, dim: Any, keepdim: bool) -> Symbol:
    """The largest value, with no gradient and no promise about NaN."""
    return context.map(lambda m: surrogate(m, 0), context.fold(context.map(context.real, x), dim, keepdim, _peaks))


@rule("amax")
@_axes
def _largest(context: Context, x: Symbol, dim: Any = None, keepdim: bool = False) -> Symbol:
    """Ties share the gradient evenly."""
    x = context.map(context.real, x)
    hits = context.map(lambda a, m: a.eq(m), x, _peak(context, x, dim, True))
    shares = total(context, context.map(lambda hit, a: where(hit, a, 0), hits, x), dim, keepdim)
    missing = total(context, context.map(lambda a: a.ne(a), x), dim, keepdim)
    parts = _peak(context, x, dim, keepdim), missing, shares, total(context, hits, dim, keepdim)
    return context.map(lambda m, nans, s, n: surrogate(where(nans > 0, math.nan, m), s / n), *parts)


@rule("amin")
def _smallest(context: Context, x: Symbol, *args: Any, **kwargs: Any) -> Symbol:
    return context.map(operator.neg, _largest(context, context.map(lambda a: -context.real(a), x), *args, **kwargs))


def _first_largest(context: Context, x: Symbol, dim: int | None, keepdim: bool) -> list[Symbol]:
    """The first of the largest values, which takes all the gradient, and its position. NaN counts as the largest."""
    ids = x.ids if dim is None or not x.shape else np.indices(x.ids.shape)[dim]
    positions = replace(x, node=context.integers(ids))
    peak = _peak(context, x, dim, True)
    missing = _any(context, context.map(lambda a: a.ne(a), x), dim, True)
    hits = context.map(lambda a, m, nan: a.ne(a) | (a.eq(m) & ~nan), x, peak, missing)
    earliness = context.map(lambda hit, k: where(hit, -k, -math.inf), hits, positions)
    first = context.map(lambda k, m: k.eq(-m), positions, _peak(context, earliness, dim, True))
    value = total(context, context.map(lambda chosen, a: where(chosen, a, -0.0), first, x), dim, keepdim)
    return [value, context.map(operator.neg, _peak(context, earliness, dim, keepdim))]


def _extremes(name: str, pair: Callable[..., Node], whole: Callable[..., Symbol], sign: int) -> None:
    def first(context: Context, x: Any, dim: int | None, keepdim: bool) -> list[Symbol]:
        value, position = _first_largest(context, context.map(lambda a: context.real(a) * sign, x), dim, keepdim)
        return [context.map(lambda a: a * sign, value), position]

    @rule(name)
    @_axes
    def translate(context: Context, x: Any, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
        if other is not None or isinstance(dim, Symbol | Constant):
            return context.map(lambda *both: pair(*map(context.real, both)), x, dim if other is None else other)
        return whole(context, x) if dim is None else first(context, x, dim, keepdim)

    rule(f"arg{name}")(_axes(lambda context, x, dim=None, keepdim=False: first(context, x, dim, keepdim)[1]))


_extremes("max", maximum, _largest, 1)
_extremes("min", minimum, _smallest, -1)


@rule("norm vector_norm", literal=(1, "p", "ord"))
@_axes
def _norm(context: Context, x: Symbol, p: Any = None, dim: Any = None, keepdim: bool = False) -> Symbol:
    axes = 1 if isinstance(dim, int) else len(x.shape if dim is None else dim)
    if p not in (None, "fro") and axes > 1 and context.call.func is torch.linalg.norm:
        raise Unfusable("only the default norm of a matrix has a fused form")
    if p in (None, "fro", 2):
        return context.map(_root, total(context, context.map(lambda a: a * a, x), dim, keepdim))
    if p not in (1, math.inf):
        raise Unfusable(f"the norm of order {p} has no fused form")
    return (total if p == 1 else _largest)(context, context.map(abs, x), dim, keepdim)


@rule("cdist", literal=(2, "p"))
def _distances(context: Context, x1: Any, x2: Any, p: float = 2, compute_mode: Any = None) -> Symbol:
    """Without batch axes, the rows of x1 may be the members."""
    rows = context.guessed(x1).unsqueeze(-2)
    columns = (context.guessed(x2) if len(x2.shape) > 2 else context.symbol(x2)).unsqueeze(-3)
    if p not in (1, 2):
        raise Unfusable(f"distances of order {p} have no fused form")
    return _norm(context, context.map(operator.sub, rows, columns), p, -1)


def _running(context: Context, x: Symbol, dim: int, pair: Callable[[Node, Node], Node], neutral: float) -> Symbol:
    """A scan in which pass k combines each element with the one 2^k places before it."""
    x = context.map(context.real, x)
    if dim % len(x.shape) == x.axis:
        raise coupled()
    node, positions = x.node, np.indices(x.ids.shape)[dim]
    for shift in (1 << k for k in range((x.shape[dim] - 1).bit_length())):
        earlier = np.where(positions < shift, node.width, np.roll(x.ids, shift, dim))
        node = pair(node, gather([node, const(neutral, context.dtype)], earlier.ravel().tolist()))
    return replace(x, node=node)


rule("cumsum")(lambda context, x, dim: _running(context, x, dim, operator.add, -0.0))
rule("cumprod")(lambda context, x, dim: _running(context, x, dim, operator.mul, 1))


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
def _rms_norm(context: Context, x: Any, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Symbol:
    eps = torch.finfo(context.torch_dtype).eps if eps is None else eps
    power = mean(context, context.map(lambda a: a * a, x), range(-len(shape), 0), True)
    scale = context.map(lambda v, e: 1 / sqrt(v + e), power, eps)
    return context.map(lambda a, s, w: a * s * w, x, scale, 1 if weight is None else weight)


@rule("layer_norm")
def _layer_norm(
    context: Context, x: Symbol, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Symbol:
    centred = context.map(operator.sub, x, mean(context, x, range(-len(shape), 0), True))
    return context.map(operator.add, _rms_norm(context, centred, shape, weight, eps), 0 if bias is None else bias)


@rule("batch_norm", literal=("momentum",))
def _batch_norm(
    context: Context,
    x: Any,
    running_mean: Any,
    running_var: Any,
    *,
    weight: Any,
    bias: Any,
    training: bool,
    **rest: Any,
) -> Symbol:
    if training:
        raise Unfusable("batch normalisation couples the members of the batch while it trains; use LayerNorm")

    def by_channel(values: Any, default: float = 0) -> Symbol:
        symbol = context.symbol(default if values is None else values)
        return replace(symbol, shape=(*symbol.shape, *[1] * (len(x.shape) - 2)))

    parts = by_channel(running_mean), by_channel(running_var), by_channel(weight, 1), by_channel(bias), rest["eps"]
    return context.map(lambda a, centre, variance, w, b, eps: (a - centre) / sqrt(variance + eps) * w + b, x, *parts)
