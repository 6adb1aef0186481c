"""The times, runs and fields of a labelled dataset."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from ..config.times import show_span, show_time
from .grid import find_name, horizontal_dims
from .lazy import as_slice

TIME = ("time", "valid_time")
RUNS = ("trajectory", "number")
LEAD = "prediction_timedelta"


def time_name(data: xr.Dataset) -> Hashable:
    """The dimension or scalar coordinate that says when the data are valid."""
    if not isinstance(data, xr.Dataset):
        raise TypeError(f"The data must be an xarray Dataset, not {type(data).__name__}.")
    name = find_name(data, TIME)
    if name is None:
        raise ValueError(f"The data have no time or valid_time, only {tuple({**data.sizes, **data.coords})}.")
    return name


def times_of(data: xr.Dataset) -> np.ndarray:
    """The distinct, valid times of the data in the order stored, as a 1-d datetime64[ns] array."""
    name = time_name(data)
    times = np.atleast_1d(data[name].values)
    if not len(times):
        raise ValueError(f"The data are empty: {name!r} has length 0.")
    if times.dtype.kind != "M":
        calendar = getattr(times[0], "calendar", None)
        found = f"uses the {calendar} calendar" if calendar else f"holds {times.dtype} values, not dates"
        raise ValueError(f"The coordinate {name!r} {found}. Only dates of the standard calendar are supported.")
    if np.isnat(times).any():
        raise ValueError(f"The coordinate {name!r} has a missing value at index {np.isnat(times).argmax()}.")
    if "valid_time" in data.coords and (data["valid_time"] != data[name]).any():
        raise ValueError(f"valid_time differs from {name!r}, as in a forecast. Make valid_time the time dimension.")
    distinct, counts = np.unique(times, return_counts=True)
    if len(twice := distinct[counts > 1]):
        more = f" and {len(twice) - 3} more" if len(twice) > 3 else ""
        raise ValueError(f"Duplicate times: {', '.join(map(show_time, twice[:3]))}{more}. Keep one of each.")
    return times.astype("M8[ns]")


def at_times(data: xr.Dataset, times: np.ndarray) -> xr.Dataset:
    """The data at exactly these times, still lazy if they were."""
    name, stored = time_name(data), times_of(data)
    indices = pd.Index(stored).get_indexer(times)
    if (indices < 0).any():
        missing = times[indices < 0][0]
        raise ValueError(
            f"The data have no state at {show_time(missing)}. They run from {show_span(stored)}, and the nearest "
            f"time is {show_time(stored[np.abs(stored - missing).argmin()])}."
        )
    return data.isel({name: as_slice(indices)}) if name in data.dims else data


def spread_evenly(count: int, most: int) -> np.ndarray:
    """Up to `most` rising indices below `count`, from 0 on.

    They follow the golden ratio, since a fixed stride could land on one hour of the day every time.
    """
    return np.sort(np.argsort(np.arange(count) * (5**0.5 - 1) / 2 % 1)[:most])


def fields_of(data: xr.Dataset) -> dict[str, xr.DataArray]:
    """Every variable that has the grid's dimensions and varies in time."""
    needed = {*({time_name(data)} & set(data.dims)), *horizontal_dims(data)}
    return {str(name): data[name] for name in data.data_vars if needed <= set(data.variables[name].dims)}
