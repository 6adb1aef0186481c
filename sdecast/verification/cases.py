"""Which starts and leads are scored, and whether the model has seen them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import xarray as xr

from ..config.times import HOUR, Duration, Time, parse_time, show_duration, show_span, show_time
from ..data.axes import spread_evenly, times_of
from ..data.fingerprint import overlap
from ..forecasting.schedule import parse_leads
from ..model.model import Model

USUAL_LEADS = np.array([1, 3, 6, 12, 24, 48, 72]) * HOUR
PERIODS = ("test", "validation")

Leads = Duration | Iterable[Duration]


@dataclass(frozen=True)
class Cases:
    """Starts in time order, each a run's index and a time, and the leads at which each is scored.

    Attributes:
        due: (start, lead): whether the truth is at hand.
        truth_times: The times whose states may be read, rising.
        available: The starts that there were to choose from.
    """

    runs: np.ndarray
    times: np.ndarray
    leads: np.ndarray
    due: np.ndarray
    truth_times: np.ndarray
    available: int

    @classmethod
    def choose(cls, runs: int, times: np.ndarray, leads: np.ndarray, truth_times: np.ndarray, most: int) -> "Cases":
        """An even spread of `most` starts from each run at `times`, and one more for any lead that would have none."""
        due = np.isin(times[:, None] + leads, truth_times)
        times, due = times[due.any(1)], due[due.any(1)]
        chosen = spread_evenly(len(times) * runs, most)
        chosen = np.union1d(chosen, runs * due.argmax(0)[~due[chosen // runs].any(0)])
        return cls(chosen % runs, times[chosen // runs], leads, due[chosen // runs], truth_times, len(times) * runs)

    def __len__(self) -> int:
        return len(self.times)

    def only(self, starts: np.ndarray | range) -> "Cases":
        return replace(self, runs=self.runs[starts], times=self.times[starts], due=self.due[starts])

    def times_read(self) -> np.ndarray:
        """The initial times, and the times that verify them."""
        return np.union1d(self.times, (self.times[:, None] + self.leads)[self.due])

    def groups(self, starts: range, size: int) -> Iterator[list[int]]:
        """`starts` in groups of up to `size` that share their leads, and so can be solved together."""
        for _, alike in groupby(starts, lambda start: self.due[start].tobytes()):
            rows = list(alike)
            yield from (rows[first : first + size] for first in range(0, len(rows), size))


def model_cases(
    model: Model, data: xr.Dataset, leads: Leads | None, period: str, start: Time | None, end: Time | None, most: int
) -> Cases:
    """The starts of a model's `period`, or from `start` to `end`."""
    times, split = np.sort(times_of(data)), model.split
    usual = np.append(USUAL_LEADS, model.interval)
    if period == "validation":
        first, last = split.valid_from, split.test_from - np.timedelta64(1, "s")
        if not len(times := times[times <= last]):
            raise ValueError(f"The data hold no time before {show_time(split.test_from)}, where validation ends.")
    elif not (seen := seen_in_training(model, data, times)).any() and "trajectory" in data.dims:
        first, last = times[0], times[-1]  # Another simulation: its dates are nominal, and all of it is new.
        if start is None and end is None and _is_set_of_forecasts(times):
            last, usual = first, times[1:] - first
    else:
        first, last = split.test_from, times[-1]
        if seen.any() and not seen[-1]:  # A model that training went on from may have seen later weather.
            first = max(first, times[np.flatnonzero(seen)[-1]] + np.timedelta64(1, "s"))
    whose = f", where the model's {period} period starts," if start is None else ""
    initial_times = within(times, first if start is None else start, last if end is None else end, "The data", whose)
    if not model.dynamics.continuous:
        usual = np.append(usual[usual % model.interval == 0 * HOUR], model.interval)
    lead_times = verifiable_leads(leads, usual, initial_times, times)
    return Cases.choose(data.sizes.get("trajectory", 1), initial_times, lead_times, times, most)


def _is_set_of_forecasts(times: np.ndarray) -> bool:
    """Whether times such as 0, 1, 3, 6, 12 and 24 h are the leads of one start: their steps mostly differ."""
    return 2 * len(np.unique(np.diff(times))) > len(times)


def seen_in_training(model: Model, data: xr.Dataset, times: np.ndarray) -> np.ndarray:
    """Which of `times` of `data` the model was trained or validated on."""
    return overlap(model.seen, data, model.layout, times) if model.seen else times < model.split.test_from


def within(times: np.ndarray, start: Time, end: Time, what: str, whose: str = "") -> np.ndarray:
    first, last = parse_time(start, "start"), parse_time(end, "end")
    if not len(chosen := times[(first <= times) & (times <= last)]):
        raise ValueError(
            f"{what} run from {show_span(times)}, with no time from {show_time(first)}{whose} to {show_time(last)}. "
            "Choose another start or end."
        )
    return chosen


def verifiable_leads(
    leads: Leads | None, usual: np.ndarray, initial_times: np.ndarray, truth_times: np.ndarray
) -> np.ndarray:
    """`leads`, each of which the data must verify, or else those of `usual` that they do."""
    wanted = parse_leads(usual if leads is None else leads)
    if wanted[0] == 0 * HOUR:
        raise ValueError("A lead of zero is the initial state, and has no score. Leave it out.")
    found = np.array([np.isin(initial_times + lead, truth_times).any() for lead in wanted])
    if not (found.any() if leads is None else found.all()):
        raise ValueError(
            f"A lead of {show_duration(wanted[~found][0])} cannot be scored: the data hold no state that long after "
            f"any initial time from {show_span(initial_times)}, up to {show_time(truth_times[-1])}."
        )
    return wanted[found]
