"""Outputs that appear whole or not at all, and never replace anything unasked."""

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


def check_output(path: Path, overwrite: bool, markers: tuple[str, ...] = (), size: float = 0) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written.

    A folder is replaced only if it holds one of the files `markers`, which show it to be an earlier output
    of the same kind. With no markers the output is a file.
    """
    if path.is_dir():
        if not markers:
            raise IsADirectoryError(f"{path} is a folder, but the output is a file. Give a file name.")
        if not any(path.iterdir()):
            overwrite = True
        elif not any((path / marker).is_file() for marker in markers):
            raise FileExistsError(f"{path} holds other files than an earlier output. Choose a new or empty folder.")
    elif path.exists() and markers:
        raise NotADirectoryError(f"{path} is a file, but the output is a folder. Choose another name.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists. Choose another name, or pass --overwrite to replace it.")
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: {parent} is not a writable folder.")
    if size > (free := shutil.disk_usage(parent).free):
        raise OSError(f"{path} would take {gigabytes(size)}, but its disk has {gigabytes(free)} free.")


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
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        yield Path(name)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a temporary name, and move the file or Zarr store written there to `path` if the block succeeds."""
    with _staging(path.parent) as staging:
        yield staging / path.name
        if path.is_dir():
            path.rename(staging / f"old-{path.name}")
        (staging / path.name).replace(path)


@contextmanager
def new_files(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, and move its files into `folder` if the block succeeds. Other files there stay."""
    with _staging(folder) as staging:
        yield staging
        for file in sorted(staging.iterdir()):
            file.replace(folder / file.name)


def check_dataset_output(path: Path, overwrite: bool, size: float = 0) -> None:
    if path.suffix not in (".nc", ".zarr"):
        raise ValueError(f"The output's name must end in .nc (NetCDF) or .zarr, but is {path.name!r}.")
    check_output(path, overwrite, ZARR_MARKERS if path.suffix == ".zarr" else (), size)


def write_dataset(dataset: xr.Dataset, path: Path, overwrite: bool = False) -> None:
    """Write NetCDF or Zarr, as the suffix says."""
    check_dataset_output(path, overwrite, dataset.nbytes)
    with new_file(path) as temporary:
        if path.suffix == ".zarr":
            dataset.to_zarr(temporary, zarr_format=2)
        else:
            dataset.to_netcdf(temporary)
