"""Datasets as providers arrange them, brought to the form that the rest reads: one state at each valid time."""

import re
from collections.abc import Hashable
from functools import partial

import numpy as np
import xarray as xr

from ..config.times import DAY, HOUR, Calendar, end_of
from .axes import RUNS, check_dataset, leads_in, spread_evenly, time_coordinates, time_name, valid_dates
from .fields import fields_of
from .lazy import Indices, block, lazy, merge_versions
from .names import identify, named_levels
from .plane import horizontal_dims, with_grid_coordinates
from .reader import PERIODS
from .roles import find, find_all, holds_dates, role_of, stated
from .values import range_attrs

STATIC = ("lsm", "orography")
STATIC_SAMPLE = 8  # times at which a field with one of those names is compared with its first state
_FILLED = ("valid_time_start", "valid_time_stop")  # ARCO-ERA5's attributes for the part of its time axis that has data


def as_data(data: xr.Dataset) -> xr.Dataset:
    """The data along their valid times, with members along `number`, and static fields without a time axis.

    It is lazy, and changes nothing the second time.
    """
    check_dataset(data)
    data = with_members(with_grid_coordinates(data))
    if not time_coordinates(data):
        return data
    return _with_static_fields(_by_valid_time(with_periods(_within_their_months(_filled_part(data)))))


def with_members(data: xr.Dataset) -> xr.Dataset:
    """The data with an ensemble's dimension or scalar under the name `number`."""
    name = next((name for name in find_all(data, "member") if name not in RUNS), None)
    if name is None or "number" in data.variables or "number" in data.dims or data[name].ndim > 1:
        return data
    return data.rename({data[name].dims[0] if data[name].dims else name: "number"})


def with_periods(data: xr.Dataset) -> xr.Dataset:
    """Sums over a forecast run from its start, unless GRIB messages have said otherwise."""
    if (lead := find(data, "lead")) is None or lead not in data.dims:
        return data
    for name, field in list(data.data_vars.items()):
        if stated(field, "GRIB_stepType") == "accum" and lead in field.dims and PERIODS not in field.attrs:
            data = data.assign({name: field.assign_attrs({PERIODS: np.unique(leads_in(data[lead]) / HOUR)})})
    return data


def _filled_part(data: xr.Dataset) -> xr.Dataset:
    if not set(_FILLED) <= set(data.attrs) or (name := time_name(data)) not in data.dims:
        return data
    first, last = (str(data.attrs[key]) for key in _FILLED)
    calendar, dates = Calendar(), data[name].values
    filled = (dates >= calendar.parse(first, _FILLED[0])) & (dates <= end_of(last, _FILLED[1], calendar))
    kept = np.flatnonzero(filled)
    if not len(kept):
        raise ValueError(f"The data hold values only from {first} to {last}, and none of those times is here.")
    part = data.isel({name: slice(kept[0], kept[-1] + 1)})
    part.attrs = {key: value for key, value in data.attrs.items() if not re.match("valid_time_st", key)}
    return part


