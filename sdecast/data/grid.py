"""Horizontal grids, and matching two of them by their coordinates."""

import json
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from . import curvilinear
from .packing import pack, unpack
from .plane import ANGLE_ATTRS, Plane, mapping_name, plain_attrs, stated_areas, with_grid_coordinates
from .roles import Labelled

TOLERANCE = 0.01  # of a cell: float32 and rounded coordinates match, shifted grids do not
POLAR = 0.9  # of a cell: the last row of a Gaussian grid lies 0.77 from the pole
AREA = "cell_area"

Positions = dict[Hashable, np.ndarray]


class GridMismatch(ValueError):
    """The data are well formed, but lie on another grid."""


@dataclass(frozen=True)
class Grid:
    """Rows and columns at rising coordinates `y` and `x`, which are latitude and longitude if it is `spherical`.

    Attributes:
        cells: For a rotated, projected or curvilinear grid, each cell's latitude, longitude and area, packed.
        labels: For such a grid, the names and attributes of its axes and its grid_mapping, as JSON.
    """

    y: tuple[float, ...]
    x: tuple[float, ...]
    spherical: bool
    periodic: tuple[bool, bool]
    cells: str = field(default="", repr=False)
    labels: str = field(default="", repr=False, compare=False)

    @classmethod
    def of(cls, data: Labelled, periodic: bool | None = None) -> "Grid":
        """The grid of `data`. On Earth, x wraps only if it goes full circle.

        A plane wraps on both axes if `periodic`. By default it does if it is an SQG run: `theta` on a `surface`.
        """
        data = with_grid_coordinates(data) if isinstance(data, xr.Dataset) else data
        plane = Plane.bare(data) if periodic else Plane.of(data)
        y, x = np.sort(plane.y), np.sort(plane.x)
        if plane.regular:
            if periodic is not None and Plane.bare(data).regular:
                raise ValueError("periodic applies to y-x grids only. Longitude wraps by itself on a full circle.")
            steps = np.diff(x, append=x[0] + 360)
            circle = bool(np.ptp(steps) < TOLERANCE * steps.mean())
            if not circle:  # A region starts after its widest gap, which keeps one that spans 0 degrees in one piece.
                x = np.roll(x, -1 - steps.argmax())
                x = x[0] + (x - x[0]) % 360
            return cls(tuple(y.tolist()), tuple(x.tolist()), True, (False, circle))
        if plane.latlon is not None:
            return _curvilinear_grid(data, plane, plane.latlon)
        if periodic is None:
            periodic = isinstance(data, xr.Dataset) and "theta" in data and "surface" in data.coords
        return cls(tuple(y.tolist()), tuple(x.tolist()), False, (periodic, periodic))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.y), len(self.x)

    @property
    def located(self) -> bool:
        """Whether the cells have places on Earth."""
        return self.spherical or bool(self.cells)

    def latlon(self) -> tuple[np.ndarray, np.ndarray]:
        """The latitude and longitude of each cell in degrees, each (y, x). On a plane, its own y and x."""
        latitude, longitude = self._cells[:2] if self.cells else np.meshgrid(self.y, self.x, indexing="ij")
        return latitude, longitude

    @cached_property
    def points(self) -> np.ndarray:
        """The cells' centres on the unit sphere: (y, x, 3)."""
        return curvilinear.on_sphere(*self.latlon())

    @cached_property
    def steps(self) -> np.ndarray:
        """The way from each of `points` to the next along y, and along x: (2, y, x, 3)."""
        return np.stack(np.gradient(self.points, axis=(0, 1)))

    @cached_property
    def _cells(self) -> np.ndarray:
        return unpack(self.cells, "<f4", (3, *self.shape)).astype(np.float64)

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of the cells along y and x, halfway between the points. A globe's outer rows reach the poles."""
        padded = (np.pad(np.array(axis, float), 1, mode="reflect", reflect_type="odd") for axis in (self.y, self.x))
        y, x = ((axis[1:] + axis[:-1]) / 2 for axis in padded)
        if self.spherical:
            for end, inner, pole in (0, 1, -90), (-1, -2, 90):
                if self.periodic[1] and abs(pole - self.y[end]) < POLAR * abs(self.y[inner] - self.y[end]):
                    y[end] = pole
            y = y.clip(-90, 90)
        return y, x

    def weights(self) -> np.ndarray:
        """Cell areas scaled to mean 1, shaped (y, x) or, where a row's are equal, (y, 1). A pole's row has its cap."""
        if self.cells:
            areas = self._cells[2]
        elif self.spherical:
            areas = np.diff(np.sin(np.deg2rad(self.edges()[0])))[:, None]
        else:
            areas = np.ones((len(self.y), 1))
        return areas / areas.mean()

    def rim(self, width: int) -> np.ndarray:
        """The outer `width` cells along each axis that does not wrap: (y, x)."""
        rows, columns = (
            np.full(length, False) if wraps else np.minimum(np.arange(length), np.arange(length)[::-1]) < width
            for length, wraps in zip(self.shape, self.periodic, strict=True)
        )
        return rows[:, None] | columns

    def frame(self) -> xr.Dataset:
        """An empty dataset on this grid. Its first two coordinates are the y and x dimensions."""
        y, x = np.array(self.y), np.array(self.x)
        if self.spherical:
            x = x - 360 if x[-1] >= 360 else x
            return xr.Dataset(
                coords={"lat": ("lat", y, ANGLE_ATTRS["latitude"]), "lon": ("lon", x, ANGLE_ATTRS["longitude"])}
            )
        if not self.cells:
            return xr.Dataset(coords={"y": y, "x": x})
        labels = json.loads(self.labels)
        dims = tuple(labels["axes"])
        coordinates: dict[str, Any] = {
            dim: (dim, values, labels["axes"][dim]) for dim, values in zip(dims, (y, x), strict=True)
        }
        attrs = ANGLE_ATTRS | {AREA: {"standard_name": "cell_area", "units": "m2"}}
        for name, values in zip(attrs, self._cells.astype(np.float32), strict=True):
            coordinates[f"true_{name}" if name in dims else name] = (dims, values, attrs[name])
        for name, mapping in labels["mapping"].items():
            coordinates[name] = ((), np.int32(0), mapping)
        return xr.Dataset(coords=coordinates)

    def positions_in(self, data: Labelled) -> Positions:
        """For the y and x dimensions of `data`, the indices that put them in this grid's order."""
        plane = Plane.of(data) if self.located else Plane.bare(data)
        if self.cells and plane.latlon is not None:
            return self._positions_of_cells(plane, plane.latlon)
        # Data that do not say where they lie can still be matched by a projection's coordinates, but not by indices.
        if plane.regular != self.spherical or (self.cells and _are_indices(np.array(self.y))):
            needed = "latitude and longitude" if self.located else "y and x"
            kind = "2-D " if self.cells else ""
            raise _mismatch(f"they have {plane.dims}, but {kind}{needed} are needed")
        positions = {}
        for dim, theirs, ours in zip(plane.dims, (plane.y, plane.x), map(np.array, (self.y, self.x)), strict=True):
            slack, turned = TOLERANCE * np.diff(ours).min(), theirs
            if self.spherical and dim == plane.dims[1]:
                turned = (theirs - ours[0] + slack) % 360 + ours[0] - slack
            positions[dim] = np.argsort(turned)
            if len(theirs) != len(ours) or np.abs(turned[positions[dim]] - ours).max() > slack:
                raise _mismatch(
                    f"{dim!r} has {len(theirs)} points from {theirs.min():g} to {theirs.max():g}, "
                    f"but {len(ours)} from {ours[0]:g} to {ours[-1]:g} are needed"
                )
        return positions

    def _positions_of_cells(self, plane: Plane, latlon: np.ndarray) -> Positions:
        points = curvilinear.on_sphere(*latlon)
        for dims, theirs in (plane.dims, points), (plane.dims[::-1], points.swapaxes(0, 1)):
            if order := curvilinear.matching_order(self.points, theirs):
                return dict(zip(dims, order, strict=True))
        raise _mismatch(f"they have {_describe(points)}, but {_describe(self.points)} are needed")


