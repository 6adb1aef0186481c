"""The times, runs and fields of a labelled dataset."""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from ..times import show_time
from .grid import find_name, horizontal_dims

TIME = ("time", "valid_time")
RUNS = ("trajectory", "number")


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


def fields_of(data: xr.Dataset) -> dict[str, xr.DataArray]:
    """Every variable that has the grid's dimensions and varies in time."""
    needed = {*({time_name(data)} & set(data.dims)), *horizontal_dims(data)}
    return {str(name): data[name] for name in data.data_vars if needed <= set(data.variables[name].dims)}
