"""Which starts and leads are scored."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from ..config.times import Calendar, Duration, Time, show_duration
from ..data.axes import spread_evenly
from ..forecasting.schedule import parse_leads

Leads = Duration | Iterable[Duration]


@dataclass(frozen=True)
class Choice:
    """What the user asked to have scored: see `score`."""

    leads: Leads | None
    period: str
    start: Time | None
    end: Time | None
    most: int


@dataclass(frozen=True)
class Offer:
    """What could be scored.

    Attributes:
        runs: The number of trajectories.
        times: The initial times, rising.
        usual_leads: The leads to score if none is asked for.
        truth_times: The times whose states may be read, rising.
        has_forecast: For some leads, whether there is a forecast from each of `times`: (time, lead).
    """

    runs: int
    times: np.ndarray
    usual_leads: np.ndarray
    truth_times: np.ndarray
    has_forecast: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Cases:
    """Starts in time order, each a run's index and a time, and the leads at which each is scored.

    Attributes:
        due: (start, lead): whether the forecast and the truth are at hand.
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
    def choose(cls, offer: Offer, choice: Choice, calendar: Calendar) -> "Cases":
        """An even spread of the starts, and one more for any lead that would have none."""
        leads, due = _verifiable_leads(offer, choice.leads, calendar)
        times, due = offer.times[due.any(1)], due[due.any(1)]
        available = len(times) * offer.runs
        chosen = spread_evenly(available, choice.most)
        left_out = ~due[chosen // offer.runs].any(0)
        chosen = np.union1d(chosen, offer.runs * due.argmax(0)[left_out])
        rows, runs = np.divmod(chosen, offer.runs)
        return cls(runs, times[rows], leads, due[rows], offer.truth_times, available)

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


def within(
    times: np.ndarray, usual: tuple[np.datetime64, np.datetime64], choice: Choice, calendar: Calendar, what: str
) -> np.ndarray:
    """The `times` from the chosen start to the chosen end, which are by default the `usual` ones."""
    first = usual[0] if choice.start is None else calendar.parse(choice.start, "start")
    last = usual[1] if choice.end is None else calendar.parse(choice.end, "end")
    if not len(chosen := times[(first <= times) & (times <= last)]):
        whose = (
            f", where the model's {choice.period} period starts," if choice.start is None and first > times[0] else ""
        )
        raise ValueError(
            f"{what} run from {calendar.span(times)}, with no time from {calendar.show(first)}{whose} "
            f"to {calendar.show(last)}. Choose another start or end."
        )
    return chosen


def _verifiable_leads(offer: Offer, leads: Leads | None, calendar: Calendar) -> tuple[np.ndarray, np.ndarray]:
    """The leads to score, and where each is due. One that is due nowhere is refused, unless it is only usual."""
    wanted = np.unique(offer.usual_leads) if leads is None else parse_leads(leads, calendar)
    wanted = wanted.astype("m8[s]")
    if not wanted[0]:
        raise ValueError("A lead of zero is the initial state, and has no score. Leave it out.")
    has_truth = np.isin(offer.times[:, None] + wanted, offer.truth_times)
    due = has_truth & offer.has_forecast(wanted)
    found = due.any(0)
    if found.all() or (leads is None and found.any()):
        return wanted[found], due[:, found]
    lead, starts = show_duration(wanted[found.argmin()]), calendar.span(offer.times)
    if has_truth[:, found.argmin()].any():
        raise ValueError(
            f"The forecasts from {starts} have no lead of {lead} that the data verify. "
            f"Their leads are {_listed(offer.usual_leads)}."
        )
    in_months = " Give the leads of monthly data in months, as in 3mo." if calendar.monthly else ""
    raise ValueError(
        f"A lead of {lead} cannot be scored: the data hold no state that long after any initial time from {starts}, "
        f"up to {calendar.show(offer.truth_times[-1])}.{in_months}"
    )


def _listed(leads: np.ndarray) -> str:
    leads = np.unique(leads)
    return ", ".join([*map(show_duration, leads[:12]), *(["..."] if len(leads) > 12 else [])])
