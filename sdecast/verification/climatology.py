"""The forecast that knows only the past climate: a normal distribution in each cell."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..data.axes import spread_evenly, times_of
from ..data.layout import Layout
from ..data.series import Series
from .events import Events

SEASON_STEP_DAYS, SEASON_DAYS = 14, 15
LEAST_STATES, USUAL_STATES, MOST_STATES = 8, 30, 60
CACHE_BYTES = 200_000_000

Normal = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Climate:
    """The mean and standard deviation, (channel, y, x), and how often each event happens, (event, y, x)."""

    mean: Tensor
    std: Tensor
    chances: Tensor


class Climatology:
    """The climate of the states before `until` that share a time's hour of day and season.

    A model's own statistics of its training period, `fixed`, serve where the data do not reach back, and on a plane,
    which has no days or seasons. `description` says which is used, and is empty if there is neither.
    """

    def __init__(self, data: xr.Dataset, layout: Layout, events: Events, until: np.datetime64, fixed: Normal | None):
        times = np.sort(times_of(data, layout.calendar))
        self.data, self.layout, self.events, self.times = data, layout, events, times[times < until]
        self._hours, self._days = (each[times < until] for each in self._hour_and_day(times))
        size = 8 * (len(layout.channels) + len(events)) * math.prod(layout.grid.shape)
        self._fitted = functools.lru_cache(max(1, CACHE_BYTES // size))(self._fit)
        self._fixed, self.description = None, ""

        enough, located = len(self.times) >= LEAST_STATES, layout.grid.located
        if fixed is not None and not (enough and located):
            self._fixed = Climate(*fixed, events.normal_chances(*fixed))
            self.description = "the mean and standard deviation of the model's whole training period"
        elif enough:
            self.description = f"the mean and standard deviation of the data before {layout.calendar.show(until)}"
            if located:
                hourly = "" if layout.calendar.monthly else "at the same hour of day and "
                self.description += f", {hourly}nearest in season"

    def __call__(self, time: np.datetime64) -> Climate:
        if self._fixed is not None:
            return self._fixed
        if not self.layout.grid.located:
            return self._fitted(None, None)
        hour, day = (each.item() for each in self._hour_and_day(np.array([time])))
        if not self.layout.calendar.monthly:
            day = (day // SEASON_STEP_DAYS + 0.5) * SEASON_STEP_DAYS
        return self._fitted(hour, round(day, 6))

    def _hour_and_day(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The whole hour of the day, and the days since the new year."""
        calendar = self.layout.calendar
        hour_of_day, hour_of_year = calendar.clock(times).T
        if calendar.monthly:
            return hour_of_day, hour_of_year / 24
        days = xr.DataArray(calendar.dates(times)).dt.dayofyear.values - 1
        return np.floor(hour_of_day), days + hour_of_day / 24

    def _fit(self, hour: float | None, day: float | None) -> Climate:
        times, calendar = self.times, self.layout.calendar
        if day is not None:
            hours, days = self._hours, self._days
            if (same_hour := hours == hour).sum() >= LEAST_STATES:
                times, days = times[same_hour], days[same_hour]
            year = calendar.year_hours / 24
            apart = np.abs((days - day + year / 2) % year - year / 2).round(3)
            # A few years of months would fill the usual number with all seasons alike.
            nearest = np.sort(apart)[: LEAST_STATES if calendar.monthly else USUAL_STATES]
            times = times[apart <= max(SEASON_DAYS, nearest[-1])]
        series = Series.open(self.data, self.layout, times[spread_evenly(len(times), MOST_STATES)], exact_mask=False)
        mean, std = (torch.from_numpy(each).float() for each in series.moments())
        chances, count = torch.zeros(len(self.events), *self.layout.grid.shape, dtype=torch.float64), 0
        for block in series.sample() if self.events else ():
            chances += self.events.happen(torch.from_numpy(block[:, 0])).sum(0)
            count += len(block)
        return Climate(mean, std, chances / count)