def _mismatch(difference: str) -> GridMismatch:
    return GridMismatch(f"The data are on another grid: {difference}. Regrid them, as with `sdecast prepare --like`.")


def _describe(points: np.ndarray) -> str:
    rows, columns, _ = points.shape
    latitude, longitude = curvilinear.in_degrees(points[rows // 2, columns // 2])
    return f"{rows}x{columns} cells around latitude {latitude:.2f} and longitude {longitude:.2f}"


def _are_indices(rising: np.ndarray) -> bool:
    return bool((np.diff(rising) == 1).all() and rising[0] in (0, 1))


def _curvilinear_grid(data: Labelled, plane: Plane, latlon: np.ndarray) -> Grid:
    """Axes with true coordinates rise along them. Mere indices are turned so that y leads north and x east."""
    dims, rows, columns = plane.dims, np.argsort(plane.y), np.argsort(plane.x)
    y, x = plane.y[rows], plane.x[columns]
    points = curvilinear.on_sphere(*latlon)[np.ix_(rows, columns)]
    if not curvilinear.is_in_order(points):
        raise ValueError(f"The cells along {dims} are not in the order in which they lie. Sort the rows and columns.")
    areas = np.empty(latlon.shape[1:])
    areas[np.ix_(rows, columns)] = curvilinear.areas(points)
    if (given := stated_areas(data, dims)) is not None:
        areas = np.where(given > 0, given, areas)
    cells = np.stack([latlon[0], (latlon[1] + 180) % 360 - 180, areas])[:, rows][:, :, columns]

    if _are_indices(y) and _are_indices(x):
        headings = curvilinear.headings(points)
        if abs(headings[0, 1] * headings[1, 0]) > abs(headings[0, 0] * headings[1, 1]):
            dims, cells, headings = dims[::-1], cells.swapaxes(1, 2), headings[::-1]
        cells = np.flip(cells, tuple(1 + axis for axis in (0, 1) if headings[axis, axis] < 0))
        y, x = (np.arange(float(length)) for length in cells.shape[1:])

    mapping = mapping_name(data)
    labels = {
        "axes": {str(dim): plain_attrs(data[dim].variable) for dim in dims},
        "mapping": {} if mapping is None else {str(mapping): plain_attrs(data[mapping].variable)},
    }
    periodic = False, curvilinear.wraps(curvilinear.on_sphere(*cells[:2]))
    return Grid(tuple(y.tolist()), tuple(x.tolist()), False, periodic, pack(cells, "<f4"), json.dumps(labels))
