"""Where forecasts begin: the initial states, checked, with whatever else the model is given from there on."""

import hashlib
import itertools
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from ..config.times import SECOND
from ..data.axes import at_times, times_of
from ..nets.blueprint import Blueprint
from ..nets.forecaster import Forecaster
from .given import Course, Supply

IMPLAUSIBLE = 8  # standard deviations from the training climate, as a root mean square over the grid


@dataclass(frozen=True)
class Start:
    """Members take the `states`, (number, channel, y, x) in physical units, in turn.

    For a model with memory, `past` holds those of 1, 2, ... intervals before, as far back as they are known.
    """

    states: np.ndarray
    time: np.datetime64
    trajectory: str = ""
    forcing: Course | None = None
    boundary: Course | None = None
    past: tuple[np.ndarray, ...] = ()

    def seed(self, seed: int, member: int) -> int:
        """The member's own seed, so that its noise does not depend on what else is forecast with it."""
        nanoseconds = int(self.time.astype("M8[s]").astype(np.int64)) * 10**9
        name = f"{seed} {nanoseconds} {member} {self.trajectory}"
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")

    def state(self, member: int) -> np.ndarray:
        return self.states[member % len(self.states)]

    def earlier(self, member: int, lags: int) -> np.ndarray:
        """The member's past, (lag, channel, y, x), with NaN for the states that are not known."""
        known = [states[member % len(states)] for states in self.past]
        return np.stack(known + [np.full_like(self.states[0], np.nan)] * (lags - len(known)))

    def courses(self) -> list[Course]:
        return [course for course in (self.forcing, self.boundary) if course is not None]

    def variant(self, member: int) -> tuple[int, ...]:
        """Equal for members that are given the same fields."""
        arrays = [self.states, *(course.values for course in self.courses())]
        return tuple(member % len(array) for array in arrays)

    def given(self, member: int, leads: np.ndarray) -> np.ndarray:
        """The member's forcing and then its boundary, at `leads` from 0 on: (lead, channel, y, x)."""
        parts = [] if self.forcing is None else [self.forcing.at(member, leads)]
        if self.boundary is not None:
            later = self.boundary.leads > 0 * SECOND
            values = self.boundary.values[member % len(self.boundary.values)]
            joined = np.concatenate([self.state(member)[None], values[later]])
            parts.append(Course(joined[None], np.append(0 * SECOND, self.boundary.leads[later])).at(0, leads))
        return np.concatenate(parts, 1)


def read_starts(
    dynamics: Forecaster,
    initial: xr.Dataset,
    lead: np.timedelta64 = 0 * SECOND,
    forcing: Supply | None = None,
    boundary: Supply | None = None,
    past: xr.Dataset | None = None,
) -> list[Start]:
    """One start for each trajectory and time of `initial`, with time varying fastest, supplied up to `lead`.

    A model with memory looks for earlier states in `past`, which lies on its grid.
    """
    layout = dynamics.layout
    values, times = layout.read(initial), times_of(initial, layout.calendar)
    runs = np.atleast_1d(initial["trajectory"]) if "trajectory" in (*initial.coords, *initial.dims) else None
    starts = [
        Start(run[:, index], time, str(name))
        for name, run in zip([""] if runs is None else runs, values, strict=True)
        for index, time in enumerate(times)
    ]
    _check_plausible(dynamics, starts, initial)
    if forcing is not None and lead:
        courses = forcing.courses(times, lead, runs)
        starts = [replace(start, forcing=course) for start, course in zip(starts, courses, strict=True)]
    if boundary is not None and lead:
        courses = boundary.courses(times, lead, runs)
        starts = [replace(start, boundary=course) for start, course in zip(starts, courses, strict=True)]
    if past is not None and dynamics.blueprint.config.memory:
        pasts = _read_pasts(dynamics.blueprint, past, initial, values)
        starts = [replace(start, past=own) for start, own in zip(starts, pasts, strict=True)]
    return starts


def _read_pasts(
    blueprint: Blueprint, past: xr.Dataset, initial: xr.Dataset, values: np.ndarray
) -> list[tuple[np.ndarray, ...]]:
    """Each start's earlier states, up to the first gap. Those among the `values` of `initial` are not read again."""
    layout, calendar = blueprint.layout, blueprint.layout.calendar
    times, available = times_of(initial, calendar), times_of(past, calendar)
    if "trajectory" in past.dims and "trajectory" in initial.coords:
        if not np.isin(initial["trajectory"], past["trajectory"]).all():
            raise ValueError("The past has other trajectories than the initial states.")
        past = past.sel(trajectory=np.atleast_1d(initial["trajectory"]))
    states = dict(zip(times, np.moveaxis(values, 2, 0), strict=True))
    for time in np.setdiff1d(np.intersect1d(times[:, None] - blueprint.lags, available), times):
        try:
            earlier = layout.read(at_times(past, np.array([time]), calendar))[:, :, 0]
        except ValueError as error:
            warnings.warn(f"The earlier state at {calendar.show(time)} is not used: {error}", stacklevel=7)
            continue
        if earlier.shape[:2] != values.shape[:2]:
            raise ValueError("The past must have the trajectories and members (`number`) of the initial states.")
        states[time] = earlier
    known = [list(itertools.takewhile(states.__contains__, time - blueprint.lags)) for time in times]
    return [tuple(states[time][run] for time in own) for run in range(len(values)) for own in known]


def _check_plausible(dynamics: Forecaster, starts: list[Start], initial: xr.Dataset) -> None:
    """Catch values in another unit, which attributes cannot do if they are absent or wrong."""
    layout, normaliser = dynamics.layout, dynamics.normaliser
    mean, std = (moment.cpu().double().numpy() for moment in (normaliser.climate_mean, normaliser.climate_std))
    cells: dict[str, Any] = {"axis": (-2, -1), "where": layout.valid}
    spread = np.sqrt(mean.var(**cells) + np.square(std).mean(**cells))
    for start in starts:
        distances = np.sqrt(np.square(start.states - mean).mean(**cells).max(0)) / spread
        worst = distances.argmax()
        if distances[worst] > IMPLAUSIBLE:
            ours, theirs = start.states.mean(**cells)[:, worst].mean(), mean.mean(**cells)[worst]
            name, time = layout.channels[worst], layout.calendar.show(start.time)
            message = (
                f"{name!r} at {time} lies {distances[worst]:.0f} standard "
                f"deviations from the training data: its mean is {ours:.4g}, and theirs {theirs:.4g}. Check its unit."
            )
            if not (layout.units[worst] and layout.units_in(initial)[worst]):
                raise ValueError(message)
            warnings.warn(message, stacklevel=6)
            return
