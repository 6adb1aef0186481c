"""What g's Jacobian looks like at one state. This says nothing about any other state.

A diagonal matrix commutes with every scaling of the axes, and scaling by powers of two is exact. Elements are told
apart by the hexadecimal digits of their numbers, one digit a pass.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ..tracing.trace import scattered
from .derivatives import linearise

Diffusion = Callable[[Tensor, Tensor], Tensor]


def _direction(y: Tensor) -> Tensor:
    return scattered(y).to(y.dtype) + 0.5


def _keeps_apart(g: Diffusion, t: Tensor, y: Tensor, groups: torch.Size) -> bool:
    """Whether each group of g's elements moves only with the same group of y's. `groups` is y's shape, or its start."""
    with torch.no_grad():
        _, push = linearise("g", lambda y: (g(t, y),), y.detach())
        if push is None:
            return True
        direction = _direction(y)
        plain = push(direction)[0].nan_to_num()
        limits = torch.finfo(y.dtype)
        numbers = torch.arange(groups.numel(), device=y.device).view(groups)
        for shift in range(0, (groups.numel() - 1).bit_length(), 4):
            scale = (2.0 ** (numbers >> shift & 15)).to(y.dtype)
            scaled = push(direction * _along_first_axes(scale, y.dim()))[0].nan_to_num()
            error = (scaled / _along_first_axes(scale, max(plain.dim(), y.dim())) - plain).abs()
            if (error > 100 * limits.eps * plain.abs() + limits.tiny / limits.eps).any():
                return False
    return True


def _along_first_axes(x: Tensor, dims: int) -> Tensor:
    return x.view(*x.shape, *[1] * (dims - x.dim()))


def is_diagonal_at(g: Diffusion, t: Tensor, y: Tensor) -> bool:
    """Whether each g_i moves with y_i alone here. False where values cannot be looked at, as under `torch.func`."""
    if has_torch_function_unary(y) or torch._C._are_functorch_transforms_active():
        return False
    return _keeps_apart(g, t, y, y.shape)


def couples_members_at(g: Diffusion, t: Tensor, y: Tensor) -> bool:
    """Whether one member's g moves with another's state here."""
    return not _keeps_apart(g, t, y, y.shape[:1])


def is_constant_at(g: Diffusion, t: Tensor, y: Tensor) -> bool:
    """Whether g has no slope here."""
    with torch.no_grad():
        _, push = linearise("g", lambda y: (g(t, y),), y.detach())
        return push is None or not push(_direction(y))[0].nan_to_num().any()
