"""Batches of Wiener paths."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np
import torch

from sdekernels import walk

from ..checks import Times, check_backend, check_memory, read_times, working_dtype
from .seeds import BACKWARDS, Seed, check_counter, make_keys, noise_place, resolve, time_bits


def wiener_paths(
    ts: Times,
    shape: int | Sequence[int],
    seed: Seed = None,
    *,
    first_member: int = 0,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """Independent standard Wiener processes at the times `ts`: shape (T, *shape), and zero at `ts[0]`.

    Axis 0 of `shape` is the member, whose path does not depend on the rest of the batch. With evenly spaced times,
    these are the paths that drive `sdeint` with the same seed and step. `dtype` and `device` default to those of a
    tensor `ts`, or else to torch's.
    """
    times, _ = read_times(ts)
    if times.ndim != 1:
        raise ValueError(f"ts must have one axis, but it has shape {times.shape}.")
    shape = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if any(length < 0 for length in shape):
        raise ValueError(f"shape must not have negative lengths, but it is {shape}.")
    if isinstance(ts, torch.Tensor):
        device = device or ts.device
        if dtype is None and ts.is_floating_point():
            dtype = ts.dtype
    dtype = dtype or torch.get_default_dtype()
    device = torch.device(device or torch.get_default_device())
    real = working_dtype(dtype, "dtype").to_real()
    members, size, count = math.prod(shape[:1]), math.prod(shape[1:]), len(times)
    check_counter(first_member, members, size)
    check_memory((count, *shape), real, device, "Ask for fewer times or members, and number them with first_member.")

    kernels, place = noise_place(device, check_backend(backend, device))
    keys = make_keys(resolve(seed, members), time_bits(times[0]), first_member, place)
    index, weights = _recurrence(times)
    index_table = torch.tensor(index, device=place)
    weight_table = torch.tensor(weights, dtype=real, device=place)
    (paths,) = walk(kernels, keys, index_table, weight_table, count, members, size)
    paths[0] = 0
    return paths.view(count, *shape).to(device, dtype)


def _recurrence(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tables with which `walk` runs W[n + 1] = W[n] + sqrt(|dt|) z[n]."""
    steps = np.arange(len(times) - 1)
    streams = np.full_like(steps, BACKWARDS if times[-1] < times[0] else 0)
    index = np.stack([steps, streams, steps + 1], 1)
    weights = np.stack([np.ones(len(steps)), np.sqrt(np.abs(np.diff(times)))], 1)
    return index, weights[:, None]
