"""Outputs that appear whole or not at all, and never replace anything unasked."""

import errno
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xarray as xr

from .sizes import gigabytes

ZARR_MARKERS = ("zarr.json", ".zgroup")
SUFFIXES = (".nc", ".zarr")
STAGING, LOCK = ".partial-", ".sdecast.lock"  # A kill can leave these behind.
NEARLY_FULL = 2**24  # bytes


def check_output(path: Path, overwrite: bool, markers: tuple[str, ...] = (), size: float = 0) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written.

    A folder is replaced only if it holds one of the files `markers`, which show it to be an earlier output
    of the same kind. With no markers the output is a file.
    """
    if path.is_dir():
        if not markers:
            raise IsADirectoryError(f"{path} is a folder, but the output is a file. Give a file name.")
        if all(entry.name.startswith((STAGING, LOCK)) for entry in path.iterdir()):
            overwrite = True
        elif not any((path / marker).is_file() for marker in markers):
            raise FileExistsError(f"{path} holds other files than an earlier output. Choose a new or empty folder.")
    elif path.exists() and markers:
        raise NotADirectoryError(f"{path} is a file, but the output is a folder. Choose another name.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists. Choose another name, or pass --overwrite to replace it.")
    check_writable(path, path)
    check_room(path, size, str(path))


def check_writable(file: Path, out: Path) -> None:
    """Refuse the output `out` if its `file` cannot be made."""
    parent = _existing_parent(file)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise PermissionError(f"Cannot write {out}: {parent} is not a writable folder.")


def _existing_parent(path: Path) -> Path:
    return next(folder for folder in path.absolute().parents if folder.exists())


def check_room(path: Path, size: float, what: str, repair: str = "") -> None:
    """Refuse `what` if its `size` in bytes is more than the disk of `path` has free."""
    if size > (free := shutil.disk_usage(_existing_parent(path)).free):
        raise OSError(f"{what} would take {gigabytes(size)}, but the disk has {gigabytes(free)} free. {repair}".strip())


def flush(path: Path) -> None:
    """Wait until a file is on the disk, so that a rename after it holds even if the power fails."""
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


@contextmanager
def netcdf_errors(path: Path) -> Iterator[None]:
    """Name the cause of a failure to write NetCDF. The library calls a full disk an "HDF error"."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("NetCDF"):
            raise
        if shutil.disk_usage(_existing_parent(path)).free < NEARLY_FULL:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        cause = " The disk may be full, or over a quota." if "HDF error" in str(error) else ""
        raise OSError(f"Cannot write {path}: {error}.{cause}") from error


def move_into_place(source: Path, path: Path) -> None:
    """Rename a finished file or folder. A folder that it replaces goes beside `source`, for the caller to remove."""
    flush(source)
    if path.is_dir():
        path.rename(Path(tempfile.mkdtemp(dir=source.parent)) / "old")
    source.replace(path)


@contextmanager
def fresh_folder(stem: Path) -> Iterator[Path]:
    """Create and yield the first free one of stem, stem-2, stem-3, ... It is removed if it stays empty."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = stem if number == 1 else stem.with_name(f"{stem.name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder) as name:
        yield Path(name)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a temporary name, and move the file or Zarr store written there to `path` if the block succeeds."""
    with _staging(path.parent) as staging:
        yield staging / path.name
        move_into_place(staging / path.name, path)


@contextmanager
def new_files(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, and move its files into `folder` if the block succeeds. Other files there stay."""
    with _staging(folder) as staging:
        yield staging
        for file in staging.iterdir():
            flush(file)
        for file in sorted(staging.iterdir()):
            file.replace(folder / file.name)


def check_dataset_output(path: Path, overwrite: bool, size: float = 0) -> None:
    if path.suffix not in SUFFIXES:
        raise ValueError(f"The output's name must end in .nc (NetCDF) or .zarr, but is {path.name!r}.")
    check_output(path, overwrite, ZARR_MARKERS if path.suffix == ".zarr" else (), size)


def write_dataset(dataset: xr.Dataset, path: Path, overwrite: bool = False) -> None:
    """Write NetCDF or Zarr, as the suffix says."""
    check_dataset_output(path, overwrite, dataset.nbytes)
    with new_file(path) as temporary:
        if path.suffix == ".zarr":
            dataset.to_zarr(temporary, zarr_format=2)
        else:
            with netcdf_errors(path):
                dataset.to_netcdf(temporary)
