"""What a dataset says about its horizontal grid: the two dimensions, and where on Earth each cell lies."""

import functools
import itertools
import json
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import xarray as xr

from .axes import time_coordinates
from .roles import NAMES, Labelled, Role, find_all, role_of, stated
from .units import scale_and_offset

Dims = tuple[Hashable, Hashable]
ANGLES: tuple[Role, Role] = ("latitude", "longitude")
ANGLE_ATTRS = {
    "latitude": {"standard_name": "latitude", "units": "degrees_north"},
    "longitude": {"standard_name": "longitude", "units": "degrees_east"},
}
ALIGNED = 1e-4  # degrees by which latitude may vary along a row of a grid that still counts as regular


@dataclass(frozen=True, eq=False)
class Plane:
    """A dataset's grid, in the order stored.

    Attributes:
        dims: The dimensions of its rows and columns.
        regular: Whether each row has one latitude, and each column one longitude.
        y, x: Those latitudes and longitudes if it is regular, and else the dimensions' own coordinates or indices.
        latlon: The latitude and longitude of each cell of any other grid, (2, y, x), if the data give them.
    """

    dims: Dims
    regular: bool
    y: np.ndarray
    x: np.ndarray
    latlon: np.ndarray | None = None

    @classmethod
    def of(cls, data: Labelled) -> "Plane":
        data = with_grid_coordinates(data) if isinstance(data, xr.Dataset) else data
        dims, angles = horizontal_dims(data), angle_names(data)
        if angles and len(_dims_of(data, angles[0])) == 1:
            return cls._regular(dims, *(_degrees(data, name, dims) for name in angles))
        latlon = np.stack([_degrees(data, name, dims) for name in angles]) if angles else _unprojected(data, dims)
        if latlon is not None:
            for order, (latitude, longitude) in (dims, latlon), (dims[::-1], latlon.swapaxes(1, 2)):
                turn = (longitude - longitude[0] + 180) % 360 - 180
                if np.ptp(latitude, axis=1).max() < ALIGNED and np.abs(turn).max() < ALIGNED:
                    return cls._regular(order, latitude[:, 0], longitude[0])
        y, x = (_distinct(dim, data[dim].values) for dim in dims)
        return cls(dims, False, y, x, latlon)

    @classmethod
    def bare(cls, data: Labelled) -> "Plane":
        """The grid as a mere plane, by its dimensions' own coordinates, unless those are named lat and lon."""
        dims = horizontal_dims(data)
        if str(dims[0]).lower() in NAMES["latitude"]:
            return cls.of(data)
        return cls(dims, False, *(_distinct(dim, data[dim].values) for dim in dims))

    @classmethod
    def _regular(cls, dims: Dims, latitude: np.ndarray, longitude: np.ndarray) -> "Plane":
        return cls(dims, True, _distinct(dims[0], latitude), _distinct(dims[1], longitude % 360))


def with_grid_coordinates(data: xr.Dataset) -> xr.Dataset:
    """The data with all that describes their grid among the coordinates, so that each field carries it."""
    variables = data.data_vars.variables
    names = [name for name, variable in variables.items() if _is_mapping(variable)]
    names += [name for name in _area_names(data) if name in variables]
    for role in ANGLES:
        if not any(name in data.coords for name in find_all(data, role)):
            found = [name for name, variable in variables.items() if role_of(name, variable) == role]
            names += sorted(found, key=lambda name: variables[name].ndim)[:1]
    return data.set_coords(names) if names else data


def horizontal_dims(data: Labelled) -> Dims:
    """The grid's two dimensions, with y first if their coordinates tell."""
    data = with_grid_coordinates(data) if isinstance(data, xr.Dataset) else data
    y, x = (_axis_dims(data, role) for role in ("y", "x"))
    if angles := angle_names(data):
        first, second = dict.fromkeys([*_dims_of(data, angles[0]), *_dims_of(data, angles[1])])
        swapped = len(_dims_of(data, angles[0])) == 2 and (first in x or second in y)
        return (second, first) if swapped else (first, second)
    y, x = y or _axis_dims(data, "latitude"), x or _axis_dims(data, "longitude")
    if not y or not x or y[0] == x[0]:
        raise ValueError(
            f"The data have dimensions {tuple(data.dims)}, but need two for a grid: latitude and longitude, y and x, "
            "or any two with 2-D latitude and longitude. Regrid unstructured data first."
        )
    return y[0], x[0]


def grid_coordinates(data: Labelled) -> dict[Hashable, xr.Variable]:
    """The coordinates that describe the data's grid."""
    dims, described = horizontal_dims(data), (*(angle_names(data) or ()), mapping_name(data))
    return {
        name: variable.isel({dim: 0 for dim in variable.dims if dim not in dims})
        for name, variable in data.coords.variables.items()
        if name in described or (variable.dims and set(variable.dims) <= set(dims))
    }


def mapping_name(data: Labelled) -> Hashable | None:
    """The coordinate that holds the grid's CF grid_mapping."""
    fields = data.data_vars.variables.values() if isinstance(data, xr.Dataset) else [data.variable]
    named = {word.rstrip(":") for field in fields for word in stated(field, "grid_mapping").split()}
    found = [name for name, variable in data.coords.variables.items() if _is_mapping(variable)]
    return next(iter(sorted(found, key=lambda name: name not in named)), None)


def stated_areas(data: Labelled, dims: Dims) -> np.ndarray | None:
    """The cells' areas in square metres, (y, x), if the data give them. They may be NaN under a mask."""
    for name in _area_names(data):
        if set(data[name].dims) == set(dims) and (line := scale_and_offset(stated(data[name], "units"), "m2")):
            return data[name].variable.transpose(*dims).values * line[0]
    return None


