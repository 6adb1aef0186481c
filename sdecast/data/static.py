"""Fields that do not change in time, such as orography and the land-sea mask."""

import numpy as np
import xarray as xr

from .grid import Grid, horizontal_dims
from .sources import Paths, _open, expand


def read_static(source: Paths | xr.Dataset, grid: Grid) -> tuple[list[str], np.ndarray]:
    """The names and the float32 values, (n, y, x), of the static fields in files or a Dataset that is on `grid`."""
    if not isinstance(source, xr.Dataset):
        paths = source if isinstance(source, list | tuple) else [source]
        source = xr.merge([_open(file, False) for path in paths for file in expand(path)])
    return static_of(source, grid)


def static_of(data: xr.Dataset, grid: Grid) -> tuple[list[str], np.ndarray]:
    """The same for the static fields that a dataset holds beside its others. There may be none."""
    dims = horizontal_dims(data)
    names = [str(n) for n, f in data.data_vars.items() if set(f.dims) == set(dims) and n not in ("lat2d", "lon2d")]
    fields = [data[name].compute().isel(grid.positions_in(data)).transpose(*dims).values for name in names]
    return names, np.array(fields, np.float32).reshape(-1, *grid.shape)
