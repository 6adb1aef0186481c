"""Variables whose values are read when they are indexed.

`xarray.open_mfdataset` would load a whole chunk for one state, and a chunk may be a year's file.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

Indices = Mapping[Hashable, np.ndarray]


class _Array(BackendArray):
    def __init__(self, sizes: Mapping[Hashable, int], read: Callable[[Indices], np.ndarray]):
        self.dims, self.shape, self.dtype, self.read = tuple(sizes), tuple(sizes.values()), np.dtype("f4"), read

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._outer)

    def _outer(self, key: tuple[Any, ...]) -> np.ndarray:
        parts = [
            np.arange(*part.indices(size)) if isinstance(part, slice) else np.asarray(part)
            for part, size in zip(key, self.shape, strict=True)
        ]
        shape = [part.size for part in parts if part.ndim]
        if 0 in shape:
            return np.empty(shape, self.dtype)
        values = self.read(dict(zip(self.dims, map(np.atleast_1d, parts), strict=True)))
        return values.astype(self.dtype, copy=False).reshape(shape)


def lazy(sizes: Mapping[Hashable, int], read: Callable[[Indices], np.ndarray], attrs: Mapping[Any, Any]) -> xr.Variable:
    """A float32 variable. `read` gets some indices for each dimension, and returns the block that they span."""
    return xr.Variable(tuple(sizes), indexing.LazilyIndexedArray(_Array(sizes, read)), dict(attrs))


def as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """The same indices as a slice if they rise evenly, which spares arrays a copy and files many reads."""
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    if len(indices) and step > 0 and (np.diff(indices) == step).all():
        return slice(int(indices[0]), int(indices[-1]) + 1, int(step))
    return indices


def stretches(indices: np.ndarray) -> list[np.ndarray]:
    """The indices, cut wherever one does not follow the last."""
    return np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)


def block(variable: xr.Variable, indices: Indices) -> np.ndarray:
    """The values at `indices`, with axes in their order. An axis that the variable lacks has length 1."""
    loaded = variable.isel({dim: as_slice(indices[dim]) for dim in variable.dims}).values
    order = [variable.dims.index(dim) for dim in indices if dim in variable.dims]
    lacking = tuple(i for i, dim in enumerate(indices) if dim not in variable.dims)
    return np.expand_dims(loaded.transpose(order), lacking)


def merge_versions(field: xr.DataArray) -> xr.DataArray:
    """The field without an `expver` dimension: final ERA5 (version 1), filled from the preliminary ERA5T (5)."""
    if "expver" not in field.dims:
        return field
    versions = [field.isel(expver=index, drop=True) for index in np.argsort(field["expver"].values.astype(int))]
    read = partial(_first_valid, [version.variable for version in versions])
    return xr.DataArray(lazy(versions[0].sizes, read, field.attrs), versions[0].coords, name=field.name)


def _first_valid(versions: list[xr.Variable], indices: Indices) -> np.ndarray:
    values = block(versions[0], indices)
    for version in versions[1:]:
        if (gaps := np.isnan(values)).any():
            values = np.where(gaps, block(version, indices), values)
    return values
