"""`clamp`, whose gradient on a limit differs between torch's versions, and between numbers and tensors as limits.

So torch is asked: for each order in which the value and its limits can stand, who gets what share of the gradient.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from sdekernels import Node, at_least, at_most, const, surrogate, where

from ..symbols import Constant, Context, Symbol
from .table import rule

Shares = dict[tuple[int, ...], tuple[float, ...]]
"""From the sign of the difference of each pair of operands to each operand's share of the gradient."""


@functools.cache
def _shares(function: Callable[..., torch.Tensor], limits: tuple[str, ...], tensors: bool) -> Shares:
    shares = {}
    # The hooks keep these tensors out of a surrounding checkpoint.
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        for ranks in itertools.product((0.0, 1.0, 2.0), repeat=1 + len(limits)):
            x, *bounds = leaves = [torch.tensor([rank], device="cpu", requires_grad=True) for rank in ranks]
            result = function(x, **dict(zip(limits, bounds if tensors else ranks[1:], strict=True)))
            order = tuple(int(np.sign(a - b)) for a, b in itertools.combinations(ranks, 2))
            shares[order] = tuple(map(float, torch.autograd.grad(result, leaves, materialize_grads=True)))
    return shares


def _proxy(nodes: Sequence[Node], pairs: Sequence[tuple[Node, Node]], shares: Shares) -> Node:
    """An expression with those gradients. It chooses and never multiplies by zero, which would let NaN through."""
    if not pairs:
        terms = [node * share for node, share in zip(nodes, shares[()], strict=True) if share]
        return sum(terms, const(0, nodes[0].dtype))
    (a, b), *later = pairs
    branches: list[tuple[Node, Node]] = []
    for sign, condition in ((-1, a < b), (0, a <= b), (1, a > b)):
        if cases := {order[1:]: share for order, share in shares.items() if order[0] == sign}:
            branch = _proxy(nodes, later, cases)
            if branches and branches[-1][1] is branch:
                branches.pop()  # the later condition covers both
            branches.append((condition, branch))
    _, result = branches.pop()
    for condition, branch in reversed(branches):
        result = where(condition, branch, result)
    return result


def _clamp(context: Context, function: Callable[..., torch.Tensor], x: Any, **given: Any) -> Symbol:
    limits = {name: limit for name, limit in given.items() if limit is not None}
    tensors = all(isinstance(limit, Symbol | Constant) for limit in limits.values())

    def on_nodes(*operands: Node) -> Node:
        value, *bounds = nodes = [context.real(node) for node in operands]
        for name, bound in zip(limits, bounds, strict=True):
            value = where(bound.ne(bound), bound, at_least(value, bound) if name == "min" else at_most(value, bound))
        pairs = list(itertools.combinations(nodes, 2))
        return surrogate(value, _proxy(nodes, pairs, _shares(function, tuple(limits), tensors)))

    return context.map(on_nodes, x, *limits.values())


_register = functools.partial(rule, numbers=True, pointwise=True)
_register("clamp clip")(
    lambda context, input, min=None, max=None: _clamp(context, torch.clamp, input, min=min, max=max)
)
_register("clamp_min")(lambda context, input, min: _clamp(context, torch.clamp_min, input, min=min))
_register("clamp_max")(lambda context, input, max: _clamp(context, torch.clamp_max, input, max=max))
