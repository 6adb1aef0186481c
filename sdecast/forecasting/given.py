"""Reading what a driven model is given at every lead: its forcing, and its boundary from data or from a forecast."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr

from ..config.times import SECOND, commonest_step, show_duration
from ..data.axes import at_times, dates_in, start_and_valid, times_of
from ..data.conventions import as_data
from ..data.layout import Layout
from ..data.regrid import regridded
from ..data.roles import find
from ..nets.blueprint import Blueprint

WIDEST_STEP = 1.5  # times the data's usual step. Anything wider is a gap, and is not interpolated across.


@dataclass(frozen=True)
class Course:
    """Fields in physical units, (number, time, channel, y, x), at rising `leads`. Members take the numbers in turn."""

    values: np.ndarray
    leads: np.ndarray

    def at(self, member: int, leads: np.ndarray) -> np.ndarray:
        """The member's fields at other `leads`, linear in time: (lead, channel, y, x)."""
        position = np.interp(leads / SECOND, self.leads / SECOND, np.arange(len(self.leads)))
        before, after = np.floor(position).astype(int), np.ceil(position).astype(int)
        share = (position - before).astype(np.float32)[:, None, None, None]
        values = self.values[member % len(self.values)]
        return values[before] + share * (values[after] - values[before])


def knots(lead: np.timedelta64, interval: np.timedelta64) -> np.ndarray:
    """The leads at which a forecast to `lead` reads what it is given: whole intervals, from 0 on."""
    return np.arange(math.ceil(lead / interval) + 1) * interval


def is_forecast(data: xr.Dataset) -> bool:
    return find(data, "lead") in data.dims and start_and_valid(data)[0] is not None


class Source(NamedTuple):
    data: xr.Dataset
    times: np.ndarray  # in order
    usual_step: np.timedelta64


class Supply:
    """A dataset that gives forcing or a boundary, on any grid that covers the model's.

    If it is a forecast, each start takes the latest of its forecasts that does not begin later.
    """

    def __init__(self, what: str, data: xr.Dataset, layout: Layout, interval: np.timedelta64):
        self.what, self.layout, self.interval = what, layout, interval
        self.is_forecast = is_forecast(data)
        self._data = data
        self._sources: dict[int, Source] = {}

    @classmethod
    def of_forcing(cls, blueprint: Blueprint, data: xr.Dataset) -> "Supply | None":
        return None if blueprint.forcing is None else cls("forcing", data, blueprint.forcing, blueprint.interval)

    @classmethod
    def of_boundary(cls, blueprint: Blueprint, data: xr.Dataset) -> "Supply | None":
        """The cells inside the boundary are masked, so that a forecast cannot read its own answer."""
        if not blueprint.config.boundary:
            return None
        return cls("boundary", data, blueprint.layout.with_valid(blueprint.boundary_cells()), blueprint.interval)

    def reach(self, time: np.datetime64, lead: np.timedelta64) -> np.timedelta64:
        """The longest lead, up to `lead`, for which a start at `time` can be supplied."""
        needed = knots(lead, self.interval)
        missing = needed[~self._covers(time, needed)]
        return lead if not len(missing) else max(missing[0] - self.interval, 0 * lead)

    def courses(self, times: np.ndarray, lead: np.timedelta64, runs: np.ndarray | None) -> list[Course]:
        """The course to `lead` for each of the trajectories `runs`, if any, and `times`, with time varying fastest."""
        needed, by_source = knots(lead, self.interval), defaultdict(list)
        for time in times:
            self._check(time, needed)
            by_source[self._source_index(time)].append(time)
        found = {}
        for starts in by_source.values():
            data, known, _ = self._source(starts[0])
            spans = [_span(known, time, time + needed[-1]) for time in starts]
            read = np.unique(np.concatenate([known[span] for span in spans]))
            values = self._read(at_times(data, read, self.layout.calendar), runs)
            for time in starts:
                span = _span(read, time, time + needed[-1])
                found[time] = [Course(run[:, span], read[span] - time) for run in values]
        return [found[time][run] for run in range(1 if runs is None else len(runs)) for time in times]

    def _read(self, data: xr.Dataset, runs: np.ndarray | None) -> np.ndarray:
        count = 1 if runs is None else len(runs)
        if "trajectory" in data.dims and (runs is not None or data.sizes["trajectory"] > 1):
            if runs is None or not np.isin(runs, data["trajectory"]).all():
                raise ValueError(f"The {self.what} has other trajectories than the initial states.")
            data = data.isel(trajectory=[data["trajectory"].values.tolist().index(run) for run in runs.tolist()])
        try:
            values = self.layout.read(regridded(data, self.layout, coarser=True))
        except ValueError as error:
            raise ValueError(f"The {self.what} cannot be read: {error}") from error
        return np.broadcast_to(values, (count, *values.shape[1:]))

    def _source_index(self, time: np.datetime64) -> int:
        if not self.is_forecast:
            return 0
        starts = self.layout.calendar.times(dates_in(self._data[start_and_valid(self._data)[0]])).ravel()
        earlier = np.flatnonzero(starts <= time)
        if not len(earlier):
            show = self.layout.calendar.show
            raise ValueError(f"The {self.what} is a forecast from {show(starts.min())}, which is after {show(time)}.")
        return int(earlier[starts[earlier].argmax()])

    def _source(self, time: np.datetime64) -> Source:
        """The data that supply a start at `time`."""
        index = self._source_index(time)
        if index not in self._sources:
            data = self._data
            if self.is_forecast:
                data = data.isel(dict.fromkeys(data[start_and_valid(data)[0]].dims, slice(index, index + 1)))
            data = as_data(data)
            times = np.sort(times_of(data, self.layout.calendar))
            steps = [self.interval]
            if len(times) > 1:  # A forecast's steps may lengthen with the lead.
                steps.append(np.diff(times).max() if self.is_forecast else commonest_step(times))
            self._sources[index] = Source(data, times, max(steps))
        return self._sources[index]

    def _covers(self, time: np.datetime64, leads: np.ndarray) -> np.ndarray:
        """Whether the data hold each of these leads, or times close by on both sides."""
        _, known, usual = self._source(time)
        known = known[_span(known, time, time + leads[-1])]
        if self.what == "boundary":  # The initial state is its first.
            known = np.append(time, known[known > time])
        after = np.searchsorted(known, time + leads).clip(max=len(known) - 1)
        before = (after - 1).clip(min=0)
        inside = (known[before] < time + leads) & (time + leads < known[after])
        close = (known[after] - known[before]) / usual <= WIDEST_STEP
        return (known[after] == time + leads) | (inside & close)

    def _check(self, time: np.datetime64, leads: np.ndarray) -> None:
        missing = leads[~self._covers(time, leads)]
        if len(missing):
            calendar = self.layout.calendar
            raise ValueError(
                f"The {self.what} ({', '.join(self.layout.names)}) is missing at {calendar.show(time + missing[0])}, "
                f"{show_duration(missing[0])} into the forecast from {calendar.show(time)}. Its data run from "
                f"{calendar.span(self._source(time).times)}, perhaps with gaps. Give data that cover every lead as "
                f"--{self.what}, or ask for an earlier start or shorter leads."
            )


def _span(times: np.ndarray, first: np.datetime64, last: np.datetime64) -> slice:
    """The fewest of the rising `times` that enclose the period from `first` to `last`."""
    return slice(max(0, int(np.searchsorted(times, first, "right")) - 1), int(np.searchsorted(times, last)) + 1)
