"""Evaluates a graph with torch operations, which autograd can differentiate to any order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .graph import Node, ordered


class CheckFailed(Exception):
    """A condition of `checked` did not hold, so the run's results are void."""


def _checked(value: Tensor, condition: Tensor) -> Tensor:
    if not condition.all():
        raise CheckFailed
    return value


_TYPES = {"f32": torch.float32, "f64": torch.float64, "i32": torch.int32, "bool": torch.bool}
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "checked": _checked,
    "fetch": lambda table, index: table[index],
    "softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "fma": lambda a, b, c: a * b + c,
    "sum": lambda x: x.sum(-1, keepdim=True),
    "peak": lambda x: x.detach().amax(-1, keepdim=True),
    "surrogate": lambda value, proxy: value.detach() + (proxy - proxy.detach()).nan_to_num(0, 0, 0),
}


def _apply(node: Node, args: list[Tensor]) -> Tensor:
    if node.op == "const":
        return torch.tensor(node.attr, dtype=_TYPES[node.dtype], device="cpu")
    if node.op == "iota":
        return torch.arange(node.width, dtype=_TYPES[node.dtype], device="cpu")
    if node.op == "cast":
        return args[0].to(_TYPES[node.dtype])
    if node.op == "sums":
        return args[0].unflatten(-1, (node.width, -1)).sum(-1)
    if node.op in ("dense", "dense_each"):
        x, weights = args
        transposed, count = (node.attr, 1) if node.op == "dense" else node.attr
        outputs = node.width // count
        matrix = weights.view(-1, outputs) if transposed else weights.view(outputs, -1).T
        return (x.unflatten(-1, (count, -1)) @ matrix).flatten(-2)
    if node.op == "gather":
        lanes = np.broadcast_shapes(*(x.shape[:-1] for x in args))
        device = max(args, key=Tensor.dim).device
        pool = torch.cat([x.to(device).expand(*lanes, x.shape[-1] if x.dim() else 1) for x in args], -1)
        return pool[..., np.array(node.attr)]
    return (_OPERATIONS.get(node.op) or getattr(torch, node.op))(*args)


def evaluator(roots: Sequence[Node]) -> Callable[[Callable[[Node], Tensor]], list[Tensor]]:
    """A function that evaluates `roots`, given one that returns each slot's value, with components on the last axis."""
    if all(root.op == "slot" for root in roots):
        return lambda read: [read(root) for root in roots]
    order = ordered(roots)
    constants = {node: _apply(node, []) for node in order if node.op == "const"}
    inputs = [node for node in order if node.op == "slot"]
    order = [node for node in order if node.op not in ("const", "slot")]

    def evaluate(read: Callable[[Node], Tensor]) -> list[Tensor]:
        values = constants | {node: read(node) for node in inputs}
        device = next((x.device for x in values.values() if not x.is_cpu), None)
        for node in order:
            result = _apply(node, [values[arg] for arg in node.args])
            values[node] = result.to(device) if device and result.dim() else result  # it may be made of constants
        return [values[root] for root in roots]

    return evaluate
