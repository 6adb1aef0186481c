"""Horizontal grids: finding one in a dataset, and matching two by their coordinates."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

LATITUDE, LONGITUDE = ("lat", "latitude"), ("lon", "longitude")
TOLERANCE = 0.01  # of a cell: float32 and rounded coordinates match, shifted grids do not
POLAR = 0.9  # of a cell: the last row of a Gaussian grid lies 0.77 from the pole


def find_name(data: xr.Dataset | xr.DataArray, names: Sequence[str]) -> Hashable | None:
    """The dimension, or else the scalar coordinate, that has one of `names`. Earlier names win."""
    scalars = [name for name, coordinate in data.coords.items() if coordinate.ndim == 0]
    matches = (found for pool in (data.dims, scalars) for name in names for found in pool if str(found).lower() == name)
    return next(matches, None)


def horizontal_dims(data: xr.Dataset | xr.DataArray) -> tuple[Hashable, Hashable]:
    """The names of the y and x dimensions."""
    for y_names, x_names in (LATITUDE, LONGITUDE), (("y",), ("x",)):
        y, x = find_name(data, y_names), find_name(data, x_names)
        if y in data.dims and x in data.dims:
            return y, x
    raise ValueError(
        f"The data have dimensions {tuple(data.dims)}, but need lat and lon, latitude and longitude, or y and x. "
        "Rename them, or regrid to a rectangular grid."
    )


def _coordinate(data: xr.Dataset | xr.DataArray, dim: Hashable) -> np.ndarray:
    name = str(dim).lower()
    if dim not in data.coords and name in LATITUDE + LONGITUDE:
        raise ValueError(f"The dimension {dim!r} has no coordinate values. Add them, in degrees.")
    values = data[dim].values.astype(np.float64)
    if len(values) < 2 or not np.isfinite(values).all():
        raise ValueError(f"The coordinate {dim!r} needs at least two values, all finite.")
    if name in LATITUDE + LONGITUDE and str(data[dim].attrs.get("units", "")).startswith("rad"):
        raise ValueError(f"The coordinate {dim!r} is in radians. Convert it to degrees.")
    if name in LATITUDE and np.abs(values).max() > 90.001:
        raise ValueError(f"The coordinate {dim!r} reaches {np.abs(values).max():g}, which is no latitude in degrees.")
    values = values % 360 if name in LONGITUDE else values
    ordered = np.sort(values)
    if len(repeated := ordered[1:][np.diff(ordered) == 0]):
        raise ValueError(f"The coordinate {dim!r} holds the position {repeated[0]:g} twice. Drop one of them.")
    return values


def _is_even(steps: np.ndarray) -> bool:
    return bool(np.ptp(steps) < TOLERANCE * steps.mean())


@dataclass(frozen=True)
class Grid:
    """A rectangular grid with rising coordinates: latitude and longitude in degrees if `spherical`, else a plane."""

    y: tuple[float, ...]
    x: tuple[float, ...]
    spherical: bool
    periodic: tuple[bool, bool]

    @classmethod
    def of(cls, data: xr.Dataset | xr.DataArray, periodic: bool | None = None) -> "Grid":
        """The grid of `data`. Longitude wraps only on a full circle.

        A plane wraps on both axes if `periodic`. By default it does if it is an SQG run: `theta` on a `surface`.
        """
        y_dim, x_dim = horizontal_dims(data)
        y, x = np.sort(_coordinate(data, y_dim)), np.sort(_coordinate(data, x_dim))
        if str(y_dim).lower() not in LATITUDE:
            if periodic is None:
                periodic = isinstance(data, xr.Dataset) and "theta" in data and "surface" in data.coords
            return cls(tuple(y.tolist()), tuple(x.tolist()), False, (periodic, periodic))
        if periodic is not None:
            raise ValueError("periodic applies to y-x grids only. Longitude wraps by itself on a full circle.")
        steps = np.diff(x, append=x[0] + 360)
        circle = _is_even(steps)
        if not circle:  # A region starts after its widest gap, which keeps one that spans 0 degrees in one piece.
            x = np.roll(x, -1 - steps.argmax())
            x = x[0] + (x - x[0]) % 360
        return cls(tuple(y.tolist()), tuple(x.tolist()), True, (False, circle))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.y), len(self.x)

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
        """Cell areas scaled to mean 1, shaped (y, 1). A row at a pole gets its polar cap."""
        if not self.spherical:
            return np.ones((len(self.y), 1))
        areas = np.diff(np.sin(np.deg2rad(self.edges()[0])))
        return (areas / areas.mean())[:, None]

    def positions_in(self, data: xr.Dataset | xr.DataArray) -> dict[Hashable, np.ndarray]:
        """For the y and x dimensions of `data`, the indices that put them in this grid's order."""
        dims = horizontal_dims(data)
        if (str(dims[0]).lower() in LATITUDE) != self.spherical:
            needed = "latitude and longitude" if self.spherical else "y and x"
            raise ValueError(f"The data are on another grid: they have {dims}, but {needed} are needed.")
        positions = {}
        for dim, ours in zip(dims, map(np.array, (self.y, self.x)), strict=True):
            theirs, slack = _coordinate(data, dim), TOLERANCE * np.diff(ours).min()
            if str(dim).lower() in LONGITUDE:
                theirs = (theirs - ours[0] + slack) % 360 + ours[0] - slack
            positions[dim] = np.argsort(theirs)
            if len(theirs) != len(ours) or np.abs(theirs[positions[dim]] - ours).max() > slack:
                raise ValueError(
                    f"The data are on another grid: {dim!r} has {len(theirs)} points from {data[dim].values.min():g} "
                    f"to {data[dim].values.max():g}, but {len(ours)} from {ours[0]:g} to {ours[-1]:g} are needed. "
                    "Regrid them first, as with `sdecast prepare --like`."
                )
        return positions
