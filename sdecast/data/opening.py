"""Finding and opening NetCDF files, GRIB files and Zarr stores. Decoding is left to xarray and its engines."""

import glob
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import cftime
import numpy as np
import xarray as xr

from ..config.times import MONTH, SECOND, Calendar
from ..storage.files import ZARR_MARKERS
from . import store
from .grib import open_grib
from .names import identify
from .roles import role_of, stated

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]
File = Path | str  # a local path, or a URL

GRIB_SUFFIXES = (".grib", ".grib1", ".grib2", ".grb", ".grb2")
SUFFIXES = (".nc", ".nc4", ".netcdf", *GRIB_SUFFIXES)
PUBLIC_BUCKETS = ("gs://weatherbench2/", "gs://gcp-public-data-arco-era5/")


@contextmanager
def naming(*files: File) -> Iterator[None]:
    """Start the message of any ValueError with the files that caused it."""
    try:
        yield
    except ValueError as error:
        names = ", ".join(map(str, files[:3])) + (", ..." if len(files) > 3 else "")
        raise ValueError(f"{names}: {error}") from error


def find_files(paths: Paths, variables: Sequence[str] = ()) -> list[File]:
    """The distinct files and stores that paths, patterns, folders and URLs name.

    Of a folder with a subfolder for each of `variables`, as in WeatherBench 1, only those and `constants` count.
    """
    listed = [paths] if isinstance(paths, str | PathLike) else paths
    if not (files := [file for path in listed for file in expand(path, variables)]):
        raise ValueError("No data file was given.")
    return list(dict.fromkeys(files))


def expand(path: str | PathLike[str], variables: Sequence[str] = ()) -> list[File]:
    if "://" in (text := str(path).removeprefix("file://")):
        return [text]
    path = Path(text).expanduser()
    if not (matches := [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))):
        raise FileNotFoundError(f"No such file or Zarr store: {path}")
    if not (files := [file for match in matches for file in _inside(match, variables)]):
        raise ValueError(f"{path} is a folder, but not a Zarr store, and holds no NetCDF or GRIB file.")
    return list(files)


def _inside(path: Path, variables: Sequence[str]) -> list[Path]:
    if not path.is_dir() or any((path / marker).exists() for marker in ZARR_MARKERS):
        return [path]
    entries = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith(".")]
    folders = {identify(entry.name): entry for entry in entries if entry.is_dir()}
    chosen = [folders.get(key, folders.get((key[0], None))) for key in map(identify, variables)]
    if chosen and all(chosen):
        entries = list(filter(None, [*chosen, *(entry for entry in entries if entry.name.startswith("constants"))]))
    usable = (entry for entry in entries if entry.is_dir() or entry.suffix.lower() in SUFFIXES)
    return [file for entry in usable for file in _inside(entry, variables)]


def open_parts(file: File) -> list[xr.Dataset]:
    """The datasets in a file. Only GRIB can hold several, one for each set of levels and times."""
    if isinstance(file, str):
        return [_open_url(file)]
    if file.is_dir():
        return [store.with_direct_reads(_open(file, engine="zarr", consolidated=False), file)]
    with file.open("rb") as stream:
        magic = stream.read(4)
    if magic.startswith(b"PK") and zipfile.is_zipfile(file):
        raise ValueError(f"{file} is a ZIP archive. Unzip it, and give the files inside.")
    if magic == b"GRIB" or file.suffix.lower() in GRIB_SUFFIXES:
        return open_grib(file)
    data = _open(file, engine="netcdf4")
    if magic.startswith(b"CDF") and _is_cut_short(file):
        raise ValueError(f"{file} is cut short: it ends before its data do. Download or write it again.")
    return [data]


def _open(file: File, engine: str, **options: Any) -> xr.Dataset:
    try:
        data = xr.open_dataset(file, engine=engine, decode_times=False, decode_timedelta=False, **options)
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"{file} cannot be read as NetCDF or Zarr; it may be cut short or damaged: {error}") from error
    store.check_version(data, file)
    with naming(file):
        data = _with_dates(data)
    return store.in_order(data) if engine == "zarr" else data


def _with_dates(data: xr.Dataset) -> xr.Dataset:
    """Decode the variables that hold dates. Fields keep their numbers, and leads are read where they are used."""
    for variable in data.coords.variables.values():
        if (bounds := data.variables.get(stated(variable, "bounds"))) is not None:  # They inherit their unit.
            bounds.attrs |= {key: variable.attrs[key] for key in ("units", "calendar") if key in variable.attrs}
    for name, variable in list(data.variables.items()):
        if variable.ndim <= 2 and " since " in (units := stated(variable, "units")):
            try:
                with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
                    dates = xr.coders.CFDatetimeCoder().decode(_without_months(variable.to_base_variable())).load()
            except (ValueError, OverflowError) as error:
                if role_of(name, variable) not in ("time", "start"):
                    continue
                calendar = stated(variable, "calendar") or "standard"
                raise ValueError(
                    f"The times {name!r}, in {units!r} of the {calendar} calendar, cannot be read as dates. "
                    "Correct those attributes."
                ) from error
            is_coordinate = name in data.coords or (variable.ndim < 2 and role_of(name, variable) is not None)
            data = data.assign_coords({name: dates}) if is_coordinate else data.assign({name: dates})
    return data


def _without_months(variable: xr.Variable) -> xr.Variable:
    """Times in months or years since a date, which files mean as the calendar's own, in seconds since that date."""
    unit, _, origin = stated(variable, "units").partition(" since ")
    if not (months := {"month": 1, "year": 12}.get(unit.strip().lower().removesuffix("s"))):
        return variable
    name, in_seconds = stated(variable, "calendar") or "standard", f"seconds since {origin}"
    name = "360_day" if name == "360" else name  # as the IRI Data Library, which counts in months, writes it
    start = cftime.num2date(0, in_seconds, name)
    month_start = start.replace(day=1, hour=0, minute=0, second=0)
    calendar = Calendar(start.calendar, (0, int((start - month_start).total_seconds())))
    times = calendar.times(np.array([start]))[0] + np.rint(variable.values * months * (MONTH / SECOND)).astype("m8[s]")
    seconds = cftime.date2num(calendar.dates(times), in_seconds, name)
    return xr.Variable(variable.dims, seconds, variable.attrs | {"units": in_seconds, "calendar": name})


def _open_url(url: str) -> xr.Dataset:
    import fsspec

    protocol = url.partition("://")[0]
    if url.lower().endswith(SUFFIXES):
        raise ValueError(f"{url} is a remote file, but only Zarr stores are read from URLs. Download it.")
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        hint = "Run `pip install gcsfs`, or install the extra `cloud`" if protocol in ("gs", "gcs") else error
        raise ValueError(f"{url} needs a package that is not installed. {hint}.") from error
    options = {"storage_options": {"token": "anon"}} if url.startswith(PUBLIC_BUCKETS) else {}
    return _open(url, engine="zarr", **options)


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
