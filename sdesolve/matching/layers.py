"""Layers respelled in primitive operations, so that derivatives of every order are right.

Training differentiates a derivative of the user's network. PyTorch's fused LayerNorm and InstanceNorm treat their
saved statistics as constants at that depth and give wrong gradients in silence. Fused attention has no formula at all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


def _normalise(x: Tensor, axes: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Normalise over the last `axes` axes, with statistics in float32 or better."""
    dims = tuple(range(-axes, 0))
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    y = y - y.mean(dims, keepdim=True)
    y = y * (y.square().mean(dims, keepdim=True) + eps).rsqrt()
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y.to(x.dtype)


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _normalise(input, len(normalized_shape), weight, bias, eps)


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return F.instance_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    if running_mean is not None:
        with torch.no_grad():  # only to update the running statistics
            F.instance_norm(input, running_mean, running_var, None, None, True, momentum, eps)
    axes = input.ndim - 2
    weight, bias = (None if p is None else p.reshape(-1, *[1] * axes) for p in (weight, bias))
    return _normalise(input, axes, weight, bias, eps)


_RESPELLED: dict[Callable[..., Any], Callable[..., Any]] = {
    F.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    F.instance_norm: _instance_norm,
}


class _Respell(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _RESPELLED.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def primitive_layers() -> Iterator[None]:
    """Inside, LayerNorm, InstanceNorm and attention run as primitive operations. No module is changed."""
    with sdpa_kernel(SDPBackend.MATH), _Respell():
        yield


def require_sound_graph(name: str, derivative: Tensor) -> None:
    """Refuse a first derivative whose graph holds a step that would be differentiated wrongly in silence."""
    stack: list[Any] = [derivative.grad_fn]
    seen = set()
    while stack:
        node = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        stack.extend(parent for parent, _ in node.next_functions)
        kind = node.name()
        if kind.endswith("::Error"):
            raise ValueError(f"{name} holds a once-differentiable operation, but matching differentiates it twice.")
        if "LayerNormBackwardBackward" in kind:
            raise ValueError(f"{name} holds a LayerNorm inside TorchScript, whose gradients are wrong. Run it eagerly.")
        if "BatchNormBackwardBackward" in kind and getattr(node, "_saved_train", True):
            raise ValueError(
                f"{name} normalises by batch statistics (BatchNorm in training mode, or InstanceNorm inside "
                "TorchScript), which matching cannot differentiate member by member. Use GroupNorm or LayerNorm."
            )
