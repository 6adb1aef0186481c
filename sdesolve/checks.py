"""Checks of the arguments that several public functions share."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from sdekernels import unavailable

type Times = torch.Tensor | np.ndarray | Sequence[Any]


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def transformed(y: torch.Tensor) -> bool:
    """Whether torch.func, forward-mode autograd, a compiler or a tensor subclass needs to see every operation."""
    return (
        type(y) not in (torch.Tensor, torch.nn.Parameter)
        or torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def positive(name: str, value: Any) -> float:
    if getattr(value, "requires_grad", False):
        raise ValueError(f"{name} must not require a gradient.")
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be one number, not {value!r}.") from None
    if not 0 < number < math.inf:
        hint = " To go back in time, give decreasing ts." if name == "dt" and number < 0 else ""
        raise ValueError(f"{name} must be positive and finite, but it is {number}.{hint}")
    return number


def _listed(ts: Any) -> Any:
    """Times as plain numbers, from a tensor or from lists that may hold tensors."""
    if isinstance(ts, torch.Tensor):
        if ts.requires_grad or torch.autograd.forward_ad.unpack_dual(ts).tangent is not None:
            raise ValueError("ts must not require a gradient. To differentiate by a horizon, rescale time in f and g.")
        return ts.tolist() if ts.numel() < 64 else ts.cpu().double().numpy()
    if isinstance(ts, Sequence) and not isinstance(ts, str):
        return [x if type(x) is float else _listed(x) for x in ts]
    return ts.tolist() if isinstance(ts, np.generic) else ts


def read_times(ts: Times) -> tuple[np.ndarray, float]:
    """Times as float64, strictly monotonic along axis 0, and the relative precision that they came in."""
    times = np.array(_listed(ts))
    if times.dtype.kind not in "fiu":
        raise TypeError(f"ts must hold numbers, not {times.dtype}.")
    if isinstance(ts, torch.Tensor):
        precision = torch.finfo(ts.dtype).eps if ts.is_floating_point() else 0.0
    else:
        precision = float(np.finfo(times.dtype).eps) if times.dtype.kind == "f" else 0.0
    times = times.astype(np.float64, copy=False)
    if times.ndim not in (1, 2) or not len(times):
        raise ValueError(f"ts must have shape (T,) or (T, members), with T > 0, but it has shape {times.shape}.")
    if times.ndim == 1 and math.isfinite(times[-1] - times[0]) and (times[1:] > times[:-1]).all():
        return times, max(precision, 2.0**-52)  # the usual case, in one pass
    if not np.isfinite(times).all():
        at = np.argwhere(~np.isfinite(times))[0]
        raise ValueError(f"ts must be finite, but ts{at.tolist()} is {times[tuple(at)]}.")
    gaps = times[1:] - times[:-1]
    if not ((gaps > 0).all() or (gaps < 0).all()):
        at = np.argwhere(gaps * np.sign(gaps.flat[0]) <= 0)[0]
        pair = times[at[0] : at[0] + 2, *at[1:]].tolist()
        raise ValueError(f"ts must rise or fall strictly, but at index {at[0]} it goes from {pair[0]} to {pair[1]}.")
    return times, max(precision, 2.0**-52)


def working_dtype(dtype: torch.dtype, name: str) -> torch.dtype:
    """The dtype that arithmetic is done in: at least single precision."""
    if not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"{name} must be floating point, not {dtype}.")
    return dtype if dtype.itemsize >= 4 else torch.float32


def check_backend(backend: str, device: torch.device) -> str | None:
    """The compiled back end that was asked for by name, if any."""
    check_choice("backend", backend, ("auto", "torch", "numba", "triton"))
    if backend in ("auto", "torch"):
        return None
    if reason := unavailable(backend, device):
        raise ValueError(f"backend={backend!r} cannot run: {reason}.")
    return backend


@functools.cache
def _memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def check_memory(shape: Sequence[int], dtype: torch.dtype, device: torch.device, advice: str) -> None:
    """Refuse at once a result that is larger than the device's whole memory."""
    needed = math.prod(shape) * dtype.itemsize
    if needed > _memory(device):
        raise MemoryError(
            f"The result would have shape {tuple(shape)} and take {needed / 1e9:,.0f} GB, but {device} has "
            f"{_memory(device) / 1e9:,.0f} GB. {advice}"
        )
