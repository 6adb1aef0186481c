"""The times and runs of a labelled dataset."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..config.times import DAY, MONTH, SECOND, Calendar
from .lazy import as_slice
from .roles import Labelled, find, find_all, holds_dates, stated
from .units import scale_and_offset

RUNS = ("trajectory", "number")
LEAD = "prediction_timedelta"
ROUND_SECONDS = (1, 60, 300, 600, 1800, 3600)  # Imprecise dates go to the largest multiple within their reach.
PRINTED_DAY = 5  # seconds: the error of days that were written to four decimals
# The units of leads that UDUNITS lacks, or takes for parts of a tropical year
_LEAD_UNITS = {"month": MONTH, "season": 3 * MONTH, "year": 12 * MONTH, "pentad": 5 * DAY}


def time_coordinates(data: Labelled) -> list[Hashable]:
    """Those that say they hold times or, failing that, any of dates, such as WRF's XTIME along a bare dimension."""
    names, variables = [*find_all(data, "time"), *find_all(data, "start")], data.coords.variables
    with_values = [name for name in names if name in variables]
    return with_values or [name for name, each in variables.items() if each.ndim < 2 and holds_dates(each)] or names


def check_dataset(data: xr.Dataset) -> None:
    if not isinstance(data, xr.Dataset):
        raise TypeError(f"The data must be an xarray Dataset, not {type(data).__name__}.")


def time_name(data: xr.Dataset) -> Hashable:
    """The dimension along which the data's states follow one another, or else the scalar that dates the one state."""
    check_dataset(data)
    if not (names := time_coordinates(data)):
        raise ValueError(f"The data have no time or valid_time, only {tuple({**data.sizes, **data.coords})}.")
    dims = list(dict.fromkeys(dim for name in names for dim in data[name].dims))
    if len(long := [dim for dim in dims if data.sizes[dim] != 1]) > 1:
        raise ValueError(f"The data's times lie along {long}, as a forecast's do. Select one start or one lead.")
    return (long or dims or sorted(names, key=lambda name: name != "time"))[0]


def start_and_valid(data: xr.Dataset) -> tuple[Hashable | None, Hashable | None]:
    """The coordinates that say when a forecast starts, and when the data are valid. Either may be absent."""
    start, lead = find(data, "start"), find(data, "lead")
    times = [name for name in time_coordinates(data) if name not in find_all(data, "start")]
    times.sort(key=lambda name: (name != "valid_time", name in data.dims))
    if start is not None or not times:
        return start, next(iter(times), None)
    if len(times) > 1:
        return times[1], times[0]
    # Beside a lead, `time` is the start by wide custom, unless both bear CF's names and so say otherwise.
    says_valid = times[0] == "valid_time" or (
        stated(data[times[0]], "standard_name") == "time" and lead and stated(data[lead], "standard_name")
    )
    return (None, times[0]) if lead is None or says_valid else (times[0], None)


