"""Reading a dataset's values into arrays of (channel, y, x), whole or a few states at a time."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ..config.times import show_span, show_time
from ..storage.sizes import require_memory
from .axes import RUNS, time_name, times_of
from .grid import Grid
from .lazy import as_slice, block, merge_versions

BLOCK = 64_000_000  # bytes of states to read at once, since decoding makes a few copies of them


@dataclass(frozen=True)
class Feed:
    """A field, and for each channel that it fills: the index of its level, and the (scale, offset) of its unit."""

    field: xr.DataArray
    level_dim: Hashable | None
    channels: list[int]
    levels: list[int]
    conversions: list[tuple[float, float]]


class Reader:
    """What `Layout.reader` returns. It changes nothing as it reads, so threads may share it."""

    def __init__(self, data: xr.Dataset, grid: Grid, feeds: list[Feed]):
        self.times, self.runs = times_of(data), tuple(data.sizes.get(dim, 1) for dim in RUNS)
        self.shape = sum(len(feed.channels) for feed in feeds), *grid.shape
        if 0 in self.runs:
            raise ValueError(f"The data are empty: {RUNS[self.runs.index(0)]!r} has length 0.")
        positions = grid.positions_in(data)
        self._time, self._feeds = time_name(data), feeds
        self._plane = {dim: np.arange(len(order)) for dim, order in positions.items()}
        self._rows, self._columns = map(as_slice, positions.values())
        self._variables = [self._checked(feed) for feed in feeds]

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
        return values

    def states(self, runs: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The state of each run, counted over (trajectory, number), at each time index. Shaped (n, channel, y, x)."""
        values = np.empty((len(runs), *self.shape), np.float32)
        for run in np.unique(runs):
            distinct, back = np.unique(times[runs == run], return_inverse=True)
            found = np.empty((1, 1, len(distinct), *self.shape), np.float32)
            trajectory, number = np.unravel_index([run], self.runs)
            self._fill(found, trajectory, number, distinct)
            values[runs == run] = found[0, 0, back]
        return values

    def _checked(self, feed: Feed) -> xr.Variable:
        field = merge_versions(feed.field)
        others = [dim for dim in field.dims if dim not in (*RUNS, self._time, feed.level_dim, *self._plane)]
        for dim in others:
            if field.sizes[dim] != 1:
                raise ValueError(
                    f"{field.name!r} has the dimension {dim!r}, of length {field.sizes[dim]}, which is not "
                    "time, level, trajectory, number or part of the grid. Select one of its entries."
                )
        if field.dtype.kind not in "iuf":
            raise ValueError(f"{field.name!r} holds {field.dtype} values, but must hold real numbers.")
        return field.variable.squeeze(others)

    def _fill(self, values: np.ndarray, trajectories: np.ndarray, numbers: np.ndarray, times: np.ndarray) -> None:
        leading: dict[Hashable, np.ndarray] = {RUNS[0]: trajectories, RUNS[1]: numbers, self._time: times}
        for feed, variable in zip(self._feeds, self._variables, strict=True):
            name, (levels, back) = feed.field.name, np.unique(feed.levels, return_inverse=True)
            try:
                # Reordering after loading is much faster than asking a file for scattered rows.
                found = block(variable, leading | {feed.level_dim: levels} | self._plane)
            except (OSError, RuntimeError, ValueError) as error:
                raise ValueError(f"{name!r} cannot be read for {show_span(self.times[times])}: {error}") from error
            found = found[..., self._rows, :][..., self._columns]
            for channel, level, (scale, offset) in zip(feed.channels, back, feed.conversions, strict=True):
                source, target = found[:, :, :, level], values[:, :, :, channel]
                target[...] = source if (scale, offset) == (1, 0) else source * np.float64(scale) + offset
                if (bad := ~np.isfinite(target).all(axis=(0, 1, 3, 4))).any():
                    raise ValueError(
                        f"{name!r} has missing or non-finite values at {show_time(self.times[times[bad][0]])}. "
                        "Fill them, or leave out the time or the variable."
                    )
