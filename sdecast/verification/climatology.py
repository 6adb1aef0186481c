"""The forecast that knows only the past climate: a normal distribution in each cell."""

import functools
import math

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..config.times import DAY, YEAR_DAYS, show_time
from ..data.axes import spread_evenly, times_of
from ..data.layout import Layout
from ..data.series import Series

SEASON_STEP_DAYS, SEASON_DAYS = 14, 15
LEAST_STATES, USUAL_STATES, MOST_STATES = 8, 30, 60
CACHE_BYTES = 200_000_000

Normal = tuple[Tensor, Tensor]


class Climatology:
    """The mean and standard deviation of the states before `until` that share a time's hour of day and season.

    A model's own statistics of its training period, `fixed`, serve where the data do not reach back, and on a plane,
    which has no days or seasons. `description` says which is used, and is empty if there is neither.
    """

    def __init__(self, data: xr.Dataset, layout: Layout, until: np.datetime64, fixed: Normal | None):
        times = np.sort(times_of(data))
        self.data, self.layout, self.times = data, layout, times[times < until]
        enough = len(self.times) >= LEAST_STATES
        self.fixed = None if enough and layout.grid.spherical else fixed
        self._normal = functools.lru_cache(max(1, CACHE_BYTES // (8 * math.prod(layout.shape))))(self._fit)
        if self.fixed is not None:
            self.description = "the mean and standard deviation of the model's whole training period"
        elif enough:
            alike = ", at the same hour of day and nearest in season" if layout.grid.spherical else ""
            self.description = f"the mean and standard deviation of the data before {show_time(until)}{alike}"
        else:
            self.description = ""

    def __call__(self, time: np.datetime64) -> Normal:
        if self.fixed is not None:
            return self.fixed
        if not self.layout.grid.spherical:
            return self._normal(None, None)
        return self._normal(_hour(time).item(), (_day(time) // SEASON_STEP_DAYS + 0.5).item() * SEASON_STEP_DAYS)

    def _fit(self, hour: int | None, day: float | None) -> Normal:
        times = self.times
        if (same_hour := _hour(times) == hour).sum() >= LEAST_STATES:
            times = times[same_hour]
        if day is not None:
            apart = np.abs((_day(times) - day + YEAR_DAYS / 2) % YEAR_DAYS - YEAR_DAYS / 2)
            times = times[apart <= max(SEASON_DAYS, np.sort(apart)[:USUAL_STATES][-1])]
        mean, std = Series.open(self.data, self.layout, times[spread_evenly(len(times), MOST_STATES)]).moments()
        return torch.from_numpy(mean).float(), torch.from_numpy(std).float()


def _hour(times: np.ndarray | np.datetime64) -> np.ndarray:
    return np.asarray(times).astype("M8[h]").astype(np.int64) % 24


def _day(times: np.ndarray | np.datetime64) -> np.ndarray:
    """Days since the new year."""
    return (times - np.asarray(times).astype("M8[Y]")) / DAY