def dates_in(coordinate: xr.DataArray) -> np.ndarray:
    """The dates that a coordinate holds, without the errors of storing them as floats."""
    name, dates = coordinate.name, np.asarray(coordinate.variable.values)
    if not dates.size:
        raise ValueError(f"The data are empty: {name!r} has length 0.")
    if not holds_dates(coordinate.variable):
        raise ValueError(
            f"The coordinate {name!r} holds {dates.dtype} values, not dates. "
            "Give it units such as 'hours since 2000-01-01'."
        )
    if (absent := pd.isna(dates.ravel())).any():
        raise ValueError(f"The coordinate {name!r} has a missing value at index {absent.argmax()}.")
    if np.dtype(coordinate.encoding.get("dtype", int)).kind != "f":
        return dates
    calendar = Calendar.of(dates.ravel()[:1])
    times = calendar.times(dates)
    reach = _imprecision(times, coordinate.encoding, calendar)
    seconds = rounded = times.astype(np.int64)
    for step in ROUND_SECONDS:
        nearest = (seconds + step // 2) // step * step
        rounded = np.where(np.abs(nearest - seconds) <= reach, nearest, rounded)
    unchanged = dates.dtype.kind == "O" and (rounded == seconds).all()  # Making cftime objects is slow.
    return dates if unchanged else calendar.dates(rounded.astype("M8[s]"))


def _imprecision(times: np.ndarray, encoding: Mapping[Any, Any], calendar: Calendar) -> np.ndarray | float:
    """The seconds by which times that were stored as floats may be off."""
    units = encoding.get("units", "")
    unit_seconds, _ = scale_and_offset(units.partition(" since ")[0], "s") or (0, 0)
    printed = PRINTED_DAY if unit_seconds >= 86_400 else 0
    if encoding["dtype"] != np.float32 or not unit_seconds:
        return printed
    origin = xr.decode_cf(xr.Dataset({"origin": ((), 0, {"units": units, "calendar": calendar.name})}))["origin"]
    stored = (times - calendar.times(origin.values)) / SECOND / unit_seconds
    return max(1, printed) + unit_seconds * np.spacing(np.abs(stored).astype(np.float32))


def leads_in(coordinate: xr.DataArray) -> np.ndarray:
    """The lead times that a coordinate holds, as timedelta64[s]."""
    values, units = np.asarray(coordinate.variable.values), stated(coordinate, "units")
    if values.dtype.kind == "m":
        seconds = values / SECOND
    elif values.dtype.kind in "iuf" and (length := _LEAD_UNITS.get(units.lower().removesuffix("s"))):
        seconds = values * (length / SECOND)
    elif values.dtype.kind in "iuf" and (line := scale_and_offset(units, "s")):
        seconds = values * np.float64(line[0])
    elif values.dtype.kind in "iuf" and not values.any():
        seconds = values
    else:
        raise ValueError(f"The lead times {coordinate.name!r} have no unit of time. Give them one, such as 'hours'.")
    if not values.size or not np.isfinite(seconds).all():
        raise ValueError(f"The lead times {coordinate.name!r} are empty, or have a missing value.")
    return np.rint(seconds).astype(np.int64) * SECOND


def valid_dates(data: xr.Dataset) -> xr.Variable:
    """When each state is valid, along whichever dimensions that takes."""
    (start, valid), lead = start_and_valid(data), find(data, "lead")
    source = data[start if valid is None else valid]
    dates = xr.Variable(source.dims, dates_in(source))
    if valid is not None or lead is None or not (leads := leads_in(data[lead])).any():
        return dates
    in_months = not (leads % MONTH).any()
    calendar = Calendar(Calendar.of(dates.values.ravel()[:1]).name, (0, 0) if in_months else None)
    starts = xr.Variable(dates.dims, calendar.times(dates.values).astype(np.int64))
    seconds = starts + xr.Variable(data[lead].dims, leads.astype(np.int64))
    return xr.Variable(seconds.dims, calendar.dates(seconds.values.astype("M8[s]")))


def dates_of(data: xr.Dataset) -> np.ndarray:
    """The date at which each state is valid, in the order stored: datetime64 or cftime objects."""
    name, dates = time_name(data), valid_dates(data)
    if others := [dim for dim, size in dates.sizes.items() if dim != name and size > 1]:
        raise ValueError(f"The data hold several leads, along {others[0]!r}, as a forecast does. Select one.")
    return np.broadcast_to(dates.values.ravel(), data.sizes.get(name, 1))


def calendar_of(data: xr.Dataset) -> Calendar:
    return Calendar.of(dates_of(data))


def times_of(data: xr.Dataset, calendar: Calendar) -> np.ndarray:
    """The distinct times of the data's states in the order stored, on the line of `calendar`."""
    times = calendar.times(dates_of(data))
    check_distinct(times, calendar)
    return times


def check_distinct(times: np.ndarray, calendar: Calendar) -> None:
    distinct, counts = np.unique(times, return_counts=True)
    if len(twice := distinct[counts > 1]):
        more = f" and {len(twice) - 3} more" if len(twice) > 3 else ""
        repair = "Monthly data are needed, with one state in each month." if calendar.monthly else "Keep one of each."
        raise ValueError(f"Duplicate times: {', '.join(map(calendar.show, twice[:3]))}{more}. {repair}")


def at_times(data: xr.Dataset, times: np.ndarray, calendar: Calendar) -> xr.Dataset:
    """The data at exactly these times, still lazy if they were."""
    name, stored = time_name(data), times_of(data, calendar)
    indices = pd.Index(stored.astype(np.int64)).get_indexer(times.astype("M8[s]").astype(np.int64))
    if (indices < 0).any():
        missing = times[indices < 0][0]
        raise ValueError(
            f"The data have no state at {calendar.show(missing)}. They run from {calendar.span(stored)}, and the "
            f"nearest time is {calendar.show(stored[np.abs(stored - missing).argmin()])}."
        )
    return data.isel({name: as_slice(indices)}) if name in data.dims else data


def spread_evenly(count: int, most: int) -> np.ndarray:
    """Up to `most` rising indices below `count`, from 0 on.

    They follow the golden ratio, since a fixed stride could land on one hour of the day every time.
    """
    return np.sort(np.argsort(np.arange(count) * (5**0.5 - 1) / 2 % 1)[:most])
