"""Moving fields to another grid. A new cell is the mean of the old ones, weighted by the area they share."""

import itertools
import math
from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
import xarray as xr

from ..config.checks import check_number
from .curvilinear import in_degrees
from .grid import TOLERANCE, Grid, GridMismatch, Positions
from .layout import Layout
from .lazy import Indices, as_slice, block, lazy
from .plane import mapping_name, with_grid_coordinates
from .points import Spots, extent
from .roles import stated
from .values import Holes, range_attrs

FINEST = 0.01  # degrees
COVERED = 1 - 4 * TOLERANCE  # the share of a new cell that the old grid must fill
SAMPLES, MOST_SAMPLES = 3, 32  # along each axis: for each old cell, and in one new cell

Linear = Callable[[np.ndarray], np.ndarray]


class Regridder:
    """A map from (..., y, x) on `source` to float32 on `target`.

    Missing values take no part, and a new cell that holds only such is missing too.

    Args:
        smooth: Interpolate bilinearly, as suits a coarser source.
        partly: Let the cells that `source` does not cover be missing. Otherwise they are refused.
    """

    def __init__(self, source: Grid, target: Grid, smooth: bool = False, partly: bool = False):
        if source.located != target.located:
            raise ValueError("A grid of latitude and longitude and one of y and x cannot be regridded to each other.")
        if smooth:
            self._linear, self._covered = _bilinear(source, target)
        elif source.cells or target.cells:
            self._linear, self._covered = _sampled(source, target)
        else:
            self._linear, self._covered = _by_overlap(source, target)
        if not (self._covered.any() if partly else self._covered.all()):
            row, column = np.argwhere(~self._covered)[0]
            y, x = (each[row, column] for each in target.latlon())
            raise ValueError(f"The data, {extent(source)}, do not cover the new grid's cell at {y:g}, {x:g}.")

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if (absent := np.isnan(values)).any():
            shares = self._linear(~absent)
            new = self._linear(np.where(absent, 0, values)) / np.where(shares > 1e-6, shares, np.nan)
        else:
            new = self._linear(values)
        return np.where(self._covered, new, np.nan).astype(np.float32)


def _by_overlap(source: Grid, target: Grid) -> tuple[Linear, np.ndarray]:
    """Exact for two grids of straight rows and columns, along one axis after the other."""
    weights, covered = [], []
    for axis, (old, new) in enumerate(zip(source.edges(), target.edges(), strict=True)):
        if source.spherical and axis == 0:
            old, new = np.sin(np.deg2rad(old)), np.sin(np.deg2rad(new))
        period = 360 if source.spherical and axis == 1 else (old[-1] - old[0]) * source.periodic[axis]
        shared = np.zeros((len(new) - 1, len(old) - 1))
        for shift in {-period, 0, period}:
            starts, ends = np.maximum(new[:-1, None], old[:-1] + shift), np.minimum(new[1:, None], old[1:] + shift)
            shared += (ends - starts).clip(0)
        covered.append(shared.sum(1) > COVERED * np.diff(new))
        weights.append(shared / shared.sum(1, keepdims=True).clip(1e-300))
    return lambda values: weights[0] @ values @ weights[1].T, np.outer(*covered)


def _sampled(source: Grid, target: Grid) -> tuple[Linear, np.ndarray]:
    """For cells of any shape: the share of an even lattice of points in the new cell that falls in each old one."""
    count = int(np.clip(np.ceil(SAMPLES * max(_stretch(Spots.of(source, *target.latlon())))), SAMPLES, MOST_SAMPLES))
    cells, inside = [], []
    for up, right in itertools.product((np.arange(count) + 0.5) / count, repeat=2):
        spots = Spots.of(source, *_within_cells(target, up, right))
        cells.append(spots.nearest())
        inside.append(spots.inside)
    found = np.sum(inside, 0)
    return _sparse(np.stack(cells), np.stack(inside) / found.clip(1), source), found > COVERED * count**2


def _within_cells(grid: Grid, up: float, right: float) -> tuple[np.ndarray, np.ndarray]:
    """The latitude and longitude of the point in each cell that lies these shares of its area along y and x."""
    if grid.cells:
        along_y, along_x = grid.steps
        return in_degrees(grid.points + (up - 0.5) * along_y + (right - 0.5) * along_x)
    y, x = grid.edges()
    sines = np.sin(np.deg2rad(y))
    latitudes = np.rad2deg(np.arcsin(sines[:-1] + up * np.diff(sines)))
    latitude, longitude = np.meshgrid(latitudes, x[:-1] + right * np.diff(x), indexing="ij")
    return latitude, longitude


def _bilinear(source: Grid, target: Grid) -> tuple[Linear, np.ndarray]:
    spots = Spots.of(source, *target.latlon())
    if _are_centres(spots):
        return _sparse(spots.nearest()[None], np.ones((1, *target.shape)), source), spots.inside
    return _sparse(*spots.corners(), source), spots.inside


def _sparse(cells: np.ndarray, weights: np.ndarray, source: Grid) -> Linear:
    """The weighted sums of the old `cells`, given by flat index. Both arrays are (term, new y, new x)."""
    from scipy.sparse import csr_array  # SciPy takes a while to load, and most grids need none of it.

    shape = cells.shape[1:]
    new = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), cells.shape)
    matrix = csr_array((weights.ravel(), (new.ravel(), cells.ravel())), (math.prod(shape), math.prod(source.shape)))
    return lambda values: (matrix @ values.reshape(-1, matrix.shape[1]).T).T.reshape(*values.shape[:-2], *shape)


