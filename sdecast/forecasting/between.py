"""The states between those of a dataset."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
import xarray as xr

from ..config.times import Calendar, Duration, Time, parse_duration, show_duration
from ..data.axes import RUNS, at_times, time_name, times_of
from ..data.conventions import as_data
from ..data.regrid import regridded
from ..nets.forecaster import Forecaster
from ..storage.sizes import require_memory
from .ensemble import batch_size
from .starts import read_starts


def interpolate(
    dynamics: Forecaster, data: xr.Dataset, times: Time | Iterable[Time] | None, step: Duration | None
) -> xr.Dataset:
    layout, interval, calendar = dynamics.layout, dynamics.blueprint.interval, dynamics.layout.calendar
    data = regridded(as_data(data), layout)
    known = np.sort(times_of(data, calendar))
    firsts = known[np.isin(known + interval, known)]
    if not len(firsts):
        raise ValueError(f"No two times of the data are {show_duration(interval)} apart, the model's interval.")
    runs = tuple(data.sizes.get(dim, 1) for dim in RUNS)
    wanted = _wanted(known, times, step, 4 * math.prod((*runs, *layout.shape)), calendar)

    exact = np.isin(wanted, known)
    before = firsts[(np.searchsorted(firsts, wanted, "right") - 1).clip(min=0)]
    inside = exact | ((before < wanted) & (wanted < before + interval))
    if step is None and not inside.all():
        raise ValueError(
            f"{calendar.show(wanted[~inside][0])} does not lie between two states that are "
            f"{show_duration(interval)} apart. The data run from {calendar.span(known)}, perhaps with gaps."
        )
    wanted, before, exact = wanted[inside], before[inside], exact[inside]

    needed = np.unique(np.concatenate([wanted[exact], before[~exact], before[~exact] + interval]))
    states = _read(dynamics, at_times(data, needed, calendar))
    values = np.empty((runs[0], len(wanted), runs[1], *layout.shape), np.float32)
    values[:, exact] = states[:, np.searchsorted(needed, wanted[exact]), :, dynamics.given.forced :]
    _fill(dynamics, values, wanted, {index: before[index] for index in np.flatnonzero(~exact)}, states, needed)

    name = str(time_name(data))
    result = layout.label(values, ("trajectory", name, "number"), data).assign_coords({name: calendar.dates(wanted)})
    result = result.squeeze([dim for dim in RUNS if dim not in data.dims])
    return result.assign_coords({dim: data[dim].variable for dim in RUNS if dim in data.coords})


def _wanted(
    known: np.ndarray, times: Time | Iterable[Time] | None, step: Duration | None, size: int, calendar: Calendar
) -> np.ndarray:
    """The distinct rising times that were asked for, if states of `size` bytes at all of them fit in memory."""
    if step is not None and times is None:
        if not (stride := parse_duration(step, "step", calendar)):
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
    return np.unique([calendar.parse(time, "A time") for time in listed])


def _read(dynamics: Forecaster, data: xr.Dataset) -> np.ndarray:
    """The forcing's channels, if any, and then the state's: (trajectory, time, number, channel, y, x)."""
    states = np.stack([start.states for start in read_starts(dynamics, data)])
    states = states.reshape(data.sizes.get("trajectory", 1), -1, *states.shape[1:])
    forcing = dynamics.blueprint.forcing
    return states if forcing is None else np.concatenate([forcing.read(data).swapaxes(1, 2), states], 3)


@torch.no_grad()
def _fill(
    dynamics: Forecaster,
    values: np.ndarray,
    wanted: np.ndarray,
    before: dict[np.intp, np.datetime64],
    states: np.ndarray,
    times: np.ndarray,
) -> None:
    """Set `values` at each index in `before` from the pair of `states` that starts then.

    Both are (trajectory, time, number, channel, y, x), at the times `wanted` and `times`.
    """
    interval, given = dynamics.blueprint.interval, dynamics.given
    targets = defaultdict(list)
    for index, first in before.items():
        targets[first].append(index)
    alike = defaultdict(list)  # Pairs that are cut at the same fractions share a batch.
    for first, places in targets.items():
        alike[tuple((wanted[places] - first) / interval)].append(first)

    for fractions, firsts in alike.items():
        rows = itertools.product(range(states.shape[0]), firsts, range(states.shape[2]))
        while batch := list(itertools.islice(rows, batch_size(dynamics))):
            runs, starts, numbers = map(np.array, zip(*batch, strict=True))
            ends = [states[runs, np.searchsorted(times, end), numbers] for end in (starts, starts + interval)]
            pairs = torch.from_numpy(np.stack(ends, 1)).to(dynamics.device)
            left, right = pairs[:, :, given.forced :].unbind(1)
            driving = [pairs[:, :, : given.features]] if given.features else []
            inner = dynamics.between(left, right, starts, np.array(fractions), *driving).cpu().numpy()
            if not (finite := np.isfinite(inner).all((0, 2, 3, 4))).all():
                time = dynamics.layout.calendar.show(starts[~finite][0])
                raise FloatingPointError(f"The states after {time} are not finite.")
            values[runs, np.array([targets[start] for start in starts]).T, numbers] = inner
