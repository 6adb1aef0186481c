"""Fields that do not change in time, such as orography and the land-sea mask."""

import numpy as np
import xarray as xr

from .axes import TIME
from .grid import LATITUDE, LONGITUDE, Grid, find_name, horizontal_dims
from .lazy import merge_versions
from .opening import Paths, find_files, naming, open_parts
from .regrid import Regridder

# Their numbers are labels, which a network would take for amounts and regridding would average.
CATEGORIES = ("slt", "soil_type", "tvl", "tvh", "type_of_low_vegetation", "type_of_high_vegetation")

Static = tuple[list[str], np.ndarray]


def read_static(source: Paths | xr.Dataset, grid: Grid, regrid: bool = False) -> Static:
    """The names and the float32 values, (n, y, x), of the static fields in files or a Dataset.

    They must be on `grid`, in any order, unless `regrid`. A field may have times, as Copernicus gives even
    to orography, if its first and last agree.
    """
    if isinstance(source, xr.Dataset):
        parts = [("The static fields", source)]
    else:
        parts = [(str(file), part) for file in find_files(source) for part in open_parts(file)]
    found: dict[str, np.ndarray] = {}
    for label, part in parts:
        with naming(label):
            for name, values in _aligned(static_fields(_timeless(part)), grid, regrid).items():
                if not np.array_equal(found.setdefault(name, values), values):
                    raise ValueError(f"{name!r} differs from the field of that name in another file. Give one of them.")
    if not found:
        with naming(*dict(parts)):
            raise ValueError("No field is constant in time and varies over the grid.")
    return _stacked(found, grid)


def static_of(data: xr.Dataset, grid: Grid) -> Static:
    """The same for the static fields that a dataset holds beside its others. There may be none."""
    return _stacked(_aligned(static_fields(data), grid, regrid=False), grid)


def static_fields(data: xr.Dataset) -> dict[str, xr.DataArray]:
    """The numeric variables that have only the grid's dimensions. A dataset of a single state has none."""
    if (time := find_name(data, TIME)) and time not in data.dims:
        return {}
    dims = set(horizontal_dims(data))
    return {
        str(name): field
        for name, field in data.data_vars.items()
        if set(field.dims) == dims and field.dtype.kind in "biuf" and str(name).lower() not in CATEGORIES
    }


def _timeless(data: xr.Dataset) -> xr.Dataset:
    time, fields = find_name(data, TIME), {}
    for name in data.data_vars:
        field = merge_versions(data[name])
        if time in field.dims and field.isel({time: 0}, drop=True).equals(field.isel({time: -1}, drop=True)):
            field = field.isel({time: 0})
        fields[name] = field.squeeze().reset_coords(drop=True)
    return xr.Dataset(fields, {dim: data[dim].variable for dim in horizontal_dims(data) if dim in data.coords})


def _aligned(fields: dict[str, xr.DataArray], grid: Grid, regrid: bool) -> dict[str, np.ndarray]:
    """The values on `grid`, without fields that tell a model nothing: uniform ones, and copies of coordinates."""
    found = {}
    for name, field in fields.items():
        own = Grid.of(field, None if grid.spherical else grid.periodic[0]) if regrid else grid
        field, positions = field.compute().astype(np.float32), own.positions_in(field)
        if not np.isfinite(field).all():
            raise ValueError(f"The static field {name!r} has missing or non-finite values. Fill them, or drop it.")
        angles = (field - field[dim] for dim in field.dims if str(dim).lower() in LATITUDE + LONGITUDE)
        if field.min() < field.max() and not any(abs((angle + 180) % 360 - 180).max() < 1e-3 for angle in angles):
            values = field.isel(positions).transpose(*positions).values
            found[name] = values if own == grid else Regridder(own, grid)(values)
    return found


def _stacked(fields: dict[str, np.ndarray], grid: Grid) -> Static:
    return list(fields), np.array(list(fields.values()), np.float32).reshape(-1, *grid.shape)
