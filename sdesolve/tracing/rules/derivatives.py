"""Derivatives that a function takes itself. `translate` marks each value that one is taken by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sdekernels import Node, const, jvp, surrogate, vjp, widen

from ..symbols import Context, Symbol, Unfusable, coupled
from .pooled import Pooled
from .table import rule

UNTRACKED = "untracked"
"""The start of the name of a value's mark if `requires_grad_` is later called on it."""


def _pull(outputs: Sequence[Node], cotangents: Sequence[Node], variable: Node) -> Node:
    """The cotangent of a marked node."""
    if variable.op != "mark":
        raise Unfusable("it differentiates by something that does not depend on y")
    (before,) = variable.args
    untracked = before if before.op == "mark" and before.attr[0] == UNTRACKED else None
    leaves = vjp(outputs, cotangents, lambda node: node is variable or node is untracked).leaves
    if untracked in leaves:  # autograd follows that use only on the steps where y needs a gradient anyway
        raise Unfusable("it uses a tensor both before and after requires_grad_(); call that first")
    return leaves.get(variable, widen(const(0, variable.dtype), variable.width))


def _members(x: Any) -> str | None:
    """How a value stands to the members."""
    if isinstance(x, Pooled):
        return {"sum": "each", "vmap": "vmap"}[x.kind]
    return None if x.axis is None else "each"


@rule("grad", bare=True)
def _gradients(
    context: Context,
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    *,
    grad_outputs: Any = None,
    create_graph: bool = False,
    is_grads_batched: bool = False,
    **others: Any,
) -> list[Any]:
    """`torch.autograd.grad`. The other keywords only say what to do about unused inputs, and about memory."""
    if is_grads_batched or not all(isinstance(x, Symbol | Pooled) for x in (*outputs, *inputs)):
        raise Unfusable("only one plain gradient, of and by values that depend on y, has a fused form")
    if len({_members(x) for x in (*outputs, *inputs)}) > 1:
        raise coupled()
    weights = grad_outputs if isinstance(grad_outputs, tuple) else (grad_outputs,) * len(outputs)
    nodes, cotangents = [], []
    for output, weight in zip(outputs, weights, strict=True):
        if isinstance(weight, Pooled) and weight.kind == _members(output) == "vmap":
            weight = weight.share
        symbol = output.share if isinstance(output, Pooled) else output
        nodes.append(symbol.node)
        cotangents.append(context.spread(1 if weight is None else weight, symbol.shape, symbol.axis).node)
    results = []
    for x in inputs:
        symbol = x.share if isinstance(x, Pooled) and x.kind == "vmap" else x
        gradient = _pull(nodes, cotangents, symbol.node)
        result = replace(symbol, node=gradient if create_graph else surrogate(gradient, 0))
        results.append(Pooled("vmap", result) if isinstance(x, Pooled) else result)
    return results


@rule("requires_grad enter_grad")
def _tracked(context: Context, x: Any) -> Symbol:
    """The recorder gives `requires_grad_(True)` without its argument. With False, this refuses it."""
    return context.guessed(x)


@rule("along")
def _along(context: Context, value: Any, y: Symbol, v: Any) -> Symbol:
    """The derivative of a value in the direction v of y."""
    value = context.guessed(value)
    _pull([value.node], [value.node], y.node)  # for its refusals
    return replace(value, node=jvp(value.node, y.node, context.spread(v, y.shape, y.axis).node))
