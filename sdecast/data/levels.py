"""The vertical coordinate of a field: its kind, and its values in that kind's unit."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from .axes import time_coordinates
from .roles import PRESSURE_NAMES, find_all, stated
from .units import scale_and_offset

# The attributes that give a field's levels and their kind, where a coordinate that fields share cannot
OWN_LEVELS, OWN_KIND = "sdecast_level", "sdecast_level_kind"
KINDS: dict[str, dict[str, str]] = {
    "pressure": {"standard_name": "air_pressure", "units": "hPa", "positive": "down"},
    "height": {"standard_name": "height", "units": "m", "positive": "up"},
    "altitude": {"standard_name": "altitude", "units": "m", "positive": "up"},
    "depth": {"standard_name": "depth", "units": "m", "positive": "down"},
    "numbered": {"long_name": "level number", "axis": "Z"},
}
MOST_HECTOPASCAL = 2000  # Pressures above this, with no unit, are in Pa.


@dataclass(frozen=True)
class Levels:
    """What a field says about its levels. It may say nothing.

    Attributes:
        kind: A key of KINDS, or "" if it is unknown.
        values: In that kind's unit, in the order stored.
        name: The coordinate that holds them, if one does.
        dim: The dimension along which they lie, if the field has one.
        stored: The coordinate's own numbers.
    """

    kind: str = ""
    values: tuple[float, ...] = ()
    name: Hashable | None = None
    dim: Hashable | None = None
    stored: tuple[float, ...] = ()

    def index(self, level: float | None, kind: str) -> int | None:
        """Where this level lies. One of an unknown `kind` may be of any, and in the coordinate's own unit."""
        if kind and self.kind not in (kind, ""):
            return None
        for values in (self.values,) if kind else (self.values, self.stored):
            if level in values:
                return values.index(level)
        return None

    def attrs(self, indices: list[int]) -> dict[str, Any]:
        """Attributes by which a field names these of the levels as its own."""
        values = [self.values[index] for index in indices]
        return {OWN_LEVELS: values[0] if len(values) == 1 else values} | ({OWN_KIND: self.kind} if self.kind else {})


def levels_of(field: xr.DataArray) -> Levels:
    """The field's levels. A coordinate along a dimension comes before its attributes, and they before a scalar."""
    names = [name for name in find_all(field, "level") if field[name].ndim < 2]
    in_time = {dim for name in time_coordinates(field) for dim in field[name].dims}
    found = [_read(field, name, in_time) for name in sorted(names, key=lambda name: name not in field.coords)]
    stacked = next((levels for levels in found if levels.dim is not None), None)
    own = np.atleast_1d(field.attrs.get(OWN_LEVELS, []))
    if stacked and (len(stacked.values) > 1 or len(own) != 1):
        return stacked
    if len(own) == 1:
        return Levels(field.attrs.get(OWN_KIND, ""), (float(own[0]),), dim=stacked.dim if stacked else None)
    for kind in KINDS:
        alike = [levels for levels in found if levels.kind == kind]
        if len({levels.values for levels in alike}) > 1 and kind != "numbered":
            listed = " and ".join(repr(levels.name) for levels in alike)
            raise ValueError(f"{field.name!r} lies on different levels by {listed}. Drop those that are not its own.")
        if alike:
            return alike[0]
    return Levels()


def _read(field: xr.DataArray, name: Hashable, in_time: set[Hashable]) -> Levels:
    coordinate = field[name]
    if coordinate.dtype.kind not in "iuf":
        raise ValueError(f"The levels {name!r} of {field.name!r} must be numbers, but are {coordinate.dtype}.")
    stored, dim = np.atleast_1d(coordinate.values).astype(np.float64), next(iter(coordinate.dims), None)
    if dim in in_time:
        if np.ptp(stored):
            raise ValueError(f"The level {name!r} of {field.name!r} changes in time. Select the times of one level.")
        stored, dim = stored[:1], None
    kind = _kind(coordinate) if name in field.coords else "numbered"
    scale, _ = scale_and_offset(stated(coordinate, "units"), KINDS[kind].get("units", "")) or (1, 0)
    if kind == "pressure" and not stated(coordinate, "units") and stored.max() > MOST_HECTOPASCAL:
        scale = 0.01
    values = _rounded(scale * stored)
    if len(set(values)) < len(values):
        raise ValueError(f"The levels {name!r} of {field.name!r} repeat: {list(values)}. Keep one of each.")
    return Levels(kind, values, name, dim, _rounded(stored))


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.6g}") for value in values)


def _kind(coordinate: xr.DataArray) -> str:
    name, units = str(coordinate.name).lower(), stated(coordinate, "units")
    says = (stated(coordinate, "standard_name") or stated(coordinate, "long_name")).lower()
    if stated(coordinate, "formula_terms") or re.search(r"model.level|level.number|hybrid|sigma", says):
        return "numbered"
    if scale_and_offset(units, "hPa") or re.search("pressure|isobar", says):
        return "pressure"
    if scale_and_offset(units, "m") or (not units and re.search("height|depth|altitude", f"{name} {says}")):
        if stated(coordinate, "positive").lower() == "down" or "depth" in f"{name} {says}":
            return "depth"
        return "altitude" if re.search("altitude|sea.level", f"{name} {says}") else "height"
    says_nothing = not units and says in ("", name, "level", "levels")
    return "pressure" if name in PRESSURE_NAMES and says_nothing else "numbered"
