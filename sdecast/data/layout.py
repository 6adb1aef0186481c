"""The map between a user's labelled dataset and a model's arrays of (channel, y, x), in both directions."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ..sizes import require_memory
from ..times import show_time
from .grid import Grid, find_name, horizontal_dims

TIME = ("time", "valid_time")
LEVEL = ("level", "pressure_level", "isobaricinhpa", "plev", "lev", "surface", "height", "depth")
SINGLE_LEVEL = "sdecast_level"  # the attribute that holds a field's level once files have been joined
RUNS = ("trajectory", "number")
_KEPT_ATTRIBUTES = ("units", "long_name", "standard_name", SINGLE_LEVEL)
_UNIT_SPELLINGS = {"kelvin": "K", "degK": "K", "mb": "hPa", "millibars": "hPa", "mbar": "hPa", "gpm": "m"}


def time_name(data: xr.Dataset) -> Hashable:
    """The dimension or scalar coordinate that says when the data are valid."""
    if not isinstance(data, xr.Dataset):
        raise TypeError(f"The data must be an xarray Dataset, not {type(data).__name__}.")
    name = find_name(data, TIME)
    if name is None:
        raise ValueError(f"The data have no time or valid_time, only {tuple({**data.sizes, **data.coords})}.")
    return name


def times_of(data: xr.Dataset) -> np.ndarray:
    """The distinct, valid times of the data in the order stored, as a 1-d datetime64[ns] array."""
    name = time_name(data)
    times = np.atleast_1d(data[name].values)
    if not len(times):
        raise ValueError(f"The data are empty: {name!r} has length 0.")
    if times.dtype.kind != "M":
        calendar = getattr(times[0], "calendar", None)
        found = f"uses the {calendar} calendar" if calendar else f"holds {times.dtype} values, not dates"
        raise ValueError(f"The coordinate {name!r} {found}. Only dates of the standard calendar are supported.")
    if np.isnat(times).any():
        raise ValueError(f"The coordinate {name!r} has a missing value at index {np.isnat(times).argmax()}.")
    if "valid_time" in data.coords and (data["valid_time"] != data[name]).any():
        raise ValueError(f"valid_time differs from {name!r}, as in a forecast. Make valid_time the time dimension.")
    distinct, counts = np.unique(times, return_counts=True)
    if len(twice := distinct[counts > 1]):
        more = f" and {len(twice) - 3} more" if len(twice) > 3 else ""
        raise ValueError(f"Duplicate times: {', '.join(map(show_time, twice[:3]))}{more}. Keep one of each.")
    return times.astype("M8[ns]")


def field_names(data: xr.Dataset, wanted: Sequence[str] | None = None) -> list[str]:
    """`wanted`, checked, or else every variable that has the grid's dimensions and varies in time."""
    needed = {*horizontal_dims(data), *({time_name(data)} & set(data.dims))}
    fields = [str(name) for name, variable in data.data_vars.items() if needed <= set(variable.dims)]
    for name in wanted or ():
        if name not in fields:
            problem = "does not vary in time and space" if name in data else "is missing"
            raise ValueError(f"The variable {name!r} {problem}. The data's fields are: {', '.join(fields) or 'none'}.")
    if not fields:
        raise ValueError(f"No variable has the dimensions {sorted(map(str, needed))}.")
    return list(dict.fromkeys(wanted or fields))


def same_units(first: str, second: str) -> bool:
    """Whether two spellings, such as m**2 s**-2 and m2/s2, are one unit. An unstated unit matches any."""

    def powers(units: str) -> Counter[str]:
        result: Counter[str] = Counter()
        for divide, name, power in re.findall(r"(/?)\s*([^\s\d/*^.+-]+)(?:\*\*|\^)?(-?\d+)?", units):
            result[_UNIT_SPELLINGS.get(name, name)] += int(power or 1) * (-1 if divide else 1)
        if scale := re.match(r"[\d.][\d.e*^+-]*", units.strip()):
            result[scale[0]] += scale[0] != "1"
        return result

    return not first or not second or powers(first) == powers(second)


def levels_of(field: xr.DataArray) -> tuple[Hashable | None, list[float]]:
    """The name and values of the vertical coordinate. Pressures are in hPa."""
    name = find_name(field, LEVEL)
    if name is None:
        return None, [float(field.attrs[SINGLE_LEVEL])] if SINGLE_LEVEL in field.attrs else []
    if field[name].dtype.kind not in "iuf":
        raise ValueError(f"The levels {name!r} of {field.name!r} must be numbers, but are {field[name].dtype}.")
    values = np.atleast_1d(field[name].values) / (100 if field[name].attrs.get("units") == "Pa" else 1)
    levels = [float(f"{value:.6g}") for value in values]
    if len(set(levels)) < len(levels):
        raise ValueError(f"The levels {name!r} of {field.name!r} repeat: {levels}. Keep one of each.")
    return name, levels


@dataclass(frozen=True)
class Variable:
    """A field, which takes one channel for each level, or one channel if it has no levels."""

    name: str
    units: str
    levels: tuple[float, ...] = ()

    @property
    def channels(self) -> list[str]:
        return [f"{self.name}[{level:g}]" for level in self.levels] if len(self.levels) > 1 else [self.name]

    def levels_in(self, field: xr.DataArray) -> dict[Hashable, list[int]]:
        """The indices of this variable's levels in `field`, if it has a level dimension."""
        name, levels = levels_of(field)
        if len(levels) <= 1 and len(self.levels) <= 1 and not (levels and self.levels):
            return {name: [0]} if name in field.dims else {}
        if not self.levels or not set(self.levels) <= set(levels):
            raise ValueError(
                f"{self.name!r} has the levels {levels or 'none'}, but {list(self.levels) or 'none'} are needed."
            )
        return {name: [levels.index(level) for level in self.levels]} if name in field.dims else {}


