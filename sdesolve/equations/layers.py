"""Layers respelled in primitive operations, so that derivatives of every order are right.

Training differentiates a derivative of the user's network. PyTorch's fused LayerNorm and InstanceNorm treat their
saved statistics as constants at that depth and give wrong gradients in silence. Fused attention has no formula at all.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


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


def _unfused(attention: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            return attention(*args, **kwargs)

    return call


_RESPELLED: dict[Callable[..., Any], Callable[..., Any]] = {
    F.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    F.instance_norm: _instance_norm,
    F.scaled_dot_product_attention: _unfused(F.scaled_dot_product_attention),
    F.multi_head_attention_forward: _unfused(F.multi_head_attention_forward),
}


class PrimitiveLayers(TorchFunctionMode):
    """Inside, LayerNorm, InstanceNorm and attention run as primitive operations. No module is changed.

    An operation that must save a tensor made in inference mode, which autograd refuses, gets a copy.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = _RESPELLED.get(func, func)
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if "Inference tensors cannot be saved" not in str(error):
                raise
        args, kwargs = tree_map_only(Tensor, _ordinary, (args, kwargs or {}))
        return func(*args, **kwargs)


def _ordinary(x: Tensor) -> Tensor:
    return x.clone() if x.is_inference() else x


def _nodes(tensors: Sequence[Tensor], since: int = 0) -> Iterator[Any]:
    """The graph behind some tensors, back to the node that this thread numbered `since`."""
    stack: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while stack:
        node = stack.pop()
        if node not in seen and node._sequence_nr() >= since:
            seen.add(node)
            yield node
            for parent, _ in node.next_functions:
                stack.append(parent)


def require_sound_graph(name: str, outputs: Sequence[Tensor], derivative: Tensor, since: int) -> None:
    """Refuse a first derivative of `outputs` that holds a step which would be differentiated wrongly in silence.

    The derivative's graph reaches through all earlier steps of a solve, so it is searched only if the nodes that
    the call itself made, from number `since` on, hold a suspect.
    """
    if not any("Norm" in node.name() or isinstance(node, BackwardCFunction) for node in _nodes(outputs, since)):
        return
    with_gradients = torch.is_grad_enabled()
    for node in _nodes([derivative], since if derivative.is_cpu else 0):  # a GPU's backward thread counts apart
        kind = node.name()
        if kind.endswith("::Error"):
            raise ValueError(f"{name} holds a once-differentiable operation, but must be differentiated twice.")
        if with_gradients and "LayerNormBackwardBackward" in kind:
            raise ValueError(f"{name} holds a LayerNorm inside TorchScript, whose gradients are wrong. Run it eagerly.")
        if with_gradients and "BatchNormBackwardBackward" in kind and getattr(node, "_saved_train", True):
            raise ValueError(
                f"{name} normalises by batch statistics (BatchNorm in training mode, or InstanceNorm inside "
                "TorchScript), which cannot be differentiated member by member. Use GroupNorm or LayerNorm."
            )


def leaves(tensor: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from `tensor` would give a gradient."""
    return [node.variable for node in _nodes([tensor]) if hasattr(node, "variable")]