def _is_mapping(variable: xr.Variable) -> bool:
    return not variable.dims and ("grid_mapping_name" in variable.attrs or "crs_wkt" in variable.attrs)


def _area_names(data: Labelled) -> list[Hashable]:
    variables = data.variables if isinstance(data, xr.Dataset) else data.coords.variables
    measures = " ".join(stated(variable, "cell_measures") for variable in variables.values()).split()
    named = {name for key, name in itertools.pairwise(measures) if key == "area:"}
    return [name for name, each in variables.items() if name in named or stated(each, "standard_name") == "cell_area"]


def _dims_of(data: Labelled, name: Hashable) -> tuple[Hashable, ...]:
    """A coordinate's dimensions but time, along which WRF repeats its grid."""
    dims = data.coords.variables[name].dims if name in data.coords else (name,)
    if len(dims) < 3:
        return dims
    in_time = {dim for time in time_coordinates(data) for dim in data[time].dims}
    return tuple(dim for dim in dims if dim not in in_time)


def _axis_dims(data: Labelled, role: Role) -> list[Hashable]:
    return [dims[0] for name in find_all(data, role) if len(dims := _dims_of(data, name)) == 1]


def angle_names(data: Labelled) -> tuple[Hashable, Hashable] | None:
    """The coordinates of true latitude and longitude, if they span two dimensions between them."""
    along_axes, on_cells = [], []
    for latitude in find_all(data, "latitude"):
        for longitude in find_all(data, "longitude"):
            first, second = _dims_of(data, latitude), _dims_of(data, longitude)
            if len(first) == len(second) == 1 and first != second:
                along_axes.append((latitude, longitude))
            elif len(first) == 2 and set(first) == set(second):
                on_cells.append((latitude, longitude))
    if along_axes and stated(data[along_axes[0][0]], "standard_name") == "latitude":
        return along_axes[0]
    mapping = mapping_name(data)
    rotated = mapping and stated(data[mapping], "grid_mapping_name") == "rotated_latitude_longitude"
    return next(iter(on_cells if on_cells or rotated else along_axes), None)


def _degrees(data: Labelled, name: Hashable, dims: Dims) -> np.ndarray:
    if name not in data.coords:
        raise ValueError(f"The dimension {name!r} has no coordinate values. Add them, in degrees.")
    variable = data.coords.variables[name]
    if repeats := [dim for dim in variable.dims if dim not in dims]:
        first, last = (variable.isel(dict.fromkeys(repeats, end)) for end in (0, -1))
        if not first.equals(last):
            raise ValueError(f"The coordinate {name!r} changes in time, but the grid must stay in place.")
        variable = first
    values = variable.transpose(*dims, missing_dims="ignore").values.astype(np.float64)
    if stated(variable, "units").startswith("rad"):
        values = np.rad2deg(values)
    if not np.isfinite(values).all():
        raise ValueError(f"The coordinate {name!r} has missing values. Every cell needs a position.")
    limit = 90.001 if role_of(name, variable) == "latitude" else 720
    if np.abs(values).max() > limit:
        raise ValueError(f"The coordinate {name!r} reaches {np.abs(values).max():g}, which is no position in degrees.")
    return values


def _distinct(dim: Hashable, values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64)
    if len(values) < 2 or not np.isfinite(values).all():
        raise ValueError(f"The coordinate {dim!r} needs at least two values, all finite.")
    ordered = np.sort(values)
    if len(repeated := ordered[1:][np.diff(ordered) == 0]):
        raise ValueError(f"The coordinate {dim!r} holds the position {repeated[0]:g} twice. Drop one of them.")
    return values


def _unprojected(data: Labelled, dims: Dims) -> np.ndarray | None:
    """The latitude and longitude of each cell, (2, y, x), as the grid_mapping gives them."""
    if (name := mapping_name(data)) is None:
        return None
    if not all(dim in data.coords for dim in dims):
        raise ValueError(f"The grid_mapping {name!r} needs coordinate values along {dims}. Add them.")
    axes = [(tuple(data[dim].values.tolist()), stated(data[dim], "units")) for dim in dims]
    return _unproject(json.dumps(plain_attrs(data[name].variable)), *axes)


@functools.lru_cache(4)
def _unproject(mapping: str, *axes: tuple[tuple[float, ...], str]) -> np.ndarray:
    import pyproj  # It takes a while to load, and few files need it.

    try:
        crs = pyproj.CRS.from_cf(json.loads(mapping))
    except (pyproj.exceptions.CRSError, KeyError) as error:
        raise ValueError(f"The grid_mapping cannot be read: {error}. Add 2-D latitude and longitude.") from None
    unit = f"{crs.axis_info[0].unit_conversion_factor} m" if crs.is_projected else "degree"
    lines = [scale_and_offset(units or unit, unit) for _, units in axes]
    if lines[0] is None or lines[1] is None:
        raise ValueError(f"The grid's axes are in {axes[0][1]!r}, which its grid_mapping does not take.")
    y, x = np.meshgrid(np.array(axes[0][0]) * lines[0][0], np.array(axes[1][0]) * lines[1][0], indexing="ij")
    longitude, latitude = pyproj.Transformer.from_crs(crs, crs.source_crs or crs, always_xy=True).transform(x, y)
    if not np.isfinite([latitude, longitude]).all():
        raise ValueError("Some cells lie outside the grid_mapping's projection. Select a region inside it.")
    return np.stack([latitude, longitude])


def plain_attrs(variable: xr.Variable) -> dict[str, object]:
    """A coordinate's attributes as JSON can hold them, without those that speak of the file that it came from."""
    kept = (key for key in variable.attrs if key not in ("bounds", "actual_range") and not key.startswith("_"))
    return {key: np.asarray(variable.attrs[key]).tolist() for key in kept}