@dataclass(frozen=True)
class Layout:
    """What a model's channels, rows and columns mean."""

    grid: Grid
    variables: tuple[Variable, ...]

    @classmethod
    def of(cls, data: xr.Dataset, variables: Sequence[str] | None = None, periodic: bool | None = None) -> "Layout":
        fields = [data[name] for name in field_names(data, variables)]
        found = (Variable(str(f.name), str(f.attrs.get("units", "")), tuple(sorted(levels_of(f)[1]))) for f in fields)
        return cls(Grid.of(data, periodic), tuple(found))

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Layout":
        """The inverse of `dataclasses.asdict`, after JSON has turned its tuples into lists."""

        def fields(values: dict[str, Any]) -> dict[str, Any]:
            return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}

        return cls(Grid(**fields(record["grid"])), tuple(Variable(**fields(each)) for each in record["variables"]))

    @property
    def names(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @property
    def channels(self) -> list[str]:
        return [channel for variable in self.variables for channel in variable.channels]

    @property
    def units(self) -> list[str]:
        """One for each channel."""
        return [variable.units for variable in self.variables for _ in variable.channels]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.channels), *self.grid.shape

    def read(self, data: xr.Dataset) -> np.ndarray:
        """Finite float32 values in physical units, shaped (trajectory, number, time, channel, y, x).

        Axes that the data lack have length 1. Times stay in the order of `times_of(data)`.
        """
        field_names(data, self.names)
        times, positions = times_of(data), self.grid.positions_in(data)
        runs = [data.sizes.get(dim, 1) for dim in RUNS]
        if 0 in runs:
            raise ValueError(f"The data are empty: {RUNS[runs.index(0)]!r} has length 0.")
        shape = (*runs, len(times), *self.shape)
        require_memory(4 * np.prod(shape, dtype=float), "The data", "Select fewer times or variables, or coarsen them.")
        values = np.empty(shape, np.float32)
        for variable, target in zip(self.variables, self._split(values), strict=True):
            field = data[variable.name]
            if not same_units(units := str(field.attrs.get("units", "")), variable.units):
                raise ValueError(f"{variable.name!r} is in {units!r}, but {variable.units!r} is needed. Convert it.")
            levels = variable.levels_in(field)
            dims = [*RUNS, time_name(data), next(iter(levels), "level"), *positions]
            others = [dim for dim in field.dims if dim not in dims]
            for dim in others:
                if field.sizes[dim] != 1:
                    raise ValueError(
                        f"{variable.name!r} has the dimension {dim!r}, of length {field.sizes[dim]}, which is not "
                        "time, level, trajectory, number or part of the grid. Select one of its entries."
                    )
            if field.dtype.kind not in "iuf":
                raise ValueError(f"{variable.name!r} holds {field.dtype} values, but must hold real numbers.")
            # Reordering after loading is much faster than asking a file for scattered rows.
            target[...] = field.variable.isel(levels).squeeze(others).compute().isel(positions).set_dims(dims).values
            if (bad := ~np.isfinite(target).all(axis=(0, 1, 3, 4, 5))).any():
                raise ValueError(
                    f"{variable.name!r} has missing or non-finite values at {show_time(times[bad][0])} "
                    f"({bad.sum()} of {len(times)} times have some). Fill them, or leave out the times or the variable."
                )
        return values

    def label(self, values: np.ndarray, dims: Sequence[str], like: xr.Dataset) -> xr.Dataset:
        """Give `values`, shaped (*dims, channel, y, x), the names, order and units that the dataset `like` has."""
        positions = self.grid.positions_in(like)
        restore = {dim: np.argsort(order) for dim, order in positions.items()}
        fields = {}
        for variable, block in zip(self.variables, self._split(values), strict=True):
            source = like[variable.name]
            levels = variable.levels_in(source)
            field = xr.DataArray(block if levels else block[..., 0, :, :], dims=[*dims, *levels, *positions])
            field = field.isel(restore | {dim: np.argsort(order) for dim, order in levels.items()})
            source = source.isel({dim: sorted(order) for dim, order in levels.items()})
            spatial = [dim for dim in source.dims if dim in levels or dim in positions]
            kept = [
                name
                for name, coordinate in source.coords.items()
                if set(coordinate.dims) <= set(spatial) and (coordinate.dims or str(name).lower() in LEVEL)
            ]
            field = field.transpose(*dims, *spatial).assign_coords({name: source[name].variable for name in kept})
            attrs = {key: source.attrs[key] for key in _KEPT_ATTRIBUTES if key in source.attrs}
            fields[variable.name] = field.assign_attrs(({"units": variable.units} if variable.units else {}) | attrs)
        return xr.Dataset(fields).drop_encoding()

    def _split(self, values: np.ndarray) -> list[np.ndarray]:
        """A view of each variable's channels."""
        return np.split(values, np.cumsum([len(variable.channels) for variable in self.variables])[:-1], axis=-3)
