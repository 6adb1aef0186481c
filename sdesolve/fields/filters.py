"""Linear maps between the channels of spectra."""

import math
from typing import Any

import torch
from torch import Tensor

from .dispatch import differentiable_gradients, kernels_apply

SMALLEST_COMPILED = 512
"""Modes. On fewer, torch is too quick to repay compiling."""


def apply_filters(filters: Tensor, q: Tensor) -> Tensor:
    """out[b, o] = the sum over i of filters[o, i] q[b, i], for each mode.

    `filters` is (outputs, inputs, y, x), and `q` is (batch, inputs, y, x).
    """
    if filters.ndim != 4 or filters.shape[1:] != q.shape[1:]:
        shapes = f"{tuple(filters.shape)} and {tuple(q.shape)}"
        raise ValueError(
            f"filters and q have shapes {shapes}, but need (outputs, inputs, y, x), (batch, inputs, y, x)."
        )
    if math.prod(q.shape[2:]) >= SMALLEST_COMPILED and kernels_apply(torch.complex64, filters, q):
        return _Compiled.apply(filters, q)
    return _definition(filters, q)


def _definition(filters: Tensor, q: Tensor) -> Tensor:
    return (filters * q[:, None]).sum(2)


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, filters: Tensor, q: Tensor) -> Tensor:
        from sdekernels.fields import filters as kernel

        ctx.save_for_backward(filters, q)
        return kernel.apply(filters, q)

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        from sdekernels.fields import filters as kernel

        filters, q = ctx.saved_tensors
        if torch.is_grad_enabled() or not kernels_apply(torch.complex64, seed):
            return tuple(differentiable_gradients(_definition, (filters, q), seed))
        return (
            kernel.filters_gradient(q, seed) if ctx.needs_input_grad[0] else None,
            kernel.spectra_gradient(filters, seed) if ctx.needs_input_grad[1] else None,
        )
