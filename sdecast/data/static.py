"""Fields that do not change in time, such as orography and the land-sea mask."""

import numpy as np
import xarray as xr

from .axes import time_coordinates, time_name
from .conventions import as_data, is_constant
from .grid import Grid
from .lazy import merge_versions
from .opening import Paths, find_files, naming, open_parts
from .plane import horizontal_dims, with_grid_coordinates
from .regrid import Regridder
from .values import Holes

# Their numbers are labels, which a network would take for amounts and regridding would average.
CATEGORIES = ("slt", "soil_type", "tvl", "tvh", "type_of_low_vegetation", "type_of_high_vegetation")
MOST_COMPARED = 1000  # times

Static = tuple[list[str], np.ndarray]


def read_static(source: Paths | xr.Dataset, grid: Grid, regrid: bool = False, used: np.ndarray | None = None) -> Static:
    """The names and the float32 values, (n, y, x), of the static fields in files or a Dataset.

    They must be on `grid`, in any order, unless `regrid`. A field may have times, as Copernicus gives even
    to orography, if it is the same at all of them. It may be missing in the cells that are not `used`, (y, x).
    """
    if isinstance(source, xr.Dataset):
        parts = [("The static fields", source)]
    else:
        parts = [(str(file), part) for file in find_files(source) for part in open_parts(file)]
    found: dict[str, np.ndarray] = {}
    for label, part in parts:
        with naming(label):
            for name, values in _aligned(static_fields(_timeless(as_data(part))), grid, regrid, used).items():
                if not np.array_equal(found.setdefault(name, values), values):
                    raise ValueError(f"{name!r} differs from the field of that name in another file. Give one of them.")
    if not found:
        with naming(*dict(parts)):
            raise ValueError("No field is constant in time and varies over the grid.")
    return _stacked(found, grid)


def static_of(data: xr.Dataset, grid: Grid, regrid: bool = False, used: np.ndarray | None = None) -> Static:
    """The same for the static fields that a dataset holds beside its others. There may be none."""
    return _stacked(_aligned(static_fields(data), grid, regrid, used), grid)


def static_fields(data: xr.Dataset) -> dict[str, xr.DataArray]:
    """The numeric variables that have only the grid's dimensions. A dataset of a single state has none."""
    if time_coordinates(data) and time_name(data) not in data.dims:
        return {}
    data = with_grid_coordinates(data)
    dims = set(horizontal_dims(data))
    return {
        str(name): field
        for name, field in data.data_vars.items()
        if set(field.dims) == dims and field.dtype.kind in "biuf" and str(name).lower() not in CATEGORIES
    }


def _timeless(data: xr.Dataset) -> xr.Dataset:
    """The fields that are the same at all times, at their first."""
    data = data.assign({name: merge_versions(field) for name, field in data.data_vars.items()})
    if time_coordinates(data):
        time = time_name(data)
        constant = [name for name, field in data.data_vars.items() if is_constant(field, time, MOST_COMPARED)]
        data = data.drop_vars(set(data.data_vars) - set(constant)).isel({time: 0}, missing_dims="ignore")
    return data.squeeze().drop_vars(time_coordinates(data), errors="ignore")


def _aligned(
    fields: dict[str, xr.DataArray], grid: Grid, regrid: bool, used: np.ndarray | None
) -> dict[str, np.ndarray]:
    """The values on `grid`, without fields that tell a model nothing: uniform ones, and copies of coordinates."""
    found = {}
    for name, field in fields.items():
        own = Grid.of(field, None if grid.located else grid.periodic[0]) if regrid else grid
        positions = own.positions_in(field)
        values = field.variable.compute().isel(positions).transpose(*positions).values.astype(np.float32)
        values = Holes.of(field).blank(values)
        angles = own.latlon() if own.located else ()
        if any(np.abs((values - angle + 180) % 360 - 180).max() < 1e-3 for angle in angles):
            continue
        if own != grid:
            values = Regridder(own, grid, partly=bool(own.cells))(values)
        absent = np.isnan(values)
        if (absent if used is None else absent & used).any():
            raise ValueError(f"The static field {name!r} has missing values where the data have none. Fill or drop it.")
        if np.ptp(known := values[~absent]):
            found[name] = np.where(absent, known.mean(), values)
    return found


def _stacked(fields: dict[str, np.ndarray], grid: Grid) -> Static:
    return list(fields), np.array(list(fields.values()), np.float32).reshape(-1, *grid.shape)
