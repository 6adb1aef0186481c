"""Convolutions that wrap around periodic axes."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from sdekernels import mixing, winograd

from .dispatch import CHANNEL_MULTIPLE, field_kernels_apply, run_kernel

_KERNELS: dict[tuple[int, ...], ModuleType] = {(1, 1): mixing, (3, 3): winograd}


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor, periodic: tuple[bool, bool], residual: Tensor | None = None
) -> Tensor:
    """A 1x1 or 3x3 convolution of (batch, channels, y, x), plus `residual`, which broadcasts to the result.

    It wraps on those axes of (y, x) that are `periodic`, and sees zeros beyond the others.
    """
    if x.ndim != 4 or weight.shape[2:] not in _KERNELS or (*bias.shape, x.shape[1]) != weight.shape[:2]:
        raise ValueError(
            f"x, weight and bias have shapes {tuple(x.shape)}, {tuple(weight.shape)} and {tuple(bias.shape)}, "
            "but need (batch, inputs, y, x), (outputs, inputs, n, n) with n = 1 or 3, and (outputs,)."
        )
    outputs, inputs = weight.shape[:2]
    if residual is not None:
        residual = residual.expand(len(x), outputs, *x.shape[2:])
    definition = partial(_definition, periodic=periodic)
    if not field_kernels_apply(max(inputs, outputs), x, weight, bias, residual):
        return definition(x, weight, bias, residual)
    more_outputs, more_inputs = -outputs % CHANNEL_MULTIPLE, -inputs % CHANNEL_MULTIPLE
    if more_outputs or more_inputs:
        weight = functional.pad(weight, (0, 0, 0, 0, 0, more_inputs, 0, more_outputs))
        x = functional.pad(x, (0, 0, 0, 0, 0, more_inputs)) if more_inputs else x
        if more_outputs:
            result = convolve(x, weight, functional.pad(bias, (0, more_outputs)), periodic)[:, :outputs]
            return result if residual is None else result + residual
    forward = partial(_KERNELS[weight.shape[2:]].convolve, periodic=periodic)
    return run_kernel(definition, forward, partial(_gradients, periodic=periodic), x, weight, bias, residual)


def _definition(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, periodic: tuple[bool, bool]
) -> Tensor:
    halo = weight.shape[-1] // 2
    for axis, wraps in zip((-2, -1), periodic, strict=True):
        if wraps and halo:
            x = torch.cat([x.narrow(axis, -1, 1), x, x.narrow(axis, 0, 1)], axis)
    result = functional.conv2d(x, weight, bias, padding=[0 if wraps else halo for wraps in periodic])
    return result if residual is None else result + residual


def _gradients(
    seed: Tensor, needed: Sequence[bool], x: Tensor, weight: Tensor, *_: Tensor | None, periodic: tuple[bool, bool]
) -> list[Tensor | None]:
    kernel, seed = _KERNELS[weight.shape[2:]], seed.contiguous(memory_format=torch.channels_last)
    no_bias = x.new_zeros(x.shape[1])
    return [
        kernel.convolve(seed, weight.transpose(0, 1).flip(2, 3), no_bias, None, periodic) if needed[0] else None,
        kernel.weight_gradient(x, seed, periodic) if needed[1] else None,
        seed.sum((0, 2, 3)) if needed[2] else None,
        seed if needed[3] else None,
    ]
