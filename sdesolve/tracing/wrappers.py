"""The wrappers that `torch.func.grad` and `vmap` put around tensors, and take off again, out of a recorder's sight."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch._C import _functorch

is_wrapped = _functorch.is_functorch_wrapped_tensor


def current_level() -> int:
    """How many transforms are active."""
    return _functorch.maybe_current_level() or 0


def inside(x: Tensor, level: int) -> Tensor | None:
    """What x wraps, if a transform beyond `level` wrapped it."""
    return _functorch.get_unwrapped(x) if _functorch.maybe_get_level(x) > level else None


def mapped_axis(x: Tensor) -> int | None:
    """The axis of the wrapped tensor that `vmap` hides."""
    return _functorch.maybe_get_bdim(x) if _functorch.is_batchedtensor(x) else None


def innermost(x: Tensor) -> Tensor:
    while is_wrapped(x):
        x = _functorch.get_unwrapped(x)
    return x


def returned_as(x: Tensor, batched: Iterable[Tensor]) -> list[tuple[Tensor, int]]:
    """The `batched` tensors that `vmap` could have returned as x, each with the axis that it would have restored."""
    found = []
    for candidate in batched:
        hidden, axis = _functorch.get_unwrapped(candidate), _functorch.maybe_get_bdim(candidate)
        if hidden is x:
            return [(candidate, axis)]
        if x._base is not None and innermost(hidden).data_ptr() == innermost(x).data_ptr():  # a view with axes moved
            axes, layout = (list(zip(z.shape, z.stride(), strict=True)) for z in (hidden, x))
            members = axes.pop(axis)
            found += [(candidate, n) for n in range(x.dim()) if [*axes[:n], members, *axes[n:]] == layout][:1]
    return found
