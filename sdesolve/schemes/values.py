"""What steps need beyond arithmetic, for tensors and for graph nodes alike.

A number of each member's own has the state's axes in torch, all but the first of length 1, and width 1 in a graph.
"""

from __future__ import annotations

import torch

import sdekernels
from sdekernels import Node

from .equation import Equation, Value


def where(condition: Value, a: Value, b: Value) -> Value:
    return sdekernels.where(condition, a, b) if isinstance(condition, Node) else torch.where(condition, a, b)


def log1p(x: Value) -> Value:
    return sdekernels.call("log1p", x) if isinstance(x, Node) else x.log1p()


def detached(x: Value) -> Value:
    return sdekernels.surrogate(x, 0) if isinstance(x, Node) else x.detach()


def total(x: Value, y: Value) -> Value:
    """Each member's sum of x, whose axis 0 is the member or has length 1, beside the state y."""
    if isinstance(x, Node):
        return sdekernels.reduce("sum", x)
    return x.unsqueeze(-1).flatten(1).sum(1).view(-1, *[1] * (y.dim() - 1))


def vecmat(u: Value, g: Value) -> Value:
    """g^T u, for u like the state and a matrix g."""
    if isinstance(u, Node):
        m = g.width // u.width
        by_column = sdekernels.gather([g], [i * m + j for j in range(m) for i in range(u.width)])
        return sdekernels.sums(by_column * sdekernels.concat([u] * m), m)
    return (u.unsqueeze(-1) * g).unsqueeze(1).flatten(1, -2).sum(1)


def stop_slope(sde: Equation, t: Value, y: Value) -> Value:
    """The gradient of the stopping function by y, as a constant."""
    if isinstance(y, Node):
        return detached(sdekernels.gradient(sde.call("stop", t, y)[0], y))
    return sde.call("stop_slope", t, y)[0]
