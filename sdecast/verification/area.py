"""The cells that are scored: those that hold values, lie in the region asked for, and are not given as a boundary."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.grid import Grid
from ..data.layout import Layout
from ..data.points import extent
from .spectra import power_spectrum, wavenumbers

ROUNDING = 1e-4  # degrees, or parts of a plane's width: a cell on a region's edge belongs to it


class Area:
    """What scores and spectra are taken over.

    Attributes:
        scored: Whether each cell counts, (channel, y, x).
        weights: The areas of those cells, with a mean of 1 in each channel, and 0 in the others.
    """

    def __init__(self, layout: Layout, region: Sequence[float] | None, boundary: int):
        grid = layout.grid
        chosen = ~grid.rim(boundary) & (True if region is None else _inside(grid, region))
        self.layout, self.scored = layout, layout.valid & chosen
        if not (counts := self.scored.sum((1, 2))).all():
            raise ValueError(
                f"No cell of {layout.channels[counts.argmin()]!r} is left to score on the grid, {extent(grid)}. "
                "Give a region that holds some, as south, north, west and east."
            )
        areas = grid.weights() * self.scored
        self.weights = torch.from_numpy(areas / areas.mean((1, 2), keepdims=True))

        # Spectra need whole rows and columns, so they take the box around the chosen cells.
        rows, columns = (_stretch(chosen.any(1 - axis), grid.periodic[axis]) for axis in (0, 1))
        cells = np.ravel_multi_index(np.ix_(rows, columns), grid.shape)
        self._box, self._filled = grid, None
        if layout.masked:
            self._filled = torch.from_numpy(layout.nearest[:, cells.ravel()])
        elif cells.shape != grid.shape:
            self._filled = torch.from_numpy(cells.ravel()).expand(len(layout.channels), -1)
        if cells.shape != grid.shape:
            wraps = False, grid.periodic[1] and len(columns) == grid.shape[1]
            y, x = np.array(grid.y)[rows], np.array(grid.x)[columns]
            self._box = Grid(tuple(y), tuple(x), grid.spherical and len(rows) > 1, wraps)

    def spectrum(self, fields: Tensor) -> np.ndarray:
        """The power, (..., channel, wavenumber), of (..., channel, y, x). A masked cell takes its neighbour's value."""
        if self._filled is not None:
            cells = self._filled.to(fields.device).expand(*fields.shape[:-2], -1)
            fields = fields.flatten(-2).gather(-1, cells).unflatten(-1, self._box.shape)
        return power_spectrum(fields, self._box)

    def blanked(self, maps: np.ndarray) -> np.ndarray:
        """`maps`, (..., channel, y, x), with NaN under the mask."""
        return np.where(self.layout.valid, maps, np.float32("nan"))

    def variables(self) -> dict[str, Any]:
        return {"scored": (("field", "y", "x"), self.scored), "wavenumber": wavenumbers(self._box)}


def _inside(grid: Grid, region: Sequence[float]) -> np.ndarray:
    """Whether each cell's centre lies in (south, north, west, east), or on a plane between two y and two x."""
    if isinstance(region, str) or np.shape(region) != (4,) or not np.isfinite(region).all():
        raise ValueError(f"region is {region!r}, but must be four numbers: south, north, west and east.")
    south, north, west, east = region
    if south > north or (grid.located and max(-south, north) > 90):
        raise ValueError(f"The region runs from {south:g} to {north:g}. Give south, north, west, east in order.")
    if not grid.located:
        y, x = grid.latlon()
        slack = ROUNDING * np.ptp(x)
        return (south - slack <= y) & (y <= north + slack) & (west - slack <= x) & (x <= east + slack)
    latitude, longitude = grid.latlon()
    width = 360 if east - west >= 360 else (east - west) % 360
    in_longitude = (longitude - west + ROUNDING) % 360 <= width + 2 * ROUNDING
    return (south - ROUNDING <= latitude) & (latitude <= north + ROUNDING) & in_longitude


def _stretch(used: np.ndarray, wraps: bool) -> np.ndarray:
    """The shortest run of indices that holds all those `used`. On an axis that wraps, it may cross the seam."""
    indices = np.flatnonzero(used)
    if not wraps or used.all():
        return np.arange(indices[0], indices[-1] + 1)
    gaps = np.diff(indices, append=indices[0] + len(used))
    first = indices[(gaps.argmax() + 1) % len(indices)]
    return (first + np.arange(len(used) - gaps.max() + 1)) % len(used)
