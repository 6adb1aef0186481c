"""States in time order: the split by date, the pairs to learn from, and the statistics to normalise with."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from ..times import Time, parse_time, show_duration, show_span, show_time
from .layout import Layout, time_name, times_of

HELD_OUT = 0.1


@dataclass(frozen=True)
class Split:
    """Training ends where validation starts, and validation ends where the test period starts."""

    valid_from: np.datetime64
    test_from: np.datetime64

    @classmethod
    def of(cls, times: np.ndarray, valid_from: Time | None = None, test_from: Time | None = None) -> "Split":
        """By default the last tenth of the times is the test period, and the last tenth of the rest validates."""
        times = np.sort(times)
        valid = None if valid_from is None else parse_time(valid_from, "valid_from")
        test = None if test_from is None else parse_time(test_from, "test_from")

        def last_tenth(among: np.ndarray, of: int, name: str) -> np.datetime64:
            count = max(2, round(HELD_OUT * of))
            if len(among) < count + 2:
                raise ValueError(
                    f"Only {len(among)} of the data's {len(times)} times ({show_span(times)}) are left to choose "
                    f"{name} from. Training, validation and testing each need two. Give more data or other dates."
                )
            return among[-count]

        if test is None:
            later = times if valid is None else times[times >= valid]
            test = last_tenth(later, min(len(times), 5 * len(later)), "test_from")
        if valid is None:
            valid = last_tenth(times[times < test], int((times < test).sum()), "valid_from")
        if valid >= test:
            raise ValueError(f"valid_from ({show_time(valid)}) must be earlier than test_from ({show_time(test)}).")
        return cls(valid, test)


@dataclass(frozen=True)
class Series:
    """`values` of shape (run, time, channel, y, x) in physical units, at rising `times`."""

    values: np.ndarray
    times: np.ndarray

    @classmethod
    def read(cls, data: xr.Dataset, layout: Layout, times: np.ndarray) -> "Series":
        """Load these times. Each trajectory and each ensemble member is one run."""
        times = np.sort(times)
        values = layout.read(at_times(data, times))
        return cls(values.reshape(-1, *values.shape[2:]), times)

    def cut(self, time: np.datetime64) -> tuple["Series", "Series"]:
        """The part before `time`, and the rest."""
        index = np.searchsorted(self.times, time)
        before, after = slice(None, index), slice(index, None)
        return Series(self.values[:, before], self.times[before]), Series(self.values[:, after], self.times[after])

    def interval(self) -> np.timedelta64:
        """The commonest step between neighbouring times. Any other step is a gap."""
        steps, counts = np.unique(np.diff(self.times), return_counts=True)
        return steps[counts.argmax()]

    def pairs(self, interval: np.timedelta64, period: str) -> np.ndarray:
        """The (run, time) indices, shaped (pairs, 2), of the states whose next state is `interval` later."""
        starts = np.flatnonzero(np.diff(self.times) == interval)
        if not len(starts):
            raise ValueError(
                f"The {period} period holds {len(self.times)} times, and no two are {show_duration(interval)} apart. "
                "Move valid_from or test_from."
            )
        return np.stack(np.meshgrid(np.arange(len(self.values)), starts, indexing="ij"), -1).reshape(-1, 2)


def at_times(data: xr.Dataset, times: np.ndarray) -> xr.Dataset:
    """The data at exactly these times, still lazy if they were."""
    name, stored = time_name(data), times_of(data)
    indices = pd.Index(stored).get_indexer(times)
    if (indices < 0).any():
        missing = times[indices < 0][0]
        raise ValueError(
            f"The data have no state at {show_time(missing)}. They run from {show_span(stored)}, and the nearest "
            f"time is {show_time(stored[np.abs(stored - missing).argmin()])}."
        )
    return data.isel({name: indices}) if name in data.dims else data


def climate(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation over runs and times, each (channel, y, x)."""
    mean = series.values.mean((0, 1), dtype=np.float64)
    squares = sum(np.square(state - mean) for run in series.values for state in run)
    return mean, np.sqrt(squares / (len(series.values) * len(series.times) - 1))


def typical_change(series: Series, pairs: np.ndarray, layout: Layout) -> np.ndarray:
    """The area-weighted root mean square change within a pair, for each channel."""
    squares = sum(np.square(np.diff(series.values[run, i : i + 2].astype(np.float64), axis=0)[0]) for run, i in pairs)
    change = np.sqrt((squares * layout.grid.weights()).mean((-2, -1)) / len(pairs))
    if not change.all():
        name = layout.channels[change.argmin()]
        raise ValueError(f"{name!r} never changes in the training period. Leave it out of the variables.")
    return change


def spread_evenly(count: int, most: int) -> np.ndarray:
    """Up to `most` rising indices below `count`, from 0 on.

    They follow the golden ratio, since a fixed stride could land on one hour of the day every time.
    """
    return np.sort(np.argsort(np.arange(count) * (5**0.5 - 1) / 2 % 1)[:most])
