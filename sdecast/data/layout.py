"""The map between a user's labelled dataset and a model's arrays of (channel, y, x), in both directions."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from .axes import fields_of
from .grid import Grid
from .lazy import as_slice
from .names import LEVEL, OWN_LEVELS, Place, conversion_of, levels_of, locate, missing, split_names, units_of
from .reader import Feed, Reader

_KEPT_ATTRIBUTES = ("units", "long_name", "standard_name", OWN_LEVELS)


@dataclass(frozen=True)
class Variable:
    """A field, which takes one channel for each level, or one channel if it has no levels."""

    name: str
    units: str
    levels: tuple[float, ...] = ()

    @classmethod
    def of(cls, fields: Mapping[str, xr.DataArray], name: str) -> "Variable":
        if (place := locate(fields, name)) is None:
            raise missing(fields, name)
        field = fields[place.name]
        levels = levels_of(field)[1] if place.index is None else []
        if len(levels) > 1 and OWN_LEVELS in field.attrs:
            levels = [level for level in levels if level in np.atleast_1d(field.attrs[OWN_LEVELS])]
        return cls(name, units_of(field), tuple(sorted(levels)))

    @property
    def channels(self) -> list[str]:
        return [f"{self.name}[{level:g}]" for level in self.levels] if len(self.levels) > 1 else [self.name]

    def places(self, fields: Mapping[str, xr.DataArray]) -> list[Place]:
        """Where each channel lies among `fields`."""
        places = []
        for level in self.levels or [None]:
            if (place := locate(fields, self.name, level)) is None:
                raise missing(fields, self.name, level)
            levels = levels_of(fields[place.name])[1]
            if place.index is None and (len(levels) > 1 or place in places):
                needed = list(self.levels) or "none"
                raise ValueError(f"{place.name!r} has the levels {levels or 'none'}, but {needed} are needed.")
            places.append(place)
        return places


@dataclass(frozen=True)
class Layout:
    """What a model's channels, rows and columns mean."""

    grid: Grid
    variables: tuple[Variable, ...]

    @classmethod
    def of(cls, data: xr.Dataset, variables: Sequence[str] | None = None, periodic: bool | None = None) -> "Layout":
        """The layout of `variables`, which are the data's own names or short ones such as z500. By default, of all."""
        fields = fields_of(data)
        if not (names := split_names(variables or (), fields) or list(fields)):
            raise ValueError("No variable varies in both time and space.")
        return cls(Grid.of(data, periodic), tuple(Variable.of(fields, name) for name in names))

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
        """Finite float32 values in this layout's units, shaped (trajectory, number, time, channel, y, x).

        Axes that the data lack have length 1. Times stay in the order of `times_of(data)`.
        """
        return self.reader(data).everything()

    def reader(self, data: xr.Dataset) -> Reader:
        """Check that the data fit, and prepare to read parts of them."""
        return Reader(data, self.grid, self._feeds(data))

    def units_in(self, data: xr.Dataset) -> list[str]:
        """For each channel, the unit that `data` state for it, or else ""."""
        fields = fields_of(data)
        return [units_of(fields[place.name]) for variable in self.variables for place in variable.places(fields)]

    def label(self, values: np.ndarray, dims: Sequence[str], like: xr.Dataset) -> xr.Dataset:
        """Give `values`, shaped (*dims, channel, y, x), the names, order and units that the dataset `like` has.

        Where fields share a level dimension, each is NaN at the levels that only the others use.
        """
        feeds, positions = self._feeds(like), self.grid.positions_in(like)
        restore = {dim: as_slice(np.argsort(order)) for dim, order in positions.items()}
        fields = {}
        for feed in feeds:
            used = sorted({level for other in feeds if other.level_dim == feed.level_dim for level in other.levels})
            block = np.full((*values.shape[:-3], len(used), *self.grid.shape), np.nan, values.dtype)
            for channel, level, (scale, offset) in zip(feed.channels, feed.levels, feed.conversions, strict=True):
                block[..., used.index(level), :, :] = (values[..., channel, :, :] - offset) / scale
            source = feed.field
            attrs = {key: source.attrs[key] for key in _KEPT_ATTRIBUTES if key in source.attrs}
            if units := units_of(source) or self.units[feed.channels[0]]:
                attrs["units"] = units
            if len(set(feed.levels)) < len(used):
                attrs[OWN_LEVELS] = [levels_of(source)[1][level] for level in feed.levels]
            if feed.level_dim is None:
                field = xr.DataArray(block[..., 0, :, :], dims=[*dims, *positions], attrs=attrs)
            else:
                field = xr.DataArray(block, dims=[*dims, feed.level_dim, *positions], attrs=attrs)
                source = source.isel({feed.level_dim: used})
            spatial = [dim for dim in source.dims if dim == feed.level_dim or dim in positions]
            coordinates = {
                name: coordinate.variable
                for name, coordinate in source.coords.items()
                if set(coordinate.dims) <= set(spatial) and (coordinate.dims or str(name).lower() in LEVEL)
            }
            fields[source.name] = field.isel(restore).transpose(*dims, *spatial).assign_coords(coordinates)
        return xr.Dataset(fields).drop_encoding()

    def _feeds(self, data: xr.Dataset) -> list[Feed]:
        """The channels, grouped by the field of `data` that holds them."""
        fields, feeds = fields_of(data), dict[Hashable, Feed]()
        places = [place for variable in self.variables for place in variable.places(fields)]
        for channel, (place, units) in enumerate(zip(places, self.units, strict=True)):
            field = fields[place.name]
            dim = levels_of(field)[0]
            feed = feeds.setdefault(place.name, Feed(field, dim if dim in field.dims else None, [], [], []))
            feed.channels.append(channel)
            feed.levels.append(place.index or 0)
            feed.conversions.append(conversion_of(field, units))
        return list(feeds.values())
