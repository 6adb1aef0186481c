"""The variables of a dataset that are fields: those on its grid that vary in time."""

import warnings
from collections.abc import Hashable

import xarray as xr

from .axes import RUNS, time_name
from .levels import OWN_KIND, OWN_LEVELS, levels_of
from .names import identify
from .plane import horizontal_dims, with_grid_coordinates
from .roles import find_all, stated


def fields_of(data: xr.Dataset) -> dict[str, xr.DataArray]:
    """Every variable that has the grid's dimensions and varies in time."""
    time, data = time_name(data), with_grid_coordinates(data)
    needed = {*({time} & set(data.dims)), *horizontal_dims(data)}
    variables = {name: variable for name, variable in data.data_vars.variables.items() if needed <= set(variable.dims)}
    fields = {str(name): data[name] for name in variables}
    if not (shared := [name for name in find_all(data, "level") if data[name].size == 1]):
        return fields
    listed = {name for variable in variables.values() for name in stated(variable, "coordinates").split()}
    named = {identify(name)[1] for name in fields}
    return {name: _with_own_level(field, shared, listed, named) for name, field in fields.items()}


def _with_own_level(
    field: xr.DataArray, shared: list[Hashable], listed: set[str], named: set[float | None]
) -> xr.DataArray:
    """xarray hands a single level to every variable. Its file, or another variable's name, may say whose it is."""
    if "dtype" in field.encoding:  # It was read from a file, which lists each variable's coordinates.
        foreign = listed - set(stated(field, "coordinates").split())
        field = field.drop_vars(
            [name for name in shared if name in foreign and name not in field.dims], errors="ignore"
        )
    own = identify(str(field.name))[1]
    if own is not None and len(values := levels_of(field).values) == 1 and values[0] in named - {own}:
        return field.assign_attrs({OWN_LEVELS: own, OWN_KIND: "pressure"})
    return field


def _odd_dims(data: xr.Dataset, field: xr.DataArray) -> list[Hashable]:
    """The field's dimensions, of a length other than 1, that sdecast has no use for."""
    known = (*RUNS, "expver", time_name(data), levels_of(field).dim, *horizontal_dims(data))
    return [dim for dim, size in field.sizes.items() if dim not in known and size != 1]


def default_names(data: xr.Dataset, fields: dict[str, xr.DataArray]) -> list[str]:
    """The `fields` to use if none is asked for. Those with odd dimensions are left out, unless all have some."""
    odd = {name: dims[0] for name, field in fields.items() if (dims := _odd_dims(data, field))}
    if len(odd) == len(fields):
        return list(fields)
    for name, dim in odd.items():
        warnings.warn(f"{name!r} is left out, since its dimension {dim!r} is no time, level or member.", stacklevel=4)
    return [name for name in fields if name not in odd]
