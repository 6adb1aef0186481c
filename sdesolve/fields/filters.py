"""Linear maps between the channels of spectra."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sdekernels import filters as kernel

from .dispatch import kernels_apply, run_kernel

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
        return run_kernel(_definition, kernel.apply, _gradients, filters, q)
    return _definition(filters, q)


def _definition(filters: Tensor, q: Tensor) -> Tensor:
    return (filters * q[:, None]).sum(2)


def _gradients(seed: Tensor, needed: Sequence[bool], filters: Tensor, q: Tensor) -> list[Tensor | None]:
    return [
        kernel.filters_gradient(q, seed) if needed[0] else None,
        kernel.spectra_gradient(filters, seed) if needed[1] else None,
    ]
