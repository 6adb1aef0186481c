"""States in time order: the split by date, the windows to learn from, and the statistics to normalise with."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from ..config.times import STANDARD, Calendar, Time, commonest_step, show_duration
from .axes import at_times, spread_evenly, time_name
from .fields import fields_of
from .layout import Layout

HELD_OUT = 0.1
IN_MEMORY = 500_000_000  # bytes
BLOCK = 16_000_000  # bytes of states that a pass over the data holds at once
LEAST_SAMPLE = 64  # states
LONG_CHUNK = 8  # times


@dataclass(frozen=True)
class Split:
    """Training ends where validation starts, and validation ends where the test period starts."""

    valid_from: np.datetime64
    test_from: np.datetime64

    @classmethod
    def of(
        cls,
        times: np.ndarray,
        valid_from: Time | None = None,
        test_from: Time | None = None,
        calendar: Calendar = STANDARD,
    ) -> "Split":
        """By default the last tenth of the times is the test period, and the last tenth of the rest validates."""
        times = np.sort(times)
        valid = None if valid_from is None else calendar.parse(valid_from, "valid_from")
        test = None if test_from is None else calendar.parse(test_from, "test_from")

        def last_tenth(among: np.ndarray, of: int, name: str) -> np.datetime64:
            count = max(2, round(HELD_OUT * of))
            if len(among) < count + 2:
                raise ValueError(
                    f"Only {len(among)} of the data's {len(times)} times ({calendar.span(times)}) are left to choose "
                    f"{name} from. Training, validation and testing each need two. Give more data or other dates."
                )
            return among[-count]

        if test is None:
            later = times if valid is None else times[times >= valid]
            test = last_tenth(later, min(len(times), 5 * len(later)), "test_from")
        if valid is None:
            valid = last_tenth(times[times < test], int((times < test).sum()), "valid_from")
        if valid >= test:
            raise ValueError(
                f"valid_from ({calendar.show(valid)}) must be earlier than test_from ({calendar.show(test)})."
            )
        return cls(valid, test)


@dataclass(frozen=True, eq=False)
class Series:
    """The states of `runs` runs at rising `times`, in physical units. Each trajectory and member is one run.

    States, and statistics of each cell, are NaN under the layout's mask and finite elsewhere.
    """

    layout: Layout
    times: np.ndarray
    runs: int
    _read: Callable[[np.ndarray, np.ndarray], np.ndarray]  # (runs, positions) -> (n, channel, y, x)
    _positions: np.ndarray  # where `_read` finds each time

    @classmethod
    def open(cls, data: xr.Dataset, layout: Layout, times: np.ndarray, exact_mask: bool = True) -> "Series":
        """These times of `data`. Up to IN_MEMORY bytes are loaded and checked now, and more are read on demand.

        Without `exact_mask`, the data may hold values under the layout's mask. Those are not read.
        """
        times = np.sort(times)
        data = at_times(data, times, layout.calendar)
        reader = layout.reader(data, exact_mask)
        runs = math.prod(reader.runs)
        positions = np.arange(len(times))
        if 4 * runs * len(times) * math.prod(layout.shape) > IN_MEMORY:
            _warn_of_long_chunks(data)
            return cls(layout, times, runs, reader.states, positions)
        values = reader.everything().reshape(runs, len(times), *layout.shape)
        return cls(layout, times, runs, lambda run, position: values[run, position], positions)

    def cut(self, time: np.datetime64) -> tuple["Series", "Series"]:
        """The part before `time`, and the rest."""
        before, after = (
            replace(self, times=self.times[part], _positions=self._positions[part])
            for part in (self.times < time, self.times >= time)
        )
        return before, after

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Series":
        """The series of what `function` makes of these states, which it gets as (n, channel, y, x)."""
        return replace(self, _read=lambda runs, positions: function(self._read(runs, positions)))

    def interval(self) -> np.timedelta64:
        """The commonest step between neighbouring times. Any other step is a gap."""
        return commonest_step(self.times)

    def windows(self, interval: np.timedelta64, steps: int, period: str) -> np.ndarray:
        """The (run, time index), shaped (n, 2), of each state whose next `steps` states follow `interval` apart.

        There may be none of several steps, but none of one step is an error, which names the `period`.
        """
        gaps = np.concatenate([[0], np.cumsum(np.diff(self.times) != interval)])
        starts = np.flatnonzero(gaps[steps:] == gaps[: max(len(gaps) - steps, 0)])
        if steps == 1 and not len(starts):
            raise ValueError(
                f"The {period} period holds {len(self.times)} times, and no two are {show_duration(interval)} apart. "
                "Move valid_from or test_from."
            )
        return np.stack(np.meshgrid(np.arange(self.runs), starts, indexing="ij"), -1).reshape(-1, 2)

    def take(self, windows: np.ndarray, steps: int) -> np.ndarray:
        """The states of `windows`, as new float32 (n, steps + 1, channel, y, x). Any thread may call it."""
        positions = self._positions[windows[:, 1:] + np.arange(steps + 1)]
        states = self._read(np.repeat(windows[:, 0], steps + 1), positions.ravel())
        return states.reshape(*positions.shape, *self.layout.shape)

    def at(self, run: int, time: np.datetime64) -> np.ndarray:
        """The state of one run at one of `times`: (channel, y, x)."""
        return self.take(np.array([[run, np.searchsorted(self.times, time)]]), 0)[0, 0]

    def sample(self, windows: np.ndarray | None = None, steps: int = 0) -> Iterator[np.ndarray]:
        """Blocks of `take` over `windows`, by default every state, or over an even sample of IN_MEMORY bytes."""
        if windows is None:
            windows = np.argwhere(np.ones((self.runs, len(self.times)), bool))
        size = 4 * math.prod(self.layout.shape)
        windows = windows[spread_evenly(len(windows), max(LEAST_SAMPLE, IN_MEMORY // size))]
        count = max(1, BLOCK // (size * (steps + 1)))
        for first in range(0, len(windows), count):
            yield self.take(windows[first : first + count], steps)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of the states in `sample`, each float64 (channel, y, x)."""
        origin = self.at(0, self.times[0]).astype(np.float64)  # Sums about a real state do not cancel.
        count, total, squares = 0, np.zeros(self.layout.shape), np.zeros(self.layout.shape)
        for block in self.sample():
            offsets = block[:, 0] - origin
            count += len(block)
            total += offsets.sum(0)
            squares += np.square(offsets).sum(0)
        return origin + total / count, np.sqrt((squares - total**2 / count).clip(0) / (count - 1))


def _warn_of_long_chunks(data: xr.Dataset) -> None:
    for name, field in fields_of(data).items():
        if (length := field.encoding.get("preferred_chunks", {}).get(time_name(data), 1)) > LONG_CHUNK:
            warnings.warn(
                f"{name!r} is stored in chunks of {length:,} times, so reading single states is slow. "
                "Copy the data with `sdecast prepare` first.",
                stacklevel=3,
            )
            return


def statistics(series: Series, windows: np.ndarray, layout: Layout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean and standard deviation of `series`, each (channel, y, x), and each channel's typical change.

    That is the area-weighted root mean square change over the first step of `windows`.
    """
    mean, std = series.moments()
    count, squares = 0, np.zeros(layout.shape)
    for block in series.sample(windows, 1):
        count += len(block)
        squares += np.square(block[:, 1] - block[:, 0], dtype=np.float64).sum(0)
    change = np.sqrt((np.where(layout.valid, squares, 0) * layout.weights()).mean((-2, -1)) / count)
    if not change.all():
        name = layout.channels[change.argmin()]
        raise ValueError(f"{name!r} never changes in the training period. Leave it out of the variables.")
    return mean, std, change
