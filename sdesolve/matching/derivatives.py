"""Derivatives of a user's functions that can themselves be differentiated, also under `torch.no_grad`.

All are taken in reverse mode, which covers more operations than forward mode. Members must not interact:
that is what lets one backward pass serve the whole batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .layers import primitive_layers, require_sound_graph

Tensors = tuple[Tensor, ...]


@contextmanager
def recording(name: str) -> Iterator[None]:
    """Record a graph, whatever the caller's grad mode."""
    if torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"Matching needs a derivative of {name}, which torch.inference_mode() forbids. Use torch.no_grad() "
            "(in Lightning, Trainer(inference_mode=False))."
        )
    with torch.enable_grad():
        yield


def watched(x: Tensor) -> Tensor:
    """A copy of x to take partial derivatives by. Gradients still flow through it to whatever made x."""
    return x.clone() if x.requires_grad else x.clone().requires_grad_()


def pull_back(outputs: Sequence[Tensor], x: Tensor, cotangents: Sequence[Tensor]) -> Tensor | None:
    """The vector-Jacobian product, or None if no output depends on x. It has a graph if grad mode is on."""
    live = [i for i, output in enumerate(outputs) if output.requires_grad]
    if not live:
        return None
    return torch.autograd.grad(
        [outputs[i] for i in live],
        x,
        [cotangents[i] for i in live],
        create_graph=torch.is_grad_enabled(),
        retain_graph=True,
        allow_unused=True,
    )[0]


def linearise(
    name: str, function: Callable[[Tensor], Tensors], x: Tensor
) -> tuple[Tensors, Callable[[Tensor], Tensors] | None]:
    """Call `function(x)` once. Returns its outputs and their Jacobian-vector product, or None if they ignore x.

    The vector-Jacobian product is linear in its vector, so its derivative by that vector is the product we want.
    """
    with recording(name):
        x = watched(x)
        with primitive_layers():
            outputs = function(x)
        vectors = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        pulled = pull_back(outputs, x, vectors)
    if not torch.is_grad_enabled():
        outputs = tuple(output.detach() for output in outputs)
    if pulled is None or not pulled.requires_grad:
        return outputs, None
    require_sound_graph(name, pulled)

    def push(direction: Tensor) -> Tensors:
        keep = torch.is_grad_enabled()
        tangents = torch.autograd.grad(
            pulled, vectors, direction, create_graph=keep, retain_graph=True, allow_unused=True
        )
        return tuple(torch.zeros_like(v) if d is None else d for v, d in zip(vectors, tangents, strict=True))

    return outputs, push


def with_rates(name: str, function: Callable[[Tensor], Tensors], t: Tensor) -> tuple[Tensors, Tensors]:
    """`function(t)`, and each member's derivative by its own time."""
    outputs, push = linearise(name, function, t)
    return outputs, tuple(map(torch.zeros_like, outputs)) if push is None else push(torch.ones_like(t))


def transposed(name: str, linear: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The transpose of a linear map between tensors shaped like x, applied to x."""
    with recording(name):
        origin = torch.zeros_like(x, requires_grad=True)
        image = linear(origin)
    result = pull_back([image], origin, [x])
    if result is None:
        raise ValueError(f"{name} must be differentiable by autograd, which supplies its transpose.")
    return result


def unit_vectors(like: Tensor) -> Iterator[Tensor]:
    """For each component of the state, a batch in which every member is that unit vector."""
    for index in range(like[0].numel()):
        unit = like.new_zeros(len(like), like[0].numel())
        unit[:, index] = 1
        yield unit.reshape(like.shape)
