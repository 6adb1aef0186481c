"""Matrix products. Weights that all members share become dense layers; the rest are products and sums."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sdekernels import Node, dense

from ..symbols import Constant, Context, Symbol, Unfusable, coupled
from .movement import relabel
from .reductions import total
from .table import rule

MAX_WEIGHTS = 1 << 21
"""The largest layer that is fused. Beyond it, the weights leave the cache and torch's matrix products win."""


def _layer(context: Context, x: Any, weights: Constant, transposed: bool) -> Symbol:
    """Contract x's last axis with a matrix that is (outputs, inputs), or (inputs, outputs) if `transposed`."""
    x = _symbol(context, x, len(x.shape) > 1)
    if x.axis == len(x.shape) - 1:
        raise coupled()
    if math.prod(weights.shape) > MAX_WEIGHTS:
        raise Unfusable(f"a layer of shape {tuple(weights.shape)} has more than {MAX_WEIGHTS:,} weights")
    outputs = weights.shape[transposed]
    matrix, _ = context.stored(replace(weights, repeated=(False, False)), None)
    shape = (*x.shape[:-1], outputs)
    context.own_shape(shape, x.axis)
    return Symbol(dense(x.node, matrix, outputs, transposed), shape, x.axis)


def _is_matrix(x: Any) -> bool:
    return isinstance(x, Constant) and len(x.shape) == 2


def _symbol(context: Context, x: Any, batched: bool) -> Symbol:
    return context.guessed(x) if batched else context.symbol(x)


def _swap(x: Symbol) -> Symbol:
    rank = len(x.shape)
    return x.permute([*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else x


@rule("matmul mm bmm mv dot")
def _matmul(context: Context, a: Any, b: Any) -> Symbol:
    if _is_matrix(b):
        return _layer(context, a, b, True)
    if _is_matrix(a):
        return _swap(_layer(context, _swap(_symbol(context, b, len(b.shape) > 2)), a, False))
    a, b = (_symbol(context, x, len(x.shape) > 2) for x in (a, b))
    if len(b.shape) == 1:
        return total(context, context.map(operator.mul, a, b), -1)
    return total(context, context.map(operator.mul, a.unsqueeze(-1), b.unsqueeze(-3) if a.shape[1:] else b), -2)


rule("rmatmul")(lambda context, a, b: _matmul(context, b, a))


@rule("linear")
def _linear(context: Context, input: Any, weight: Any, bias: Any = None) -> Symbol:
    if _is_matrix(weight):
        product = _layer(context, input, weight, False)
    else:
        product = _matmul(context, _symbol(context, input, True), _swap(_symbol(context, weight, False)))
    return product if bias is None else context.map(operator.add, product, bias)


rule("addmm")(lambda context, bias, a, b: context.map(operator.add, _matmul(context, a, b), bias))


@rule("cross")
def _cross(context: Context, a: Any, b: Any, dim: int | None = None) -> Symbol:
    shape = context.shape
    if dim is None:
        dim = -1 if context.call.func is torch.linalg.cross else shape.index(3)
    axis = context.map(operator.mul, a, b).axis
    if axis == dim % len(shape):
        raise coupled()

    def turned(x: Any, shift: int) -> Node:
        whole = context.spread(x, shape, axis)
        return whole.take(np.roll(whole.ids, -shift, dim))

    return Symbol(turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1), shape, axis)


@rule("solve_triangular")
def _solve_triangular(context: Context, A: Any, B: Any, *, upper: bool, unitriangular: bool = False) -> Symbol:
    """Substitution: x[i] = (B[i] - the sum over the rows j found so far of A[i, j] x[j]) / A[i, i]."""
    A, rest = _symbol(context, A, len(A.shape) > 2), _symbol(context, B, len(B.shape) > 2)
    size, found = A.shape[-1], []
    for i in reversed(range(size)) if upper else range(size):
        start, stop = (0, i + 1) if upper else (i, size)  # the rows that `rest` still holds
        column = A.narrow(-1, i, i + 1)
        pivot = 1 if unitriangular else column.narrow(-2, i, i + 1)
        found.append(context.map(operator.truediv, rest.narrow(-2, i - start, i - start + 1), pivot))
        low, high = (0, i) if upper else (i + 1, stop)
        if low < high:
            others = rest.narrow(-2, low - start, high - start)
            rest = context.map(lambda b, a, x: b - a * x, others, column.narrow(-2, low, high), found[-1])
    rows = [context.spread(x, found[-1].shape, found[-1].axis) for x in found]
    return relabel(context, lambda *labels: torch.cat(labels, -2), rows[::-1] if upper else rows)[0]


@rule("einsum")
def _einsum(context: Context, equation: str, *operands: Any) -> Symbol:
    operands = operands[0] if isinstance(operands[0], tuple) else operands
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spare = [len(x.shape) - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    terms = [term.replace("...", "9876543210"[10 - n :]) for term, n in zip(terms, spare, strict=True)]
    result = result.replace("...", "9876543210"[10 - max(spare) :])
    if not arrow or any(len(set(term)) < len(term) for term in terms):
        raise Unfusable("einsum has a fused form only with '->' and no repeated index")
    member = next(
        (term[x.axis] for term, x in zip(terms, operands, strict=True) if getattr(x, "axis", None) is not None), "?"
    )
    letters = list(dict.fromkeys(result + "".join(terms)))
    aligned = []
    for term, x in zip(terms, operands, strict=True):
        x = context.symbol(x, term.index(member) if member in term else None)
        x = x.permute([term.index(letter) for letter in letters if letter in term])
        for n, letter in enumerate(letters):
            x = x if letter in term else x.unsqueeze(n)
        aligned.append(x)

    def multiply(*factors: Node) -> Node:
        return functools.reduce(operator.mul, map(context.real, factors))

    product = context.map(multiply, *aligned)
    return total(context, product, range(len(result), len(letters))) if len(letters) > len(result) else product