def _stretch(centres: Spots) -> list[float]:
    """How many old cells a step along each of the new grid's axes passes."""
    steps = (np.hypot(np.diff(centres.rows, axis=axis), np.diff(centres.columns, axis=axis)) for axis in (0, 1))
    both_inside = (centres.inside[1:] & centres.inside[:-1], centres.inside[:, 1:] & centres.inside[:, :-1])
    return [float(np.median(each[known])) if known.any() else 0 for each, known in zip(steps, both_inside, strict=True)]


def _are_centres(spots: Spots) -> bool:
    """Whether all lie at the centres of old cells."""
    numbers = np.stack([spots.rows, spots.columns])
    return bool(spots.inside.all() and np.abs(numbers - np.rint(numbers)).max() < TOLERANCE)


def regular_grid(resolution: float, source: Grid) -> Grid:
    """The cells of WeatherBench's grid of this many degrees that lie within the bounds of `source`.

    Its longitudes start at 0, and its latitudes half a cell from the pole.
    """
    check_number("resolution", resolution, positive=True, most=90)
    if not source.located:
        raise ValueError("resolution is in degrees, but the data are on a plane. Give a file on the new grid as like.")
    if resolution < FINEST or not math.isclose(rows := 180 / resolution, round(rows), rel_tol=1e-4):
        raise ValueError(f"resolution is {resolution}, but must divide 180 degrees and be {FINEST} or more.")
    step = 180 / round(rows)
    south, north, west, east = _bounds(source)

    def inside(low: float, high: float, offset: float) -> tuple[float, ...]:
        first = math.ceil(low / step - offset + 0.5 - TOLERANCE)
        last = math.floor(high / step - offset - 0.5 + TOLERANCE)
        return tuple(((np.arange(first, last + 1) + offset) * step).tolist())

    circle = math.isclose(east - west, 360, rel_tol=1e-4)
    y = inside(south, north, 0.5 - 90 / step)
    x = inside(-step / 2, 360 - step / 2, 0) if circle else inside(west, east, 0)
    if min(len(y), len(x)) < 2:
        raise ValueError(f"The data's region holds only {len(y)}x{len(x)} cells of {resolution} degrees. Go finer.")
    return Grid(y, x, True, (False, circle))


def _bounds(grid: Grid) -> tuple[float, float, float, float]:
    """South, north, west and east."""
    if not grid.cells:
        (south, *_, north), (west, *_, east) = grid.edges()
        return (south, north, 0, 360) if grid.periodic[1] else (south, north, west, east)
    latitudes, longitudes = grid.latlon()
    has_south, has_north = Spots.of(grid, np.array([-90.0, 90]), np.zeros(2)).inside
    south, north = -90 if has_south else latitudes.min(), 90 if has_north else latitudes.max()
    if has_south or has_north or grid.periodic[1]:
        return south, north, 0, 360
    longitudes = np.unique(longitudes % 360)
    gaps = np.diff(longitudes, append=longitudes[0] + 360)
    west = longitudes[(gaps.argmax() + 1) % len(gaps)]
    return south, north, west, west + 360 - gaps.max()


def regridded(data: xr.Dataset, layout: Layout, coarser: bool = False) -> xr.Dataset:
    """The data on the layout's grid: as they are if they lie on it, and else lazily regridded.

    They may be finer, or cover more at the same resolution. With `coarser`, any that cover it are interpolated.
    """
    data, target = with_grid_coordinates(data), layout.grid
    try:
        target.positions_in(data)
        return data
    except GridMismatch:
        source = Grid.of(data, None if target.located else target.periodic[0] or None)
        if source.located != target.located:
            raise
        centres = Spots.of(source, *target.latlon())
        stretch = _stretch(centres)
        finer = min(stretch) > 1 - TOLERANCE and max(stretch) > 1.1
        if not (finer or coarser or _are_centres(centres)):
            raise
    regrid = Regridder(source, target, smooth=not finer)
    positions, frame = source.positions_in(data), target.frame()
    plane = dict(zip(frame.coords, target.shape, strict=False))

    moved = data.drop_dims(list(positions)).drop_vars([mapping_name(data)], errors="ignore")
    moved = moved.assign_coords(frame.coords)
    for name, field in data.data_vars.items():
        if set(positions) <= set(field.dims):
            sizes = {dim: size for dim, size in field.sizes.items() if dim not in positions} | plane
            read = partial(_read_regridded, field.variable, Holes.of(field), positions, regrid, layout.masked)
            stale = ("grid_mapping", "cell_measures", "coordinates", "valid_range", "valid_min", "valid_max")
            attrs = {key: value for key, value in field.attrs.items() if key not in stale} | range_attrs(field)
            moved[name] = lazy(sizes, read, attrs)
            if "dtype" in field.encoding:  # Its file says which of the scalar levels are its own.
                listed = [each for each in stated(field, "coordinates").split() if each in moved.coords]
                moved.variables[name].encoding = {"dtype": np.dtype("f4"), "coordinates": " ".join(listed) or None}
    return moved


def _read_regridded(
    variable: xr.Variable, holes: Holes, positions: Positions, regrid: Regridder, masked: bool, indices: Indices
) -> np.ndarray:
    *leading, (_, new_rows), (_, new_columns) = indices.items()
    whole: dict[Hashable, np.ndarray] = {dim: np.arange(len(order)) for dim, order in positions.items()}
    rows, columns = map(as_slice, positions.values())
    old = holes.blank(block(variable, dict(leading) | whole))[..., rows, :][..., columns]
    new = regrid(old)
    if not masked and (absent := np.isnan(old)).any():  # With no mask to explain it, a hole stays a hole.
        new[regrid(absent) > 0] = np.nan
    return new[..., as_slice(new_rows), :][..., as_slice(new_columns)]
