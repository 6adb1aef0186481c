"""Refuses gradients that stopping or jumps would bias.

A gradient through the paths holds every stop and jump fixed. That is right for a tensor on which no such decision
depends, and the members' witness (see `Marks`) shows whether one does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .request import Request


def _leaves(x: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from x would give a gradient."""
    seen, stack, leaves = set(), [x.grad_fn], []
    while stack:
        node: Any = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves


class BiasGuard:
    """A solve that is never differentiated is fine, so the check waits for the backward pass."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._unchecked: Tensor | None = None

    def watch(self, witness: Tensor) -> None:
        """Each witness includes those before it."""
        tangent = forward_ad.unpack_dual(witness).tangent
        transformed = torch._C._are_functorch_transforms_active()
        if (tangent is not None and tangent.any()) or (transformed and witness.requires_grad):
            raise RuntimeError(self._message("the input"))
        self._unchecked = witness.sum() if witness.requires_grad else None

    def guarded(self, values: Tensor | Sequence[Tensor]) -> Any:
        """The values, such that a backward pass through them makes the check."""
        if self._unchecked is None or not len(values):
            return values
        copy = values.clone() if isinstance(values, Tensor) else torch.stack(list(values))
        if copy.grad_fn is not None:
            copy.grad_fn.register_prehook(self._check)
        return copy

    def _check(self, _: Any) -> None:
        if self._unchecked is None:
            return
        leaves = _leaves(self._unchecked)
        gradients = torch.autograd.grad(self._unchecked, leaves, retain_graph=True, allow_unused=True)
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None and gradient.any():
                raise RuntimeError(self._message(self._name(leaf)))
        self._unchecked = None

    def _name(self, leaf: Tensor) -> str:
        sde = self._request.sde
        named = sde.named_parameters() if hasattr(sde, "_parameters") else ()
        names = {id(self._request.y0): "y0"} | {id(x): f"the parameter {name}" for name, x in named}
        return names.get(id(leaf), f"a tensor of shape {tuple(leaf.shape)}")

    def _message(self, name: str) -> str:
        request = self._request
        causes = ["when members stop"] if request.stop is not None else []
        causes += ["the rate of the jumps"] if request.has_jumps else []
        return (
            f"The gradient for {name} would be biased: it moves {' or '.join(causes)}, which a gradient through the "
            "paths cannot see. Detach it if you do not need its gradient, or take finite differences with one seed."
        )
