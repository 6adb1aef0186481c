"""Checks on what callers pass in and on what their functions return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def require(holds: Tensor, problem: str, repair: str = "") -> None:
    """Raise ValueError unless `holds`, whose axis 0 is the member, is true everywhere. Names the members at fault."""
    if holds.all():
        return
    if holds.ndim > 0 and len(holds) > 1:
        bad = (~holds).reshape(len(holds), -1).any(1).nonzero().flatten().tolist()
        more = f" and {len(bad) - 5} more" if len(bad) > 5 else ""
        problem += f" for member{'s' if len(bad) > 1 else ''} {', '.join(map(str, bad[:5]))}{more}"
    raise ValueError(f"{problem}. {repair}".rstrip())


def require_finite(name: str, value: Tensor) -> None:
    require(value.isfinite(), f"{name} is not finite")


def require_layout(name: str, value: Any) -> None:
    """A batch of states: a non-empty floating-point tensor with the members on axis 0."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a floating-point tensor, but is {found}.")
    if value.ndim == 0 or value.numel() == 0:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but must be non-empty, with the members on axis 0.")


def require_state(name: str, value: Any) -> None:
    require_layout(name, value)
    require_finite(name, value)


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def same_shape(name: str, value: Any, like: Tensor) -> Tensor:
    """`value`, which must have the shape of the state `like`, in the state's dtype."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is {type(value).__name__}.")
    if value.shape != like.shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but the state has shape {tuple(like.shape)}.")
    return value.to(like.dtype)


def field(name: str, value: Tensor | float, like: Tensor) -> Tensor:
    """A number, or a tensor with all the state's axes, in the state's dtype.

    Missing axes are refused: one value per member, shaped (B,), would broadcast along the last axis instead.
    """
    value = torch.as_tensor(value, dtype=like.dtype, device=like.device)
    if value.ndim not in (0, like.ndim) or not broadcasts(value.shape, like.shape):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but the state has shape {tuple(like.shape)}. "
            "Give a number, or a tensor with each of the state's axes at its full size or at size 1."
        )
    return value


def pair(name: str, value: Any, expected: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must return the pair {expected}, but returned {type(value).__name__}.")
    return value[0], value[1]
