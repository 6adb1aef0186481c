"""Derivatives of the diffusion with respect to the state."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def along(g: Callable[[Tensor, Tensor], Tensor], t: Tensor, y: Tensor, v: Tensor) -> Tensor:
    """The derivative of g(t, y) in the direction v of y. The tracer sees this as one operation.

    v must be computed from g(t, y), so that it requires a gradient whenever g's parameters do.
    It is the transpose of the pullback: torch's forward mode gives wrong gradients through LayerNorm.
    """
    if has_torch_function_unary(y):
        return handle_torch_function(along, (y,), g, t, y, v)
    if torch.is_inference_mode_enabled():  # autograd is off for good here, and there will be no gradient
        with torch.inference_mode(False), torch.no_grad():
            return along(g, t.clone(), y.clone(), v.clone())
    keep = torch.is_grad_enabled() and (y.requires_grad or v.requires_grad)
    # The hooks keep these tensors out of a surrounding checkpoint, which would rerun itself to fetch each one.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        y = y.view_as(y) if y.requires_grad else y.detach().requires_grad_()
        value = g(t, y)
        dual = torch.zeros_like(value, requires_grad=True)
        if value.requires_grad:
            (pulled,) = torch.autograd.grad(value, y, dual, create_graph=True, allow_unused=True)
            if pulled is not None and pulled.requires_grad:
                return torch.autograd.grad(pulled, dual, v.expand_as(y), create_graph=keep, materialize_grads=True)[0]
    return dual.detach()


def probe_dependence(g: Callable[[Tensor, Tensor], Tensor], t: Tensor, y: Tensor) -> str:
    """How g depends on the state near y: "none", "elementwise" or "coupled".

    The point is moved off y, where a Jacobian is often degenerate. A diagonal Jacobian commutes with scaling, and
    scaling by powers of two is exact.
    """
    with torch.no_grad():
        index = torch.arange(y.numel(), device=y.device).view(y.shape)
        v = (index * 0.6180339887).frac().to(y.dtype) + 0.5
        y = y + 0.01 * v * (y.abs() + 1)
        plain = along(g, t, y, v).nan_to_num()
        if not plain.any():
            return "none"
        if plain.dim() > y.dim():
            return "coupled"
        scale = (2.0 ** (index * index % 31 % 7)).to(y.dtype)
        scaled = along(g, t, y, v * scale).nan_to_num() / scale
        tolerance = 100 * torch.finfo(y.dtype).eps * plain.abs().max()
        return "elementwise" if (scaled - plain).abs().max() <= tolerance else "coupled"
