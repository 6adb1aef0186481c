"""When a layer's kernel may stand in for its definition, and how autograd follows it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

CHANNEL_MULTIPLE = 8
FEWEST_CHANNELS, FEWEST_CELLS = 16, 128
"""Smaller layers are too quick in torch to repay compiling. The batch has no say, so it cannot change a result."""


def kernels_apply(dtype: torch.dtype, *tensors: Tensor | None) -> bool:
    """Whether these are plain CPU tensors of `dtype`, which no compiler or transform is following."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    return not torch._C._len_torch_dispatch_stack() and all(
        type(x) in (Tensor, torch.nn.Parameter)
        and x.is_cpu
        and x.dtype == dtype
        and x.numel()
        and torch._C._has_storage(x)
        and forward_ad.unpack_dual(x).tangent is None
        for x in tensors
        if x is not None
    )


def field_kernels_apply(channels: int, x: Tensor, *others: Tensor | None) -> bool:
    large = x.ndim == 4 and channels >= FEWEST_CHANNELS and x.shape[2] * x.shape[3] >= FEWEST_CELLS
    return large and kernels_apply(torch.float32, x, *others) and not torch.is_autocast_enabled("cpu")


def run_kernel(
    definition: Callable[..., Tensor],
    forward: Callable[..., Tensor | tuple[Tensor, ...]],
    backward: Callable[..., Sequence[Tensor | None]],
    *inputs: Tensor | None,
) -> Tensor:
    """`definition(*inputs)`, computed by `forward(*inputs)`, which may return more tensors after the result.

    `backward(seed, needed, *inputs, *those)` gives the inputs' gradients. Higher derivatives use the definition.
    """
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return _Kernel.apply((definition, forward, backward), *inputs)
    return _as_tuple(forward(*inputs))[0]


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, functions: tuple[Callable[..., Any], ...], *inputs: Tensor | None) -> Tensor:
        ctx.definition, forward, ctx.gradients = functions
        result, *extras = _as_tuple(forward(*inputs))
        ctx.save_for_backward(*inputs, *extras)
        return result

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        needed, saved, again = ctx.needs_input_grad[1:], ctx.saved_tensors, torch.is_grad_enabled()
        with torch.autocast("cpu", enabled=False):  # as it was in the forward pass
            if not again and kernels_apply(seed.dtype, seed):
                return None, *ctx.gradients(seed, needed, *saved)
            with torch.enable_grad():
                # Views keep inputs apart where one is given twice, or depends on another.
                inputs = [x.view_as(x) if need else x for x, need in zip(saved, needed, strict=False)]
                result = ctx.definition(*inputs)
            wanted = [x for x, need in zip(inputs, needed, strict=True) if need]
            gradients = iter(torch.autograd.grad(result, wanted, seed, create_graph=again))
        return None, *(next(gradients) if need else None for need in needed)
