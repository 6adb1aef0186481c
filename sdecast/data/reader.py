"""Reading a dataset's values into arrays of (channel, y, x), whole or a few states at a time."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ..config.times import Calendar
from ..storage.sizes import require_memory
from .axes import RUNS, time_name, times_of
from .grid import Grid
from .lazy import as_slice, block, merge_versions
from .values import Holes

BLOCK = 64_000_000  # bytes of states to read at once, since decoding makes a few copies of them
PERIODS = "sdecast_period_hours"  # the attribute that lists the periods over which a field is summed or averaged


@dataclass(frozen=True)
class Feed:
    """A field, and for each channel that it fills: the index of its level, and the (scale, offset) of its unit."""

    field: xr.DataArray
    level_dim: Hashable | None
    channels: list[int]
    levels: list[int]
    conversions: list[tuple[float, float]]


class Reader:
    """What `Layout.reader` returns. It changes nothing as it reads, so threads may share it.

    States are finite in the cells that are `valid`, (channel, y, x), and NaN in the others. With `exact_mask`,
    data that hold a value in one of those are refused.
    """

    def __init__(
        self, data: xr.Dataset, grid: Grid, calendar: Calendar, feeds: list[Feed], valid: np.ndarray, exact_mask: bool
    ):
        self.times, self.runs = times_of(data, calendar), tuple(data.sizes.get(dim, 1) for dim in RUNS)
        self.shape = valid.shape
        if 0 in self.runs:
            raise ValueError(f"The data are empty: {RUNS[self.runs.index(0)]!r} has length 0.")
        positions = grid.positions_in(data)
        self._time, self._calendar, self._feeds = time_name(data), calendar, feeds
        self._valid, self._exact_mask = valid, exact_mask
        self._plane = {dim: np.arange(len(order)) for dim, order in positions.items()}
        self._rows, self._columns = map(as_slice, positions.values())
        self._variables = [self._checked(feed) for feed in feeds]
        self._holes = [Holes.of(feed.field) for feed in feeds]

    def everything(self) -> np.ndarray:
        """All states, shaped (trajectory, number, time, channel, y, x)."""
        size = 4 * math.prod((*self.runs, *self.shape))
        require_memory(size * len(self.times), "The data", "Select fewer times or variables, or coarsen them.")
        values = np.empty((*self.runs, len(self.times), *self.shape), np.float32)
        count, times = max(1, BLOCK // size), np.arange(len(self.times))
        trajectories, numbers = map(np.arange, self.runs)
        for first in range(0, len(times), count):
            part = slice(first, first + count)
            self._fill(values[:, :, part], trajectories, numbers, times[part])
            self._apply_mask(values[:, :, part], times[part])
        return values

    def states(self, runs: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The state of each run, counted over (trajectory, number), at each time index. Shaped (n, channel, y, x)."""
        values = np.empty((len(runs), *self.shape), np.float32)
        for run in np.unique(runs):
            distinct, back = np.unique(times[runs == run], return_inverse=True)
            found = np.empty((1, 1, len(distinct), *self.shape), np.float32)
            trajectory, number = np.unravel_index([run], self.runs)
            self._fill(found, trajectory, number, distinct)
            self._apply_mask(found, distinct)
            values[runs == run] = found[0, 0, back]
        return values

    def missing_at_first(self) -> np.ndarray:
        """The cells, (channel, y, x), that are missing at both of the first two times, in the first two members."""
        times, numbers = np.sort(np.argsort(self.times)[:2]), np.arange(min(2, self.runs[1]))
        values = np.empty((1, len(numbers), len(times), *self.shape), np.float32)
        self._fill(values, np.arange(1), numbers, times)
        return np.asarray(np.isnan(values).all((0, 1, 2)))

    def _checked(self, feed: Feed) -> xr.Variable:
        field = merge_versions(feed.field)
        others = [dim for dim in field.dims if dim not in (*RUNS, self._time, feed.level_dim, *self._plane)]
        if odd := [dim for dim in others if field.sizes[dim] != 1]:
            raise ValueError(
                f"{field.name!r} has the dimension {odd[0]!r}, of length {field.sizes[odd[0]]}, which is not "
                "time, level, trajectory, number or part of the grid. Select one of its entries."
            )
        if field.dtype.kind not in "iuf":
            raise ValueError(f"{field.name!r} holds {field.dtype} values, but must hold real numbers.")
        if (field.attrs.get("scale_factor", 1), field.attrs.get("add_offset", 0)) != (1, 0):
            raise ValueError(f"{field.name!r} is still packed. Unpack it, as with xarray.decode_cf.")
        if len(periods := np.atleast_1d(field.attrs.get(PERIODS, []))) > 1:
            raise ValueError(
                f"{field.name!r} is accumulated over {periods[0]:g} h at some times and {periods[-1]:g} h at others. "
                "Take its differences, or leave it out of the variables."
            )
        return field.variable.squeeze(others)

    def _fill(self, values: np.ndarray, trajectories: np.ndarray, numbers: np.ndarray, times: np.ndarray) -> None:
        leading: dict[Hashable, np.ndarray] = {RUNS[0]: trajectories, RUNS[1]: numbers, self._time: times}
        for feed, variable, holes in zip(self._feeds, self._variables, self._holes, strict=True):
            levels, back = np.unique(feed.levels, return_inverse=True)
            try:
                # Reordering after loading is much faster than asking a file for scattered rows.
                found = block(variable, leading | {feed.level_dim: levels} | self._plane)
            except (OSError, RuntimeError, ValueError) as error:
                span = self._calendar.span(self.times[times])
                raise ValueError(f"{feed.field.name!r} cannot be read for {span}: {error}") from error
            found = holes.blank(found)[..., self._rows, :][..., self._columns]
            for channel, level, (scale, offset) in zip(feed.channels, back, feed.conversions, strict=True):
                source = found[:, :, :, level]
                values[:, :, :, channel] = source if (scale, offset) == (1, 0) else source * np.float64(scale) + offset

    def _apply_mask(self, values: np.ndarray, times: np.ndarray) -> None:
        finite, show = np.isfinite(values), self._calendar.show
        if (finite == self._valid).all():
            return
        if (holes := (self._valid & ~finite).any((0, 1, 4, 5))).any():
            time, channel = np.argwhere(holes)[0]
            raise ValueError(
                f"{self._name_of(channel)!r} has missing values at {show(self.times[times[time]])}: NaN, a fill value "
                "or one outside its valid range. Fill them, or leave out the time or the variable."
            )
        if self._exact_mask:
            time, channel = np.argwhere((finite & ~self._valid).any((0, 1, 4, 5)))[0]
            raise ValueError(
                f"{self._name_of(channel)!r} has missing values at {show(self.times.min())}, in cells that hold values "
                f"at {show(self.times[times[time]])}. Fill them, or leave out those times or the variable."
            )
        values[..., ~self._valid] = np.nan

    def _name_of(self, channel: int) -> Hashable:
        return next(feed.field.name for feed in self._feeds if channel in feed.channels)
