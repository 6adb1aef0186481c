"""Opening NetCDF files and Zarr stores as one dataset. Decoding is left to xarray."""

import glob
import zipfile
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np
import xarray as xr

from ..files import ZARR_MARKERS
from ..times import Duration, parse_duration
from .grid import Grid, horizontal_dims
from .layout import SINGLE_LEVEL, TIME, field_names, levels_of, same_units, time_name, times_of

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


def open_data(
    paths: Paths, variables: Sequence[str] | None = None, every: Duration | None = None, keep_names: bool = False
) -> xr.Dataset:
    data = _open_data(paths, variables)
    if every is None:
        return data
    times = times_of(data)
    return data.isel({time_name(data): (times - times.min().astype("M8[D]")) % parse_duration(every, "every") == 0})


def _open_data(paths: Paths, variables: Sequence[str] | None = None) -> xr.Dataset:
    """Open files, stores or glob patterns lazily, as one dataset in the layout of the first.

    Files may divide the data by time, by variable or both. Variables are joined on the times that all have.
    """
    files = [file for path in ([paths] if isinstance(paths, str | PathLike) else paths) for file in expand(path)]
    if not files:
        raise ValueError("No data file was given.")
    opened = [(file, _open(file, chunked=len(files) > 1)) for file in files]
    if len(opened) > 1:
        data = _join(opened, variables)
        return data[field_names(data, variables)]
    file, data = opened[0]
    with _naming(file):
        times_of(data)
        return data[field_names(data, variables)]


@contextmanager
def _naming(*files: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        names = ", ".join(map(str, files[:3])) + (", ..." if len(files) > 3 else "")
        raise ValueError(f"{names}: {error}") from error


def expand(path: str | PathLike[str]) -> list[Path]:
    path = Path(path).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))
    if not matches:
        raise FileNotFoundError(f"No such file or Zarr store: {path}")
    return matches


def _open(file: Path, chunked: bool) -> xr.Dataset:
    if file.is_dir() and not any((file / marker).exists() for marker in ZARR_MARKERS):
        raise ValueError(f"{file} is a folder but not a Zarr store. Name its files, as in '{file}/*.nc'.")
    magic = b""
    if not file.is_dir():
        with file.open("rb") as stream:
            magic = stream.read(4)
    if magic.startswith(b"PK") and zipfile.is_zipfile(file):
        raise ValueError(f"{file} is a ZIP archive. Unzip it, and give the files inside.")
    if magic == b"GRIB":
        raise ValueError(f"{file} is GRIB. Convert it to NetCDF, or open it with xarray and use the Python interface.")
    engine = "zarr" if file.is_dir() else "netcdf4"
    try:
        data = xr.open_dataset(file, engine=engine, chunks={} if chunked else None, decode_timedelta=False)
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"{file} cannot be read as NetCDF or Zarr; it may be cut short or damaged: {error}") from error
    if magic.startswith(b"CDF") and _is_cut_short(file):
        raise ValueError(f"{file} is cut short: it ends before its data do. Download or write it again.")
    return data


def _is_cut_short(file: Path) -> bool:
    """The library reads zeros past the end of a classic NetCDF file on disk, but fails past the end of a buffer."""
    import netCDF4

    try:
        mapped = netCDF4.Dataset(file.name, memory=np.memmap(file, mode="r").data)
    except OSError:  # Its header is read in blocks, which can overrun a whole file of a few kilobytes.
        return False
    with mapped:
        mapped.set_auto_maskandscale(False)
        try:
            for variable in mapped.variables.values():
                if variable.size:
                    variable[(-1,) * variable.ndim]
        except RuntimeError:
            return True
    return False


def _join(opened: list[tuple[Path, xr.Dataset]], variables: Sequence[str] | None) -> xr.Dataset:
    first_file, first = opened[0]
    with _naming(first_file):
        grid, time, dims = Grid.of(first), time_name(first), horizontal_dims(first)
    restore = [np.argsort(order) for order in grid.positions_in(first).values()]
    pieces: dict[str, dict[Path, xr.DataArray]] = defaultdict(dict)
    available: dict[str, None] = {}
    for file, data in opened:
        with _naming(file):
            times_of(data)
            available |= dict.fromkeys(names := field_names(data))
            if not (names := [name for name in names if not variables or name in variables]):
                continue
            positions = grid.positions_in(data)
            data = data.isel({dim: order[back] for (dim, order), back in zip(positions.items(), restore, strict=True)})
            data = data.drop_vars({*TIME} & set(data.coords) - {time_name(data)})
            data = data.rename(dict(zip((time_name(data), *positions), (time, *dims), strict=True)))
            data = data.assign_coords({dim: first[dim].variable for dim in dims})
            for name in names:
                pieces[name][file] = _standing_alone(data[name] if time in data.dims else data[name].expand_dims(time))
    if missing := [name for name in variables or () if name not in pieces]:
        raise ValueError(f"The variable {missing[0]!r} is missing. The files' fields are: {', '.join(available)}.")
    fields = [_concatenate(name, parts, time) for name, parts in pieces.items()]
    with _naming(*(file for file, _ in opened)):
        others = {dim for field in fields for dim in field.dims if dim != time}
        fields = list(xr.align(*fields, join="inner", exclude=others))
        if not fields[0].sizes[time]:
            raise ValueError(f"The variables {', '.join(pieces)} have no time in common.")
        return xr.merge(fields, join="exact", compat="minimal", combine_attrs="drop_conflicts")


def _concatenate(name: str, parts: dict[Path, xr.DataArray], time: Hashable) -> xr.DataArray:
    """One variable from files that hold different times."""
    with _naming(*parts):
        units = sorted({str(part.attrs["units"]) for part in parts.values() if part.attrs.get("units")})
        if clash := [other for other in units if not same_units(other, units[0])]:
            raise ValueError(f"{name!r} is in {units[0]!r} in one file and in {clash[0]!r} in another. Convert one.")
        if len({(frozenset(part.dims), tuple(levels_of(part)[1])) for part in parts.values()}) > 1:
            raise ValueError(f"{name!r} has other levels or dimensions in one file than in another.")
        field = xr.concat(parts.values(), time, join="exact", coords="minimal", compat="override")
        times_of(field.to_dataset())
    return field.sortby(time).assign_attrs({"units": units[0]} if units else {})


def _standing_alone(field: xr.DataArray) -> xr.DataArray:
    """The field with no coordinates but its dimensions, since a dataset would share the others among its fields.

    Downloads differ in such things as expver, and each file may hold a single level of its own.
    """
    name, levels = levels_of(field)
    if len(levels) == 1:
        field = (field.squeeze(name) if name in field.dims else field).assign_attrs({SINGLE_LEVEL: levels[0]})
    return field.reset_coords(drop=True)
