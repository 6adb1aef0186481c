"""Checks on what callers pass in and on what their functions return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution


class NumericalError(ValueError, FloatingPointError):
    """A value is not finite, or a matrix is singular. Training that has diverged ends in this."""


def require(holds: Tensor, problem: str, repair: str = "", error: type[Exception] = ValueError) -> None:
    """Raise unless `holds`, whose axis 0 is the member, is true everywhere. Names the members at fault."""
    if torch.compiler.is_compiling() or holds.all():
        return
    if holds.ndim > 0 and len(holds) > 1:
        bad = (~holds).reshape(len(holds), -1).any(1).nonzero().flatten().tolist()
        more = f" and {len(bad) - 5} more" if len(bad) > 5 else ""
        problem += f" for member{'s' if len(bad) > 1 else ''} {', '.join(map(str, bad[:5]))}{more}"
    raise error(f"{problem}. {repair}".rstrip())


def require_finite(name: str, value: Tensor, repair: str = "") -> None:
    if not torch.compiler.is_compiling() and not value.detach().sum().isfinite():  # the sum is the quick look
        require(value.isfinite(), f"{name} is not finite", repair, NumericalError)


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
    value = value.to(like) if isinstance(value, Tensor) else like.new_tensor(value)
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


def checked_weights(weights: Tensor | None, like: Tensor) -> Tensor | None:
    if weights is None:
        return None
    weights = torch.as_tensor(weights, dtype=like.dtype, device=like.device)
    if not broadcasts(weights.shape, like.shape):
        raise ValueError(
            f"weights have shape {tuple(weights.shape)}, which does not broadcast to the state's, {tuple(like.shape)}."
        )
    require((weights.isfinite() & (weights >= 0)).all(), "weights must be finite and non-negative")
    return weights


def seen_entries(name: str, values: Tensor, mask: Tensor | None, present: Tensor) -> Tensor:
    """Which entries of a series, (B, T, ...), count: not NaN, not masked out, and at a time that is `present`."""
    if values.shape[:2] != present.shape:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, but needs {tuple(present.shape)} first: members, then times."
        )
    seen = ~values.isnan() & present.reshape(*present.shape, *[1] * (values.ndim - 2))
    if mask is not None:
        mask = torch.as_tensor(mask, device=values.device)
        if mask.shape == present.shape:
            mask = mask.reshape(*present.shape, *[1] * (values.ndim - 2))
        if mask.ndim != values.ndim or not broadcasts(mask.shape, values.shape):
            raise ValueError(
                f"mask has shape {tuple(mask.shape)}, but needs that of {name}, {tuple(values.shape)}, "
                f"or {tuple(present.shape)}."
            )
        require((mask == 0) | (mask == 1), "mask must hold booleans: True where a value was observed")
        seen = seen & mask.bool()
    require_finite(name, values.masked_fill(~seen, 0))
    return seen


def require_initial(initial: Any, like: Tensor) -> None:
    """A distribution of one state, or of one for each member."""
    if not isinstance(initial, Distribution):
        raise TypeError(f"initial must be a distribution of torch.distributions, but is {type(initial).__name__}.")
    shape = initial.batch_shape + initial.event_shape
    if not broadcasts(shape, like.shape):
        raise ValueError(f"initial draws shape {tuple(shape)}, but the state has shape {tuple(like.shape)}.")
