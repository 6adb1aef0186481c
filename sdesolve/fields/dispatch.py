"""When a layer's kernel may stand in for its definition."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad


def kernels_apply(dtype: torch.dtype, *tensors: Tensor) -> bool:
    """Whether these are plain CPU tensors of `dtype`, which no compiler or transform is following."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return all(
        type(x) in (Tensor, torch.nn.Parameter)
        and x.is_cpu
        and x.dtype == dtype
        and forward_ad.unpack_dual(x).tangent is None
        for x in tensors
    )


def differentiable_gradients(
    definition: Callable[..., Tensor], inputs: Sequence[Tensor | None], seed: Tensor
) -> list[Tensor | None]:
    """A backward pass by the definition, for callers who will differentiate it again."""
    with torch.enable_grad():
        views = [x if x is None else x.view_as(x) for x in inputs]  # one input may be given twice, or depend on another
        needed = [x for x in views if x is not None and x.requires_grad]
        result = definition(*views)
    gradients = iter(torch.autograd.grad(result, needed, seed, create_graph=torch.is_grad_enabled()))
    return [next(gradients) if x is not None and x.requires_grad else None for x in views]
