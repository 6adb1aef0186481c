"""What a field's name and levels say that it holds, so that z500 is found in geopotential(level)."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import xarray as xr

from .levels import Levels, levels_of
from .roles import stated
from .units import conversion

_HEIGHTS = ("gh", "geopotential_height", "zg", "hgt")
# ECMWF's short names, and what WeatherBench, GRIB, NCEP, CMIP, CF and earth2studio call the same.
_ALOFT = {
    "z": ("geopotential", *_HEIGHTS),
    "t": ("temperature", "ta", "air_temperature"),
    "u": ("u_component_of_wind", "ua", "eastward_wind"),
    "v": ("v_component_of_wind", "va", "northward_wind"),
    "w": ("vertical_velocity", "lagrangian_tendency_of_air_pressure"),
    "q": ("specific_humidity", "hus"),
    "r": ("relative_humidity", "hur"),
    "vo": ("vorticity", "atmosphere_relative_vorticity"),
    "d": ("divergence", "divergence_of_wind"),
    "pv": ("potential_vorticity",),
}
_AT_SURFACE = {
    "t2m": ("2m_temperature", "2t", "tas"),
    "d2m": ("2m_dewpoint_temperature", "2d"),
    "u10": ("10m_u_component_of_wind", "10u", "u10m", "uas"),
    "v10": ("10m_v_component_of_wind", "10v", "v10m", "vas"),
    "u100": ("100m_u_component_of_wind", "100u", "u100m"),
    "v100": ("100m_v_component_of_wind", "100v", "v100m"),
    "msl": ("mean_sea_level_pressure", "prmsl", "psl", "mslp", "air_pressure_at_mean_sea_level"),
    "sp": ("surface_pressure", "surface_air_pressure"),
    "sst": ("sea_surface_temperature",),
    "tp": ("total_precipitation",),
    "tcc": ("total_cloud_cover",),
    "tcwv": ("total_column_water_vapour",),
    "tisr": ("toa_incident_solar_radiation",),
    "lsm": ("land_sea_mask", "land_binary_mask"),
    "orography": ("geopotential_at_surface", "orog", "z_surface", "surface_altitude", "surface_geopotential"),
}
_AT_HEIGHT = {"t2m": ("t", 2), "u10": ("u", 10), "v10": ("v", 10), "u100": ("u", 100), "v100": ("v", 100)}
_SHORT = {name: short for short, others in (_ALOFT | _AT_SURFACE).items() for name in (short, *others)}
# A standard name does not tell a quantity from its extremes or its spread, but these words do.
_DERIVED = r"max|min|spread|std|deviation|variance|anom|clim|error|bias"
_WATER = r"precip|rain|snowfall|runoff|evapo|^(tp|pr|cp|prate|sf)\b"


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


def quantity_of(field: xr.DataArray) -> tuple[str, float | None]:
    """`identify` for a field: by its name or, if that is none of the known ones, by its CF standard name."""
    quantity, level = identify(str(field.name))
    standard = _SHORT.get(stated(field, "standard_name"))
    if (
        quantity in _SHORT
        or not standard
        or re.search(_DERIVED, f"{field.name} {stated(field, 'cell_methods')}".lower())
    ):
        return quantity, level
    return standard, None


def description(field: xr.DataArray) -> str:
    """The field's name, standard name and long name, in lower case."""
    return f"{field.name} {stated(field, 'standard_name')} {stated(field, 'long_name')}".lower()


def named_levels(field: xr.DataArray) -> Levels:
    """The field's levels, checked against its name. One such as t2m has none, since its name says it all."""
    levels, (quantity, named) = levels_of(field), identify(str(field.name))
    if len(levels.values) != 1:
        return levels
    if quantity in _AT_SURFACE:
        return Levels(name=levels.name, dim=levels.dim)
    if quantity in _ALOFT and levels.kind == "pressure" and named not in (None, *levels.values):
        raise ValueError(f"{field.name!r} lies at {levels.values[0]:g} hPa, but its name says {named:g}. Correct one.")
    return levels


def units_of(field: xr.DataArray) -> str:
    """The unit that the field states, or else "". A geopotential height states metres by its name."""
    height = re.fullmatch(rf"({'|'.join(_HEIGHTS)})(_?\d+(hpa)?)?", str(field.name).lower())
    return str(field.attrs.get("units", "")) or ("m" if height else "")


def conversion_of(field: xr.DataArray, units: str) -> tuple[float, float]:
    """The scale and offset that bring the field into `units`."""
    kind = "water" if re.search(_WATER, description(field)) else ""
    if quantity_of(field)[0] in ("z", "orography"):
        kind = "geopotential"
    return conversion(str(field.name), units_of(field), units, kind)


@dataclass(frozen=True)
class Place:
    """Where data hold something: a field, and the index of a level unless the whole field is meant."""

    name: str
    index: int | None = None


def preference(name: str) -> tuple[bool, bool]:
    """The key that orders fields which hold one thing: known names first, and geopotential before its height."""
    return identify(name)[0] not in _SHORT, name.lower() in _HEIGHTS


def locate(fields: Mapping[str, xr.DataArray], name: str, level: float | None = None, kind: str = "") -> Place | None:
    """Find the variable `name`, or one `level` of it, of that `kind`. The field of that very name is tried first."""
    if name in fields:
        levels = named_levels(fields[name])
        if (index := levels.index(level, kind)) is not None:
            return Place(name, index)
        if level is None or not levels.values:
            return Place(name)
    quantity, named = identify(name)
    wanted = [(quantity, level, kind) if named is None else (quantity, named, "pressure")]
    if quantity in _AT_HEIGHT:
        wanted.append((*_AT_HEIGHT[quantity], "height"))
    others = sorted(set(fields) - {name}, key=lambda other: (preference(other), other))
    for each in wanted:
        places = [place for other in others if (place := _place_in(fields[other], *each))]
        if len(places) > 1 and preference(places[0].name)[0]:
            raise ValueError(f"{name!r} may be {places[0].name!r} or {places[1].name!r}. Ask for one by its own name.")
        if places:
            return places[0]
    return None


def _place_in(field: xr.DataArray, quantity: str, level: float | None, kind: str) -> Place | None:
    their_quantity, named = quantity_of(field)
    if their_quantity != quantity:
        return None
    levels = named_levels(field)
    if named is None and level is not None:
        index = levels.index(level, kind)
        return None if index is None or (kind == "height" and not levels.kind) else Place(str(field.name), index)
    in_pressure = {kind, levels.kind} <= {"", "pressure"}
    return Place(str(field.name)) if named == level and (level is None or in_pressure) else None


def missing(fields: Mapping[str, xr.DataArray], name: str, level: float | None = None, kind: str = "") -> ValueError:
    """The error for what `locate` did not find."""
    quantity, named = identify(name)
    if named is not None:
        level, kind = named, "pressure"
    for other, field in fields.items():
        if level is not None and quantity_of(field) == (quantity, None):
            levels = named_levels(field)
            theirs, ours = (f"{levels.kind} ", f"the {kind} level ") if kind not in ("", levels.kind) else ("", "")
            found = f"has the {theirs}levels {list(levels.values)}" if levels.values else "states no level"
            return ValueError(f"The variable {name!r} is missing: {other!r} {found}, but {ours}{[level]} is needed.")
    return ValueError(f"The variable {name!r} is missing. The data's fields are: {', '.join(fields) or 'none'}.")
