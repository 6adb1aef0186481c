"""What each coordinate stands for: by its CF attributes, as cf_xarray reads them, and by its name if it has none."""

import functools
from collections.abc import Hashable
from typing import Literal

import cf_xarray  # noqa: F401  (It adds the accessor `cf`.)
import xarray as xr

from .units import scale_and_offset

Role = Literal["time", "start", "lead", "member", "level", "latitude", "longitude", "y", "x"]
Labelled = xr.Dataset | xr.DataArray

PRESSURE_NAMES = ("level", "pressure_level", "isobaricinhpa", "isobaricinpa", "plev", "lev", "pressure")
NAMES: dict[Role, tuple[str, ...]] = {
    "time": ("valid_time", "time"),
    "start": ("forecast_reference_time", "init_time", "initial_time", "init"),
    "lead": ("prediction_timedelta", "step", "lead_time", "lead", "forecast_period"),
    "member": ("number", "realization", "member", "sample", "ensemble"),
    "level": (*PRESSURE_NAMES, "surface", "height", "heightaboveground", "depth"),
    "latitude": ("lat", "latitude"),
    "longitude": ("lon", "longitude"),
    "y": ("y",),
    "x": ("x",),
}
_BY_NAME = {name: role for role, names in NAMES.items() for name in names}
# These come before cf_xarray's keys, since a start may have axis="T", and a rotated latitude units="degrees_north".
_BY_STANDARD_NAME: dict[str, Role] = {
    "forecast_reference_time": "start",
    "forecast_period": "lead",
    "realization": "member",
    "grid_latitude": "y",
    "grid_longitude": "x",
}
_BY_CF_KEY: dict[str, Role] = {
    "latitude": "latitude",
    "longitude": "longitude",
    "vertical": "level",
    "Z": "level",
    "time": "time",
    "Y": "y",
    "X": "x",
}
_TELLING = ("standard_name", "long_name", "units", "axis", "positive", "_CoordinateAxisType", "cartesian_axis")


def role_of(name: Hashable, variable: xr.Variable | None) -> Role | None:
    """The role of a coordinate, or of a dimension that has no `variable`."""
    attrs = {} if variable is None else variable.attrs
    by_attrs = _stated_role(tuple((key, str(attrs[key])) for key in attrs if key in _TELLING)) if attrs else None
    by_name = _BY_NAME.get(str(name).lower())
    # An axis alone says less than a name such as lat, and a start is a time too.
    if (by_attrs, by_name) in (("y", "latitude"), ("x", "longitude"), ("time", "start")):
        return by_name if by_name == "start" or "standard_name" not in attrs else by_attrs
    if by_attrs is None and by_name == "lead" and variable is not None and _only_counts(variable):
        return None
    if by_attrs is None and by_name is None and variable is not None and holds_dates(variable):
        return "time" if variable.dims == (name,) else None
    return by_attrs or by_name


@functools.lru_cache(1024)
def _stated_role(items: tuple[tuple[str, str], ...]) -> Role | None:
    attrs = dict(items)
    if role := _BY_STANDARD_NAME.get(attrs.get("standard_name", "")):
        return role
    probe = xr.Dataset(coords={"probe": ("probe", [0], attrs)}).cf
    keys = probe.coordinates.keys() | probe.axes.keys()
    if scale_and_offset(attrs.get("units", ""), "Pa"):  # CF lets the unit alone mark a pressure.
        keys |= {"vertical"}
    return next((role for key, role in _BY_CF_KEY.items() if key in keys), None)


def _only_counts(variable: xr.Variable) -> bool:
    """Whether a coordinate such as `step` numbers a simulation's states, and is no lead."""
    return variable.dims == ("time",) and variable.dtype.kind != "m" and not stated(variable, "units")


def holds_dates(variable: xr.Variable) -> bool:
    if variable.dtype.kind != "O" or not variable.size:
        return variable.dtype.kind == "M"
    return hasattr(variable.values.flat[0], "calendar")


def find_all(data: Labelled, role: Role) -> list[Hashable]:
    """The dimensions, and after them the other coordinates, that have `role`."""
    variables = data.coords.variables
    bounds = {stated(variable, "bounds") for variable in variables.values()}
    names = (name for name in dict.fromkeys([*data.dims, *variables]) if name not in bounds)
    return [name for name in names if role_of(name, variables.get(name)) == role]


def find(data: Labelled, role: Role) -> Hashable | None:
    return next(iter(find_all(data, role)), None)


def stated(variable: xr.Variable | xr.DataArray, key: str) -> str:
    """An attribute's text, wherever xarray's decoding has left it, or else ""."""
    value = variable.attrs.get(key, variable.encoding.get(key))
    return "" if value is None else str(value).strip()
