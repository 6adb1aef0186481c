"""Derivatives of a user's functions, which can themselves be differentiated.

They work in any grad mode and under the transforms of `torch.func`. All are taken in reverse mode, which covers more
operations than forward mode. Members must not interact: that is what lets one backward pass serve the whole batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from .layers import PrimitiveLayers, require_sound_graph

Tensors = tuple[Tensor, ...]
Push = Callable[[Tensor], Tensors]


def along(g: Callable[[Tensor, Tensor], Tensor], t: Tensor, y: Tensor, v: Tensor) -> Tensor:
    """The derivative of g(t, y) in the direction v of y. The tracer sees this as one operation.

    v must be computed from g(t, y), so that it requires a gradient whenever g's parameters do.
    """
    if has_torch_function_unary(y):
        return handle_torch_function(along, (y,), g, t, y, v)
    with _gradients_for(y, v):
        (value,), push = linearise("g", lambda y: (g(t, y),), y)
        return torch.zeros_like(value) if push is None else push(v.expand_as(y))[0]


def jacobian_diagonal(g: Callable[[Tensor, Tensor], Tensor], t: Tensor, y: Tensor) -> Tensor:
    """d g_i / d y_i for each member and component, like y, whatever else g_i depends on. g broadcasts to y.

    It takes one pass through g's graph for each component. The tracer sees as many calls of `along`.
    """
    value = g(t, y)
    if has_torch_function_unary(y):
        ones = torch.ones_like(y) + 0 * value  # requires a gradient whenever g does
        return sum((along(g, t, y, ones * unit) * unit for unit in unit_vectors(y)), torch.zeros_like(y))
    with _gradients_for(y, value):
        _, push = linearise("g", lambda y: (g(t, y),), y)
        total = torch.zeros_like(y)
        if push is not None:
            for unit in unit_vectors(y):
                total = total + push(unit.expand_as(y))[0] * unit
        return total


def unit_vectors(like: Tensor) -> Iterator[Tensor]:
    """Each unit vector of one member's state, (1, *state)."""
    shape = (1, *like.shape[1:])
    index = torch.arange(like.shape[1:].numel(), device=like.device).view(shape)
    for component in range(index.numel()):
        yield (index == component).to(like.dtype)


def linearise(name: str, function: Callable[[Tensor], Tensors], x: Tensor) -> tuple[Tensors, Push | None]:
    """Call `function(x)` once. Returns its outputs and their Jacobian-vector product, or None if they ignore x.

    The vector-Jacobian product is linear in its vector, so its derivative by that vector is the product we want.
    Results have a graph if grad mode is on. `name` is for error messages.
    """
    if _in_transform():
        return _linearise_in_transform(name, function, x)
    since = torch.autograd._get_sequence_nr()
    with recording():
        x = watched(x)
        with PrimitiveLayers():
            outputs = function(x)
        vectors = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        pulled = pull_back(outputs, x, vectors)
    if pulled is not None:
        require_sound_graph(name, outputs, pulled, since)
    if not torch.is_grad_enabled():
        outputs = tuple(output.detach() for output in outputs)
    if pulled is None or not pulled.requires_grad:
        return outputs, None

    def push(direction: Tensor) -> Tensors:
        keep = torch.is_grad_enabled()
        tangents = torch.autograd.grad(
            pulled, vectors, direction, create_graph=keep, retain_graph=True, allow_unused=True
        )
        return tuple(torch.zeros_like(v) if d is None else d for v, d in zip(vectors, tangents, strict=True))

    return outputs, push


def _in_transform() -> bool:
    """Under `torch.func` and `torch.compile`, only the transforms of `torch.func` may start a graph."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def _linearise_in_transform(name: str, function: Callable[[Tensor], Tensors], x: Tensor) -> tuple[Tensors, Push]:
    compiling = torch.compiler.is_compiling()  # and then there is no graph to look at
    since = 0 if compiling else torch.autograd._get_sequence_nr()

    def respelled(x: Tensor) -> Tensors:
        with PrimitiveLayers():
            return function(x)

    def checked_pull(vectors: Tensors) -> Tensor:
        (pulled,) = pull(vectors)
        if not compiling:
            require_sound_graph(name, [pulled], pulled, since)
        return pulled

    outputs, pull = torch.func.vjp(respelled, x)[:2]
    transpose = torch.func.vjp(checked_pull, tuple(torch.zeros_like(output) for output in outputs))[1]
    return outputs, lambda direction: transpose(direction)[0]


def _gradients_for(*sources: Tensor) -> torch.set_grad_enabled:
    """Turns grad mode off if none of `sources` needs a gradient, so that no result asks for one in vain."""
    needed = any(x.requires_grad for x in sources) or torch._C._are_functorch_transforms_active()
    return torch.set_grad_enabled(needed and torch.is_grad_enabled())


def recording() -> ExitStack:
    """A context that records a graph, whatever the caller's mode."""
    stack = ExitStack()
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        # Keeps this graph out of a surrounding checkpoint, which would rerun itself to fetch each saved tensor.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
    return stack


def watched(x: Tensor) -> Tensor:
    """A copy of x to take partial derivatives by. Gradients still flow through it to whatever made x."""
    return x.clone().requires_grad_()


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


def with_rates(name: str, function: Callable[[Tensor], Tensors], t: Tensor) -> tuple[Tensors, Tensors]:
    """`function(t)`, and each member's derivative by its own time."""
    outputs, push = linearise(name, function, t)
    return outputs, tuple(map(torch.zeros_like, outputs)) if push is None else push(torch.ones_like(t))


def transposed(name: str, linear: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The transpose of a linear map between tensors shaped like x, applied to x."""
    if _in_transform():
        return torch.func.vjp(linear, torch.zeros_like(x))[1](x)[0]
    with recording(), PrimitiveLayers():
        origin = torch.zeros_like(x, requires_grad=True)
        image = linear(origin)
    result = pull_back([image], origin, [x])
    if result is None:
        raise ValueError(f"{name} must be differentiable by autograd, which supplies its transpose.")
    return result
