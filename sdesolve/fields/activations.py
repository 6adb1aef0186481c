"""Norms and nonlinearities for fields shaped (batch, channels, y, x)."""

from functools import partial

from torch import Tensor
from torch.nn import functional

from sdekernels import gating, norm

from .dispatch import CHANNEL_MULTIPLE, field_kernels_apply, run_kernel


def _has_kernel(width: int, x: Tensor, *others: Tensor) -> bool:
    return width % CHANNEL_MULTIPLE == 0 and field_kernels_apply(width, x, *others)


def bound(x: Tensor) -> Tensor:
    """x / sqrt(1 + its mean square over the channels): the identity for small x, and an RMS norm for large x."""

    def definition(x: Tensor) -> Tensor:
        return x * (1 + x.square().mean(1, keepdim=True)).rsqrt()

    if not _has_kernel(x.shape[1], x):
        return definition(x)
    return run_kernel(definition, gating.bound, lambda seed, _, x: [gating.bound(x, seed)], x)


def gate(x: Tensor) -> Tensor:
    """The first half of the channels times the second."""
    if x.shape[1] % 2:
        raise ValueError(f"x has {x.shape[1]} channels, but a gate needs an even number.")

    def definition(x: Tensor) -> Tensor:
        return Tensor.mul(*x.chunk(2, 1))

    if not _has_kernel(x.shape[1] // 2, x):
        return definition(x)
    return run_kernel(definition, gating.gate, lambda seed, _, x: [gating.gate(x, seed)], x)


def group_norm_silu(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """torch's `silu` of its `group_norm`."""

    def definition(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.silu(functional.group_norm(x, groups, weight, bias, eps))

    width = x.shape[1]
    if width % groups or not weight.shape == bias.shape == (width,) or not _has_kernel(width, x, weight, bias):
        return definition(x, weight, bias)
    return run_kernel(
        definition,
        partial(norm.forward, groups=groups, eps=eps),
        lambda seed, _, *saved: partial(norm.backward, groups=groups)(seed, *saved),
        *(x, weight, bias),
    )
