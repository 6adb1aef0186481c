"""One time per member, kept in float64 so that a short interval far from zero loses nothing."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .checks import require, require_finite

Times = float | Sequence[float] | np.ndarray | Tensor


def as_times(name: str, value: Times, device: torch.device | str) -> Tensor:
    """A finite tensor of shape () or (B,)."""
    dtype = torch.float32 if torch.device(device).type == "mps" else torch.float64  # MPS has no float64
    times = torch.as_tensor(value, dtype=dtype, device=device)
    if times.ndim > 1:
        raise ValueError(f"{name} has shape {tuple(times.shape)}, but must be a number or one time per member, (B,).")
    require_finite(name, times)
    return times


def per_member(name: str, value: Times, like: Tensor) -> Tensor:
    """Shape (B,), on the device of the state `like`."""
    times = as_times(name, value, like.device)
    if times.numel() not in (1, len(like)):
        raise ValueError(f"{name} holds {times.numel()} times, but the state has {len(like)} members on axis 0.")
    return times.expand(len(like))


def require_within(t: Tensor, t0: Tensor, t1: Tensor) -> None:
    slack = torch.finfo(torch.float32).eps * torch.maximum(t0.abs(), t1.abs())  # t may have been a float32
    require((t >= t0 - slack) & (t <= t1 + slack), "t lies outside the posterior's interval [t0, t1]")


def narrowed(t: Tensor, like: Tensor) -> Tensor:
    """Times as a user's function gets them: in the state's dtype, but never below float32."""
    return t.to(torch.promote_types(like.dtype, torch.float32))


def column(values: Tensor, like: Tensor) -> Tensor:
    """(B,) as (B, 1, ..., 1), to broadcast against the state `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))
