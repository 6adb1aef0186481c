"""What a field's name and levels say that it holds, so that z500 is found in geopotential(level)."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from .grid import find_name
from .units import conversion

PRESSURE = ("level", "pressure_level", "isobaricinhpa", "isobaricinpa", "plev", "lev")
LEVEL = (*PRESSURE, "surface", "height", "depth")
OWN_LEVELS = "sdecast_level"  # the attribute that names a field's levels where a shared coordinate cannot

_HEIGHTS = ("gh", "geopotential_height", "zg", "hgt")
# ECMWF's short names, and what WeatherBench, GRIB, NCEP and CMIP call the same.
_ALOFT = {
    "z": ("geopotential", *_HEIGHTS),
    "t": ("temperature", "ta"),
    "u": ("u_component_of_wind", "ua"),
    "v": ("v_component_of_wind", "va"),
    "w": ("vertical_velocity",),
    "q": ("specific_humidity", "hus"),
    "r": ("relative_humidity", "hur"),
    "vo": ("vorticity",),
    "d": ("divergence",),
    "pv": ("potential_vorticity",),
}
_AT_SURFACE = {
    "t2m": ("2m_temperature", "2t", "tas"),
    "d2m": ("2m_dewpoint_temperature", "2d"),
    "u10": ("10m_u_component_of_wind", "10u", "uas"),
    "v10": ("10m_v_component_of_wind", "10v", "vas"),
    "u100": ("100m_u_component_of_wind", "100u"),
    "v100": ("100m_v_component_of_wind", "100v"),
    "msl": ("mean_sea_level_pressure", "prmsl", "psl", "mslp"),
    "sp": ("surface_pressure",),
    "sst": ("sea_surface_temperature",),
    "tp": ("total_precipitation",),
    "tcc": ("total_cloud_cover",),
    "tcwv": ("total_column_water_vapour",),
    "tisr": ("toa_incident_solar_radiation",),
    "lsm": ("land_sea_mask",),
    "orography": ("geopotential_at_surface", "orog"),
}
_SHORT = {name: short for short, others in (_ALOFT | _AT_SURFACE).items() for name in (short, *others)}


def identify(name: str) -> tuple[str, float | None]:
    """The quantity that a name stands for, and the pressure in hPa if it ends in one.

    u10 is the wind at 10 m, and u10hPa that at 10 hPa. One digit needs the unit too, since co2 is no level of co.
    """
    name = name.lower()
    if name not in _SHORT and (match := re.fullmatch(r"(.*?[a-z])_?(\d\d+|\d+(?=hpa))(hpa)?", name)):
        return _SHORT.get(match[1], match[1]), float(match[2])
    return _SHORT.get(name, name), None


def split_names(wanted: str | Sequence[str], known: Collection[str] = ()) -> list[str]:
    """Distinct names from a list, or from text such as "z500,t850". A `known` name is never split."""
    entries = [wanted] if isinstance(wanted, str) else wanted
    names = (name for entry in entries for name in ([entry] if entry in known else map(str.strip, entry.split(","))))
    return list(dict.fromkeys(filter(None, names)))


def levels_of(field: xr.DataArray) -> tuple[Hashable | None, list[float]]:
    """The name and values of the vertical coordinate. Pressures are in hPa, and a field such as t2m has no values."""
    name = find_name(field, LEVEL)
    if name is None:
        return None, [float(level) for level in np.atleast_1d(field.attrs.get(OWN_LEVELS, []))[:1]]
    if field[name].size == 1 and identify(str(field.name))[0] in _AT_SURFACE:
        return name, []
    if field[name].dtype.kind not in "iuf":
        raise ValueError(f"The levels {name!r} of {field.name!r} must be numbers, but are {field[name].dtype}.")
    values = np.atleast_1d(field[name].values) / (100 if field[name].attrs.get("units") == "Pa" else 1)
    levels = [float(f"{value:.6g}") for value in values]
    if len(set(levels)) < len(levels):
        raise ValueError(f"The levels {name!r} of {field.name!r} repeat: {levels}. Keep one of each.")
    return name, levels


def units_of(field: xr.DataArray) -> str:
    """The unit that the field states, or else "". A geopotential height states metres by its name."""
    height = re.fullmatch(rf"({'|'.join(_HEIGHTS)})(_?\d+(hpa)?)?", str(field.name).lower())
    return str(field.attrs.get("units", "")) or ("m" if height else "")


def conversion_of(field: xr.DataArray, units: str) -> tuple[float, float]:
    """The scale and offset that bring the field into `units`."""
    return conversion(str(field.name), units_of(field), units, identify(str(field.name))[0] == "z")


@dataclass(frozen=True)
class Place:
    """Where data hold something: a field, and the index of a level unless the whole field is meant."""

    name: str
    index: int | None = None


def locate(fields: Mapping[str, xr.DataArray], name: str, level: float | None = None) -> Place | None:
    """Find the variable `name`, or one `level` of it. The field of that very name is tried first."""
    quantity, named = identify(name)
    if name in fields:
        levels = levels_of(fields[name])[1]
        if level in levels:
            return Place(name, levels.index(level))
        if level is None or not levels:
            return Place(name)
    level = level if named is None else named
    for other in sorted(fields, key=lambda other: other.lower() in _HEIGHTS):
        their_quantity, their_level = identify(other)
        if their_quantity != quantity or other == name:
            continue
        if their_level == level:
            return Place(other)
        dim, levels = levels_of(fields[other])
        is_pressure = dim is None or str(dim).lower() in PRESSURE
        if their_level is None and level in levels and (is_pressure or named is None):
            return Place(other, levels.index(level))
    return None


def missing(fields: Mapping[str, xr.DataArray], name: str, level: float | None = None) -> ValueError:
    """The error for what `locate` did not find."""
    quantity, named = identify(name)
    level = named if level is None else level
    for other, field in fields.items():
        if level is not None and identify(other) == (quantity, None):
            levels = levels_of(field)[1]
            found = f"has the levels {levels}" if levels else "states no level"
            return ValueError(f"The variable {name!r} is missing: {other!r} {found}, but {[level]} is needed.")
    return ValueError(f"The variable {name!r} is missing. The data's fields are: {', '.join(fields) or 'none'}.")
