"""The states between those of a dataset."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
import xarray as xr

from ..config.times import Duration, Time, parse_duration, parse_time, show_duration, show_span, show_time
from ..data.axes import RUNS, at_times, time_name, times_of
from ..storage.sizes import require_memory
from .ensemble import batch_size

if TYPE_CHECKING:
    from ..model.model import Model


def interpolate(
    model: "Model", data: xr.Dataset, times: Time | Iterable[Time] | None, step: Duration | None
) -> xr.Dataset:
    known = np.sort(times_of(data))
    firsts = known[np.isin(known + model.interval, known)]
    if not len(firsts):
        raise ValueError(f"No two times of the data are {show_duration(model.interval)} apart, the model's interval.")
    runs = tuple(data.sizes.get(dim, 1) for dim in RUNS)
    wanted = _wanted(known, times, step, 4 * math.prod((*runs, *model.layout.shape)))

    exact = np.isin(wanted, known)
    before = firsts[(np.searchsorted(firsts, wanted, "right") - 1).clip(min=0)]
    inside = exact | ((before < wanted) & (wanted < before + model.interval))
    if step is None and not inside.all():
        raise ValueError(
            f"{show_time(wanted[~inside][0])} does not lie between two states that are "
            f"{show_duration(model.interval)} apart. The data run from {show_span(known)}, perhaps with gaps."
        )
    wanted, before, exact = wanted[inside], before[inside], exact[inside]

    needed = np.unique(np.concatenate([wanted[exact], before[~exact], before[~exact] + model.interval]))
    states = np.stack([start.states for start in model.starts(at_times(data, needed))])
    states = states.reshape(runs[0], len(needed), *states.shape[1:])
    values = np.empty((runs[0], len(wanted), *states.shape[2:]), np.float32)
    values[:, exact] = states[:, np.searchsorted(needed, wanted[exact])]
    _fill(model, values, wanted, {index: before[index] for index in np.flatnonzero(~exact)}, states, needed)

    name = str(time_name(data))
    result = model.layout.label(values, ("trajectory", name, "number"), data).assign_coords({name: wanted})
    result = result.squeeze([dim for dim in RUNS if dim not in data.dims])
    return result.assign_coords({dim: data[dim].variable for dim in RUNS if dim in data.coords})


def _wanted(known: np.ndarray, times: Time | Iterable[Time] | None, step: Duration | None, size: int) -> np.ndarray:
    """The distinct rising times that were asked for, if states of `size` bytes at all of them fit in memory."""
    if step is not None and times is None:
        if not (stride := parse_duration(step, "step")):
            raise ValueError(f"step is {step!r}, but must be at least one second.")
        count = int((known[-1] - known[0]) // stride) + 1
        require_memory(count * size, f"{count:,} times", "Give a longer step, or fewer of the data.")
        return known[0] + np.arange(count) * stride
    if times is None or step is not None:
        raise ValueError("Give either times or step.")
    listed = np.atleast_1d(times) if isinstance(times, xr.DataArray) else times
    listed = [listed] if isinstance(listed, str) or not isinstance(listed, Iterable) else list(listed)
    if not listed:
        raise ValueError("times is empty.")
    require_memory(len(listed) * size, f"{len(listed):,} times", "Give fewer.")
    return np.unique([parse_time(time, "A time") for time in listed])


@torch.no_grad()
def _fill(
    model: "Model",
    values: np.ndarray,
    wanted: np.ndarray,
    before: dict[np.intp, np.datetime64],
    states: np.ndarray,
    times: np.ndarray,
) -> None:
    """Set `values` at each index in `before` from the pair of `states` that starts then.

    Both are (trajectory, time, number, channel, y, x), at the times `wanted` and `times`.
    """
    targets = defaultdict(list)
    for index, first in before.items():
        targets[first].append(index)
    alike = defaultdict(list)  # Pairs that are cut at the same fractions share a batch.
    for first, places in targets.items():
        alike[tuple((wanted[places] - first) / model.interval)].append(first)

    device = model.dynamics.device
    for fractions, firsts in alike.items():
        rows = itertools.product(range(states.shape[0]), firsts, range(states.shape[2]))
        while batch := list(itertools.islice(rows, batch_size(device, states.shape))):
            runs, starts, numbers = map(np.array, zip(*batch, strict=True))
            ends = (states[runs, np.searchsorted(times, end), numbers] for end in (starts, starts + model.interval))
            left, right = (torch.from_numpy(end).to(device) for end in ends)
            inner = model.dynamics.between(left, right, starts, np.array(fractions)).cpu().numpy()
            if not (finite := np.isfinite(inner).all((0, 2, 3, 4))).all():
                raise FloatingPointError(f"The states after {show_time(starts[~finite][0])} are not finite.")
            values[runs, np.array([targets[start] for start in starts]).T, numbers] = inner
