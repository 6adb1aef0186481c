"""The prepared store: plain Zarr whose chunks are not compressed, so that one state is one short read."""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr

from .axes import RUNS
from .lazy import Indices, as_slice, lazy, stretches

FORMAT, VERSION = "sdecast_store_version", 1  # a global attribute, and its value
ORDER = "sdecast_variables"  # the global attribute that lists the variables and static fields in order
_RAW = {"compressor": None, "filters": None, "order": "C", "dtype": "<f4", "dimension_separator": "."}


def is_prepared(data: xr.Dataset) -> bool:
    return FORMAT in data.attrs


def check_version(data: xr.Dataset, name: Path | str) -> None:
    if (version := data.attrs.get(FORMAT, VERSION)) != VERSION:
        raise ValueError(f"{name} is a prepared store of version {version}, and this sdecast reads version {VERSION}.")


def in_order(data: xr.Dataset) -> xr.Dataset:
    """A Zarr store's variables as they were prepared, or else by name. Zarr's own order changes from call to call."""
    names = dict.fromkeys([*data.attrs.get(ORDER, ()), *sorted(map(str, data.data_vars))])
    return xr.Dataset({name: data.variables[name] for name in names if name in data.data_vars}, data.coords, data.attrs)


def with_direct_reads(data: xr.Dataset, folder: Path) -> xr.Dataset:
    """A prepared store's dataset, which reads the bytes of the states asked for where Zarr would load their chunks.

    Other stores, and arrays that have been rewritten in another way, are left to Zarr.
    """
    for name, field in list(data.data_vars.items()) if is_prepared(data) else ():
        array = folder.absolute() / str(name)
        if "time" not in field.dims or not (array / ".zarray").exists():
            continue
        described, axis = json.loads((array / ".zarray").read_bytes()), field.dims.index("time")
        length = described["chunks"][axis]
        whole_states = described["chunks"] == [*[1] * axis, length, *field.shape[axis + 1 :]]
        packed = {"scale_factor", "add_offset"} & set(field.encoding)
        if whole_states and _RAW.items() <= described.items() and set(field.dims[:axis]) <= set(RUNS) and not packed:
            data[name] = lazy(field.sizes, partial(_read, array, length, field.shape[axis + 1 :]), field.attrs)
    return data


def _read(array: Path, length: int, state: tuple[int, ...], indices: Indices) -> np.ndarray:
    *runs, times = list(indices.values())[: -len(state)]
    values = np.empty((*map(len, runs), len(times), *state), "<f4")
    size = 4 * math.prod(state)
    # Skipping an index at each chunk's end cuts the stretches there too.
    parts = [(*divmod(int(part[0]), length + 1), len(part)) for part in stretches(times + times // length)]
    for run in np.ndindex(*map(len, runs)):
        done, prefix = 0, "".join(f"{axis[index]}." for axis, index in zip(runs, run, strict=True))
        for chunk, first, count in parts:
            with open(f"{array}/{prefix}{chunk}{'.0' * len(state)}", "rb") as stream:
                stream.seek(first * size)
                if stream.readinto(values[run][done : done + count].data) != count * size:
                    raise OSError(f"{stream.name} is cut short. Prepare the store again.")
            done += count
    for axis, wanted in enumerate(list(indices.values())[-len(state) :], values.ndim - len(state)):
        values = values[*[slice(None)] * axis, as_slice(wanted)]
    return values
