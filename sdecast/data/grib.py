"""GRIB files, through cfgrib."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr

from .lazy import Indices, as_slice, block, lazy, stretches
from .reader import PERIODS

# Without these keys, an ensemble's control run would be set apart from its other members.
_IGNORED = ["dataType", "totalNumber"]


def open_grib(file: Path) -> list[xr.Dataset]:
    """The file's datasets: one for each set of levels and times."""
    try:
        import cfgrib
        from eccodes import CodesInternalError
    except (ImportError, RuntimeError) as error:
        raise ValueError(
            f"{file} is GRIB, which needs cfgrib. Run `pip install cfgrib`, or install the extra `grib`."
        ) from error
    # cfgrib would leave its index beside the file, and without one it scans the file again for each variable.
    with tempfile.TemporaryDirectory() as folder, xr.set_options(use_new_combine_kwarg_defaults=True):
        options = {"indexpath": f"{folder}/{{short_hash}}.idx", "errors": "raise", "ignore_keys": _IGNORED}
        try:
            parts = cfgrib.open_datasets(str(file), backend_kwargs=options, decode_timedelta=True)
        except (CodesInternalError, EOFError, ValueError, KeyError) as error:
            raise ValueError(f"{file} cannot be read as GRIB; it may be cut short or damaged: {error}") from error
    fields = [field for part in parts for field in part.data_vars.values()]
    periods = _periods(file) if any(field.attrs["GRIB_stepType"] != "instant" for field in fields) else {}
    return [_described(part, fields, periods) for part in parts]


def _described(part: xr.Dataset, fields: list[xr.DataArray], periods: dict[tuple[int, str], set[float]]) -> xr.Dataset:
    part = part.drop_vars("surface", errors="ignore")
    for name, field in list(part.data_vars.items()):
        level_type, step_type = _sort(field)
        if level_type in part.coords:
            part[level_type].attrs["axis"] = "Z"
        attrs = dict(field.attrs)
        if step_type != "instant" and (lengths := periods.get((attrs["GRIB_paramId"], step_type))):
            attrs[PERIODS] = sorted(lengths)
        part[name] = lazy(field.sizes, partial(_read_stretches, field.variable, "time"), attrs)

        # A name may stand for several fields. That on pressure levels, or else the first at an instant, keeps it.
        sorts = [_sort(other) for other in fields if other.name == name]
        keeper = min(sorts, key=lambda sort: (sort[0] != "isobaricInhPa", sort[1] != "instant"))
        if suffixes := [own for own, theirs in zip((level_type, step_type), keeper, strict=True) if own != theirs]:
            part = part.rename({name: "_".join([str(name), *suffixes])})
    return part


def _sort(field: xr.DataArray) -> tuple[str, str]:
    return field.attrs["GRIB_typeOfLevel"], field.attrs["GRIB_stepType"]


def _periods(file: Path) -> dict[tuple[int, str], set[float]]:
    """For each parameter and kind of step, the hours that its messages span. cfgrib keeps only their ends."""
    import eccodes

    periods = defaultdict(set)
    with file.open("rb") as stream:
        while (message := eccodes.codes_grib_new_from_file(stream, headers_only=True)) is not None:
            eccodes.codes_set(message, "stepUnits", "m")
            minutes = eccodes.codes_get(message, "endStep", int) - eccodes.codes_get(message, "startStep", int)
            periods[eccodes.codes_get(message, "paramId"), eccodes.codes_get(message, "stepType")].add(minutes / 60)
            eccodes.codes_release(message)
    return periods


def _read_stretches(variable: xr.Variable, dim: Hashable, indices: Indices) -> np.ndarray:
    """cfgrib takes only slices, so it would decode all that lies between scattered times."""
    if dim not in indices or isinstance(as_slice(indices[dim]), slice):
        return block(variable, indices)
    parts = [block(variable, {**indices, dim: part}) for part in stretches(indices[dim])]
    return np.concatenate(parts, variable.dims.index(dim))
