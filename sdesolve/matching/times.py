"""One time per member, kept in float64 so that a short interval far from zero loses nothing."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..equations.time import wide_time
from .checks import require, require_finite

Times = float | Sequence[float] | np.ndarray | Tensor

BLUR = 1e-4  # the share of an interval by which rounding may move a time


def _precision(device: torch.device | str) -> torch.dtype:
    return torch.float32 if torch.device(device).type == "mps" else torch.float64  # MPS has no float64


def as_times(name: str, value: Times, device: torch.device | str) -> Tensor:
    """A finite tensor of shape () or (B,)."""
    times = torch.as_tensor(value, dtype=_precision(device), device=device)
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


def series_times(times: Times, members: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each member's times, (B, T), and which are present. NaN pads a short series, and becomes the time before it."""
    times = torch.as_tensor(times, dtype=_precision(device), device=device)
    if times.ndim not in (1, 2) or not times.numel() or (times.ndim == 2 and len(times) not in (1, members)):
        raise ValueError(f"times has shape {tuple(times.shape)}, but needs (T,) or ({members}, T).")
    times = times.expand(members, -1)
    present = ~times.isnan()
    require(present[:, 0] & ~times.isinf().any(1), "times must start with a number, and hold no infinity")
    filled = times.masked_fill(~present, -torch.inf).cummax(1).values
    require((filled == times) | ~present, "times must not fall", "Sort each series by time.")
    return filled, present


def slack(t0: Tensor, t1: Tensor) -> Tensor:
    """How far a time may miss an end of [t0, t1] and still count as that end. It may have been a float32."""
    rounding = torch.finfo(torch.float32).eps * torch.maximum(t0.abs(), t1.abs())
    return torch.minimum(rounding, 0.01 * (t1 - t0))


def is_within(t: Tensor, t0: Tensor, t1: Tensor) -> Tensor:
    margin = slack(t0, t1)
    return (t >= t0 - margin) & (t <= t1 + margin)


def require_within(t: Tensor, t0: Tensor, t1: Tensor) -> None:
    require(is_within(t, t0, t1), "t lies outside the posterior's interval [t0, t1]")


def narrowed(t: Tensor, like: Tensor, length: Tensor) -> Tensor:
    """Times in the state's dtype, but never below float32, unless that would blur an interval of this length."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    if dtype == t.dtype or torch.compiler.is_compiling():
        return t.to(dtype)
    return t.to(dtype) if (t.abs() * torch.finfo(dtype).eps <= BLUR * length).all() else t


def for_user(t: Tensor, like: Tensor) -> Tensor:
    """`narrowed` times as a posterior's function gets them. If they stayed in float64, they are rounded late."""
    return wide_time(t) if t.dtype == torch.float64 != like.dtype else t


def column(values: Tensor, like: Tensor) -> Tensor:
    """(B,) as (B, 1, ..., 1), to broadcast against the state `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))
