"""The map between a user's labelled dataset and a model's arrays of (channel, y, x), in both directions."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from ..config.times import STANDARD, Calendar
from .axes import calendar_of
from .fields import default_names, fields_of
from .grid import Grid
from .labels import label
from .levels import OWN_LEVELS, Levels
from .names import Place, conversion_of, locate, missing, named_levels, split_names, units_of
from .packing import pack, unpack
from .points import PLACE, Points
from .reader import Feed, Reader
from .values import natural_range


@dataclass(frozen=True)
class Variable:
    """A field, which takes one channel for each level, or one channel if it has no levels."""

    name: str
    units: str
    levels: tuple[float, ...] = ()
    level_kind: str = ""

    @classmethod
    def of(cls, fields: Mapping[str, xr.DataArray], name: str) -> "Variable":
        if (place := locate(fields, name)) is None:
            raise missing(fields, name)
        field = fields[place.name]
        levels = named_levels(field) if place.index is None else Levels()
        values = levels.values
        if len(values) > 1 and OWN_LEVELS in field.attrs:
            values = tuple(level for level in values if level in np.atleast_1d(field.attrs[OWN_LEVELS]))
        return cls(name, units_of(field), tuple(sorted(values)), levels.kind)

    @property
    def channels(self) -> list[str]:
        return [f"{self.name}[{level:g}]" for level in self.levels] if len(self.levels) > 1 else [self.name]

    def places(self, fields: Mapping[str, xr.DataArray]) -> list[Place]:
        """Where each channel lies among `fields`."""
        places = []
        for level in self.levels or [None]:
            if (place := locate(fields, self.name, level, self.level_kind)) is None:
                raise missing(fields, self.name, level, self.level_kind)
            levels = named_levels(fields[place.name])
            if place.index is None and (len(levels.values) > 1 or place in places):
                found, needed = list(levels.values) or "none", list(self.levels) or "none"
                raise ValueError(f"{place.name!r} has the levels {found}, but {needed} are needed.")
            places.append(place)
        return places


@dataclass(frozen=True)
class Layout:
    """What a model's channels, rows, columns and times mean.

    Attributes:
        mask: The cells that never hold a value, packed, or "" if there are none.
    """

    grid: Grid
    variables: tuple[Variable, ...]
    calendar: Calendar = STANDARD
    mask: str = field(default="", repr=False)

    @classmethod
    def of(cls, data: xr.Dataset, variables: Sequence[str] | None = None, periodic: bool | None = None) -> "Layout":
        """The layout of `variables`, which are the data's own names or short ones such as z500. By default, of all."""
        fields = fields_of(data)
        if not (names := split_names(variables or (), fields) or default_names(data, fields)):
            raise ValueError("No variable varies in both time and space.")
        layout = cls(Grid.of(data, periodic), tuple(Variable.of(fields, name) for name in names), calendar_of(data))
        return layout.masked_as(data)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Layout":
        """The inverse of `dataclasses.asdict`, after JSON has turned its tuples into lists."""

        def fields(values: dict[str, Any]) -> dict[str, Any]:
            return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}

        variables = tuple(Variable(**fields(each)) for each in record["variables"])
        calendar = Calendar(**fields(record.get("calendar", {})))
        return cls(Grid(**fields(record["grid"])), variables, calendar, record.get("mask", ""))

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

    @property
    def masked(self) -> bool:
        return bool(self.mask)

    @cached_property
    def valid(self) -> np.ndarray:
        """Whether each cell holds values: (channel, y, x)."""
        return ~unpack(self.mask, "?", self.shape) if self.mask else np.ones(self.shape, bool)

    @cached_property
    def nearest(self) -> np.ndarray:
        """For each cell, the flat index in its channel of the nearest one that holds values: (channel, y * x)."""
        from scipy.ndimage import distance_transform_edt  # SciPy takes a while to load, and most data have no mask.

        indices = (distance_transform_edt(~each, return_distances=False, return_indices=True) for each in self.valid)
        return np.stack([np.ravel_multi_index(tuple(each), self.grid.shape).ravel() for each in indices])

    def with_valid(self, valid: np.ndarray) -> "Layout":
        return replace(self, mask="" if valid.all() else pack(~valid, "?"))

    def masked_as(self, data: xr.Dataset) -> "Layout":
        """This layout with the mask of `data`: the cells that are missing from their first states on.

        A channel that is missing everywhere has no mask but a hole, which reading will name.
        """
        absent = self.reader(data).missing_at_first()
        return self.with_valid(~absent | absent.all((1, 2), keepdims=True))

    def weights(self) -> np.ndarray:
        """Cell areas, (channel, y, x), that are 0 under the mask and have a mean of 1 in each channel."""
        areas = self.grid.weights() * self.valid
        return areas / areas.mean((1, 2), keepdims=True)

    def read(self, data: xr.Dataset) -> np.ndarray:
        """Float32 values in this layout's units, shaped (trajectory, number, time, channel, y, x).

        They are NaN under the mask, and finite elsewhere. Axes that the data lack have length 1. Times stay in the
        order of `times_of`.
        """
        return self.reader(data).everything()

    def reader(self, data: xr.Dataset, exact_mask: bool = False) -> Reader:
        """Check that the data fit, and prepare to read parts of them."""
        return Reader(data, self.grid, self.calendar, self.feeds(data), self.valid, exact_mask)

    def units_in(self, data: xr.Dataset) -> list[str]:
        """For each channel, the unit that `data` state for it, or else ""."""
        fields = fields_of(data)
        return [units_of(fields[place.name]) for variable in self.variables for place in variable.places(fields)]

    def ranges_in(self, data: xr.Dataset) -> np.ndarray:
        """The lowest and highest value that the metadata allow each channel, (channel, 2), in this layout's units."""
        ranges = np.empty((len(self.channels), 2))
        for feed in self.feeds(data):
            for channel, (scale, offset) in zip(feed.channels, feed.conversions, strict=True):
                ranges[channel] = np.array(natural_range(feed.field)) * scale + offset
        return ranges

    def label(
        self, values: np.ndarray, dims: Sequence[str], like: xr.Dataset, points: Points | None = None
    ) -> xr.Dataset:
        """Give `values`, shaped (*dims, channel, y, x), the names, order and units that the dataset `like` has.

        Masked cells are NaN. Where fields share a level dimension, each is NaN at the levels that only others use.
        With `points`, the values are what it gives, (*dims, channel, place), and its places stand for the grid.
        """
        if points is not None:
            return label(
                values, dims, self.feeds(like), {PLACE: np.arange(len(points))}, self.units, points.coordinates()
            )
        values = np.where(self.valid, values, np.nan) if self.masked else values
        return label(values, dims, self.feeds(like), self.grid.positions_in(like), self.units)

    def feeds(self, data: xr.Dataset) -> list[Feed]:
        """The channels, grouped by the field of `data` that holds them."""
        fields, feeds = fields_of(data), dict[Hashable, Feed]()
        places = [place for variable in self.variables for place in variable.places(fields)]
        for channel, (place, units) in enumerate(zip(places, self.units, strict=True)):
            field = fields[place.name]
            if place.name not in feeds:
                feeds[place.name] = Feed(field, named_levels(field).dim, [], [], [])
            feed = feeds[place.name]
            feed.channels.append(channel)
            feed.levels.append(place.index or 0)
            feed.conversions.append(conversion_of(field, units))
        return list(feeds.values())