def _within_their_months(data: xr.Dataset) -> xr.Dataset:
    """CESM dates a month's mean at its end, which lies in the next month. It goes to the middle of its bounds."""
    for name in find_all(data, "time"):
        time, bounds = data[name].variable, data.variables.get(stated(data[name], "bounds"))
        if bounds is not None and bounds.shape == (*time.shape, 2) and holds_dates(bounds) and holds_dates(time):
            calendar = Calendar.of(time.values.ravel()[:1])
            begins, ends = calendar.times(bounds.values).T
            if (ends == calendar.times(time.values)).all() and (ends - begins >= 28 * DAY).all():
                data = data.assign_coords(
                    {name: (time.dims, calendar.dates(begins + (ends - begins) // 2), time.attrs)}
                )
    return data


def _by_valid_time(data: xr.Dataset) -> xr.Dataset:
    dates = valid_dates(data)
    if dates.ndim > 1:
        return _along_one_axis(data, dates)
    name = dates.dims[0] if dates.dims else time_name(data)
    if name in data.coords and data.variables[name].equals(dates):
        return data
    kept = name if role_of(name, data.variables.get(name)) in ("time", "start") else "time"
    data = undated(data)
    if name in data.dims:
        data = data.rename({name: kept}) if kept != name else data
        dates = xr.Variable((kept,), np.broadcast_to(dates.values, data.sizes[kept]))
    return data.assign_coords({kept: (dates.dims, dates.values, {"standard_name": "time"})})


def undated(data: xr.Dataset) -> xr.Dataset:
    """The data without their coordinates of time and lead."""
    names = [name for name in (*time_coordinates(data), *find_all(data, "lead")) if name in data.coords]
    return data.drop_vars([*names, *(stated(data[name], "bounds") for name in names)], errors="ignore")


def _along_one_axis(data: xr.Dataset, dates: xr.Variable) -> xr.Dataset:
    """Forecasts from several starts as one series. Where they overlap, the shortest lead counts."""
    lead = find(data, "lead")
    leads = xr.Variable((), 0) if lead is None else xr.Variable(data[lead].dims, leads_in(data[lead]).astype(np.int64))
    by_lead = np.argsort(leads.set_dims(dates.sizes).values.ravel(), kind="stable")
    distinct, first = np.unique(dates.values.ravel()[by_lead], return_index=True)
    origins = dict(zip(dates.dims, np.unravel_index(by_lead[first], dates.shape), strict=True))

    data = undated(data)
    series = data.drop_dims(list(origins)).assign_coords(time=("time", distinct, {"standard_name": "time"}))
    names = [name for name, field in data.data_vars.items() if set(origins) <= set(field.dims)]
    for name in names:
        field = data[name]
        sizes = {"time": len(distinct)} | {dim: size for dim, size in field.sizes.items() if dim not in origins}
        attrs = {key: value for key, value in field.attrs.items() if key != "valid_range"} | range_attrs(field)
        series[name] = lazy(sizes, partial(_read_states, field.variable, origins), attrs)

    # GRIB has no message for the steps of its first and last forecast that lie outside the period asked for.
    def has_values(index: int) -> bool:
        return any(series[name][index].notnull().any() for name in names)

    begin = next((index for index in range(len(distinct)) if has_values(index)), 0)
    end = next((index for index in reversed(range(len(distinct))) if has_values(index)), len(distinct))
    return series.isel(time=slice(begin, end + 1))


def _read_states(variable: xr.Variable, origins: Indices, indices: Indices) -> np.ndarray:
    others = {dim: wanted for dim, wanted in indices.items() if dim != "time"}
    states = (variable.isel({dim: origin[time] for dim, origin in origins.items()}) for time in indices["time"])
    return np.stack([block(state, others) for state in states])


def _with_static_fields(data: xr.Dataset) -> xr.Dataset:
    """Copernicus gives a time axis even to the land-sea mask, and calls orography z, as it does geopotential aloft."""
    if not any(identify(str(name))[0] in (*STATIC, "z") for name in data.data_vars):
        return data
    time, fields, plane = time_name(data), fields_of(data), horizontal_dims(data)
    static = {}
    for name, field in fields.items():
        bare_z = name.lower() in ("z", "geopotential") and not named_levels(field).values
        # One state cannot show that it never changes.
        shown = data.sizes.get(time, 1) > 1 or stated(field, "GRIB_typeOfLevel") == "surface" or "lsm" in fields
        if (identify(name)[0] in STATIC or (bare_z and shown)) and is_constant(field, time, STATIC_SAMPLE):
            variable = merge_versions(field).variable
            state = variable.isel({dim: 0 for dim in variable.dims if dim not in plane})
            static[name] = "geopotential_at_surface" if bare_z else name, state
    if time not in data.dims and len(static) < len(fields):
        return data
    data = data.drop_vars(list(static)).assign(dict(static.values()))
    return undated(data) if static and len(static) == len(fields) else data


def is_constant(field: xr.DataArray, time: Hashable, most: int) -> bool:
    """Whether the field is the same at all its times, or at an even spread of `most` of them."""
    if time not in field.dims:
        return True
    variable = merge_versions(field).variable
    first = variable.isel({time: 0}).values
    others = spread_evenly(variable.sizes[time], most)[1:]
    return all(np.array_equal(first, variable.isel({time: index}).values, equal_nan=True) for index in others)
