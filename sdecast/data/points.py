"""Places among a grid's cells, and the values there."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from .curvilinear import on_sphere
from .grid import TOLERANCE, Grid
from .plane import ANGLE_ATTRS

PLACE = "place"
FOLD = 0.55  # cells: how far a curvilinear grid reaches past its outer centres, since its edges are not straight


@dataclass(frozen=True)
class Spots:
    """Positions on a grid as fractional row and column numbers, and whether each lies inside it."""

    grid: Grid
    rows: np.ndarray
    columns: np.ndarray
    inside: np.ndarray

    @classmethod
    def of(cls, grid: Grid, y: np.ndarray, x: np.ndarray) -> "Spots":
        """`y` and `x` are latitudes and longitudes if the grid is on Earth, and else its own coordinates."""
        if grid.cells:
            return cls(grid, *_among_cells(grid, on_sphere(y, x)))
        numbers, inside = [], np.ones(np.shape(y), bool)
        for axis, (values, centres, edges) in enumerate(zip((y, x), (grid.y, grid.x), grid.edges(), strict=True)):
            slack = TOLERANCE * np.diff(centres).min()
            if grid.spherical and axis == 1:
                values = (values - edges[0] + slack) % 360 + edges[0] - slack
            inside &= (edges[0] - slack <= values) & (values <= edges[-1] + slack)
            padded = np.pad(np.array(centres, float), 1, mode="reflect", reflect_type="odd")
            numbers.append(np.interp(values, padded, np.arange(-1, len(centres) + 1)))
        return cls(grid, numbers[0], numbers[1], inside)

    def nearest(self) -> np.ndarray:
        """The flat index of the cell that holds each."""
        return self._flat(np.rint(self.rows), np.rint(self.columns))

    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """The flat indices of the four cells around each, and their bilinear weights. Both are (4, ...)."""
        row, column = np.floor(self.rows), np.floor(self.columns)
        cells, weights = [], []
        for up, right in np.ndindex(2, 2):
            cells.append(self._flat(row + up, column + right))
            weights.append((1 - np.abs(self.rows - row - up)) * (1 - np.abs(self.columns - column - right)))
        return np.stack(cells), np.stack(weights)

    def _flat(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        row, column = (
            numbers.astype(int) % length if wraps else numbers.astype(int).clip(0, length - 1)
            for numbers, length, wraps in zip((rows, columns), self.grid.shape, self.grid.periodic, strict=True)
        )
        return row * self.grid.shape[1] + column


def _among_cells(grid: Grid, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the nearest centre, the offset to a target is so many of that cell's steps along y and x."""
    distances, cells = _search_tree(grid).query(targets)
    row, column = np.unravel_index(cells, grid.shape)
    along_y, along_x = (steps[row, column] for steps in grid.steps)
    offset, normal = targets - grid.points[row, column], np.cross(along_y, along_x)
    area_squared = np.vecdot(normal, normal).clip(min=1e-300)
    rows = row + (np.vecdot(np.cross(offset, along_x), normal) / area_squared).clip(-1, 1)
    columns = column + (np.vecdot(np.cross(along_y, offset), normal) / area_squared).clip(-1, 1)

    inside = distances < np.linalg.norm(along_y, axis=-1) + np.linalg.norm(along_x, axis=-1)
    for numbers, length, wraps in zip((rows, columns), grid.shape, grid.periodic, strict=True):
        inside &= wraps | ((numbers >= -FOLD) & (numbers <= length - 1 + FOLD))
    return rows, columns, inside


@functools.lru_cache(1)
def _search_tree(grid: Grid) -> Any:
    from scipy.spatial import KDTree  # SciPy takes a while to load, and most grids need none of it.

    return KDTree(grid.points.reshape(-1, 3))


class Points:
    """The values at `places`, each (latitude, longitude) or on a plane (y, x), by bilinear interpolation.

    Cells that are not `valid`, (channel, y, x), take no part. A channel is NaN at a place that has no others around it.
    """

    def __init__(self, grid: Grid, places: Sequence[Sequence[float]], valid: np.ndarray | None = None):
        self.grid, self.places = grid, _checked(places)
        self.spots = Spots.of(grid, *self.places.T)
        if not self.spots.inside.all():
            y, x = self.places[self.spots.inside.argmin()]
            first = "latitude" if grid.located else "y"
            raise ValueError(f"The place {y:g}, {x:g} is outside the grid, {extent(grid)}. Give {first} first.")
        self._cells, weights = self.spots.corners()
        valid = np.ones((1, *grid.shape), bool) if valid is None else valid
        weights = weights * valid.reshape(len(valid), -1)[:, self._cells]
        totals = weights.sum(1, keepdims=True)
        if (empty := ~totals.any((0, 1))).any():
            y, x = self.places[empty.argmax()]
            raise ValueError(f"The place {y:g}, {x:g} lies under the data's mask. Choose one that has values.")
        self._weights = weights / np.where(totals > 0, totals, np.nan)

    def __len__(self) -> int:
        return len(self.places)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """From (..., channel, y, x) to (..., channel, place)."""
        around = values.reshape(*values.shape[:-2], -1)[..., self._cells]
        return (np.where(self._weights > 0, around, 0) * self._weights).sum(-2).astype(values.dtype)

    def coordinates(self) -> dict[str, xr.Variable]:
        attrs = ANGLE_ATTRS if self.grid.located else {"y": {}, "x": {}}
        return {name: xr.Variable(PLACE, each, attrs[name]) for name, each in zip(attrs, self.places.T, strict=True)}


def extent(grid: Grid) -> str:
    """The grid's bounds, as a clause for a message."""
    y_name, x_name = ("latitude", "longitude") if grid.located else ("y", "x")
    y, x = grid.latlon() if grid.cells else (np.array(grid.y), np.array(grid.x))
    west, east = (x.min() - 360, x.max() - 360) if grid.located and x.max() >= 360 else (x.min(), x.max())
    return f"whose {x_name} runs from {west:g} to {east:g} and whose {y_name} runs from {y.min():g} to {y.max():g}"


def _checked(places: Sequence[Sequence[float]]) -> np.ndarray:
    try:
        pairs = np.array(places, float)
        if pairs.ndim == 2 and pairs.shape[1] == 2 and np.isfinite(pairs).all():
            return pairs
    except (TypeError, ValueError):
        pass
    raise ValueError(f"A place must be two numbers, latitude and longitude or y and x, but {places!r} was given.")
