"""First-order conservative regridding: a new cell is the mean of the old ones, weighted by the area they share."""

import math

import numpy as np

from ..config.checks import check_number
from .grid import TOLERANCE, Grid

FINEST = 0.01  # degrees


class Regridder:
    """A map from (..., y, x) on `source` to float32 on `target`, which `source` must cover."""

    def __init__(self, source: Grid, target: Grid):
        if source.spherical != target.spherical:
            raise ValueError("A grid of latitude and longitude and one of y and x cannot be regridded to each other.")
        weights = []
        for axis, shares in zip("yx", _shares(source, target), strict=True):
            if not (covered := shares.sum(1) > 1 - 4 * TOLERANCE).all():
                name = {"y": "latitude", "x": "longitude"}[axis] if source.spherical else axis
                old, new = getattr(source, axis), getattr(target, axis)
                raise ValueError(
                    f"The data, whose {name} runs from {old[0]:g} to {old[-1]:g}, do not cover the new grid's cell "
                    f"at {new[covered.argmin()]:g}. Choose a grid inside theirs."
                )
            weights.append(shares / shares.sum(1, keepdims=True))
        self._rows, self._columns = weights

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (self._rows @ values @ self._columns.T).astype(np.float32)


def regular_grid(resolution: float, source: Grid) -> Grid:
    """The cells of WeatherBench's grid of this many degrees that `source` covers.

    Its longitudes start at 0, and its latitudes half a cell from the pole.
    """
    check_number("resolution", resolution, positive=True, most=90)
    if not source.spherical:
        raise ValueError("resolution is in degrees, but the data are on a plane. Give a file on the new grid as like.")
    if resolution < FINEST or not math.isclose(rows := 180 / resolution, round(rows), rel_tol=1e-4):
        raise ValueError(f"resolution is {resolution}, but must divide 180 degrees and be {FINEST} or more.")
    step = 180 / round(rows)
    (south, *_, north), (west, *_, east) = source.edges()

    def inside(low: float, high: float, offset: float) -> tuple[float, ...]:
        first, last = (
            math.ceil(low / step - offset + 0.5 - TOLERANCE),
            math.floor(high / step - offset - 0.5 + TOLERANCE),
        )
        return tuple(((np.arange(first, last + 1) + offset) * step).tolist())

    y = inside(south, north, 0.5 - 90 / step)
    x = inside(-step / 2, 360 - step / 2, 0) if source.periodic[1] else inside(west, east, 0)
    if min(len(y), len(x)) < 2:
        raise ValueError(f"The data's region holds only {len(y)}x{len(x)} cells of {resolution} degrees. Go finer.")
    return Grid(y, x, True, source.periodic)


def _shares(source: Grid, target: Grid) -> list[np.ndarray]:
    """For y and x, the part of each new cell that each old cell fills, shaped (new, old)."""
    shares = []
    for axis, (old, new) in enumerate(zip(source.edges(), target.edges(), strict=True)):
        if source.spherical and axis == 0:
            old, new = np.sin(np.deg2rad(old)), np.sin(np.deg2rad(new))
        period = 360 if source.spherical and axis == 1 else (old[-1] - old[0]) * source.periodic[axis]
        shared = sum(
            (np.minimum(new[1:, None], old[1:] + shift) - np.maximum(new[:-1, None], old[:-1] + shift)).clip(0)
            for shift in {-period, 0, period}
        )
        shares.append(shared / np.diff(new)[:, None])
    return shares
