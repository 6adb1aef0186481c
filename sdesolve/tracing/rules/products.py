"""Matrix products. Weights that all members share become dense layers; the rest are products and sums."""

from __future__ import annotations

import math
import operator
from typing import Any

from sdekernels import Node, concat, dense

from ..symbols import Constant, Context, Symbol, Unfusable, coupled, own_shape
from .reductions import total
from .table import rule

MAX_LAYER = 320
"""The widest layer that is fused. Beyond it, the weights leave the cache and torch's matrix products win."""


def _layer(context: Context, x: Symbol, weights: Constant, transposed: bool) -> Symbol:
    """Contract x's last axis with a matrix that is (outputs, inputs), or (inputs, outputs) if `transposed`."""
    if x.axis == len(x.shape) - 1:
        raise coupled()
    if max(weights.shape) > MAX_LAYER:
        raise Unfusable(f"a layer of shape {tuple(weights.shape)} is wider than {MAX_LAYER}")
    outputs = weights.shape[transposed]
    matrix, _ = context.stored(Constant(weights.number, weights.shape, (False, False), False), None)
    shape = (*x.shape[:-1], outputs)
    own_shape(shape, x.axis)
    rows = [dense(x.take(row), matrix, outputs, transposed) for row in x.ids.reshape(-1, x.shape[-1])]
    return Symbol(concat(rows), shape, x.axis)


def _is_matrix(x: Any) -> bool:
    return isinstance(x, Constant) and len(x.shape) == 2


def _symbol(context: Context, x: Any, batched: bool) -> Symbol:
    return x if isinstance(x, Symbol) else context.symbol(x, context.leading(x.shape) if batched else None)


def _swap(x: Symbol) -> Symbol:
    rank = len(x.shape)
    return x.permute([*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else x


@rule("matmul mm bmm mv dot")
def _matmul(context: Context, a: Any, b: Any) -> Symbol:
    if _is_matrix(b):
        return _layer(context, a, b, True)
    if _is_matrix(a):
        return _swap(_layer(context, _swap(b), a, False))
    a, b = (_symbol(context, x, len(x.shape) > 2) for x in (a, b))
    if len(b.shape) == 1:
        return total(context, context.map(operator.mul, a, b), -1)
    return total(context, context.map(operator.mul, a.unsqueeze(-1), b.unsqueeze(-3) if a.shape[1:] else b), -2)


rule("rmatmul")(lambda context, a, b: _matmul(context, b, a))


@rule("linear")
def _linear(context: Context, input: Any, weight: Any, bias: Any = None) -> Symbol:
    if isinstance(input, Symbol) and _is_matrix(weight):
        product = _layer(context, input, weight, False)
    else:
        product = _matmul(context, _symbol(context, input, True), _swap(_symbol(context, weight, False)))
    return product if bias is None else context.map(operator.add, product, bias)


rule("addmm")(lambda context, bias, a, b: context.map(operator.add, _matmul(context, a, b), bias))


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

    def multiply(first: Node, *rest: Node) -> Node:
        return math.prod(rest, start=first)

    product = context.map(multiply, *aligned)
    return total(context, product, range(len(result), len(letters))) if len(letters) > len(result) else product
