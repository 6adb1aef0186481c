"""A large output: created empty, and then filled one chunk at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr
import zarr

from .files import flush, netcdf_errors
from .tiles import Box, Tiling


@dataclass(frozen=True)
class Array:
    """A float32 variable that is yet to be written."""

    dims: tuple[str, ...]
    chunks: Tiling
    attrs: dict[str, Any]


def create_zarr(path: Path, frame: xr.Dataset, arrays: Mapping[str, Array], compress: bool) -> None:
    """A store with the coordinates and attributes of `frame`, and `arrays` of NaN that take no room yet."""
    frame.to_zarr(path, zarr_format=2, consolidated=False)
    group = zarr.open_group(path, mode="r+")
    for name, array in arrays.items():
        if name.startswith(".") or set(name) & {"/", "\\"}:
            raise ValueError(f"A variable in a file cannot be named {name!r}. Rename it.")
        attrs = {key: np.asarray(value).tolist() for key, value in array.attrs.items()}
        group.create_array(
            name,
            shape=array.chunks.shape,
            chunks=array.chunks.tile,
            dtype="f4",
            fill_value=np.nan,
            compressors="auto" if compress else None,
            attributes=attrs | {"_ARRAY_DIMENSIONS": array.dims},
        )
    zarr.consolidate_metadata(path)
    for file in path.rglob("*"):
        flush(file)


def create_netcdf(path: Path, frame: xr.Dataset, arrays: Mapping[str, Array]) -> None:
    with netcdf_errors(path):
        frame.to_netcdf(path, engine="netcdf4", encoding={name: {"_FillValue": None} for name in frame.coords})
        with netCDF4.Dataset(path, "a") as file:
            for name, array in arrays.items():
                for dim, length in zip(array.dims, array.chunks.shape, strict=True):
                    if dim not in file.dimensions:
                        file.createDimension(dim, length)
                file.createVariable(name, "f4", array.dims, fill_value=False).setncatts(array.attrs)


class Store:
    """A Zarr store that `create_zarr` made. Several processes may fill it at once, each with chunks of its own."""

    def __init__(self, path: Path):
        self.path = path
        with zarr.config.set({"array.write_empty_chunks": True}):
            self.arrays = dict(zarr.open_group(path, mode="r+").arrays())

    def write(self, name: str, box: Box, values: np.ndarray) -> None:
        """Put one whole chunk on the disk. `box` may leave out the last axes, which a chunk spans."""
        array = self.arrays[name]
        array[box] = values.astype(np.float32, copy=False)
        place = [axis.start // size for axis, size in zip(box, array.chunks, strict=False)]
        flush(self.path / name / array.metadata.encode_chunk_key((*place, *[0] * (array.ndim - len(box)))))

    def tidy(self) -> None:
        """Remove the chunks that a killed process left half written."""
        for name in self.arrays:
            for file in (self.path / name).glob("*.partial"):
                file.unlink()

    def copy_to_netcdf(self, path: Path, arrays: Mapping[str, Array]) -> None:
        with netcdf_errors(path), netCDF4.Dataset(path, "a") as file:
            file.set_fill_off()
            for name, array in arrays.items():
                for box in array.chunks:
                    file[name][box] = self.arrays[name][box]
        flush(path)
