"""What scoring asks of forecasts, and a model's, which it makes as they are needed."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import xarray as xr
from torch import Tensor

from ..config.checks import check_count, check_seed
from ..config.stepping import Stepping
from ..config.times import HOUR, SECOND
from ..data.axes import times_of
from ..data.fingerprint import overlap
from ..data.layout import Layout
from ..data.regrid import regridded
from ..forecasting.ensemble import batch_size, check_steps
from ..model.model import Model
from .cases import Cases, Choice, Offer, within
from .climatology import Climatology
from .events import Events

USUAL_LEADS = np.array([1, 3, 6, 12, 24, 48, 72]) * HOUR
USUAL_INTERVALS = np.array([1, 2, 3, 6])  # for data that are coarser than those leads


class Forecasts(Protocol):
    """A model's forecasts, or stored ones.

    Attributes:
        data: The truth, on the grid of `layout`.
        layout: The channels that are scored. Its mask hides the cells that the forecasts or the truth lack.
        group_size: The most starts that `stream` takes at once.
        attrs: What the result says about them. It has `boundary_cells` and `boundary_source` if they had a boundary.
    """

    data: xr.Dataset
    layout: Layout
    members: int
    group_size: int
    attrs: dict[str, Any]

    def cases(self, choice: Choice) -> Cases: ...

    def overlap(self, cases: Cases) -> tuple[np.ndarray, np.ndarray]:
        """The times that scoring reads and the model was trained on, and those that it was validated on."""

    def climatology(self, events: Events) -> Climatology: ...

    def stream(self, runs: np.ndarray, times: np.ndarray, leads: np.ndarray) -> Iterator[Tensor]:
        """The ensembles of these starts at one lead after another: (start, member, channel, y, x)."""


class ModelForecasts:
    def __init__(self, model: Model, data: xr.Dataset, members: int, seed: int, stepping: Stepping):
        check_count("members", members, least=2)
        check_seed(seed)
        self.model, self.layout, self.data = model, model.layout, regridded(data, model.layout)
        self.members, self.seed, self.stepping = members, seed, stepping
        self.group_size = max(1, batch_size(model.dynamics) // members)
        self.attrs: dict[str, Any] = {
            "seed": seed,
            "method": stepping.method,
            "dt_hours": stepping.hours,
            "interval_hours": model.interval / HOUR,
        }
        if cells := model.config.boundary:
            source = "the data that verify the forecasts, which a real forecast would not know"
            self.attrs |= {"boundary_cells": cells, "boundary_source": source}

    def cases(self, choice: Choice) -> Cases:
        """The starts of the model's period, or those between the times chosen."""
        split, calendar = self.model.split, self.layout.calendar
        times, usual = np.sort(times_of(self.data, calendar)), self._usual_leads()
        if choice.period == "validation":
            first, last = split.valid_from, split.test_from - SECOND
            if not len(times := times[times <= last]):
                raise ValueError(
                    f"The data hold no time before {calendar.show(split.test_from)}, where validation ends."
                )
        elif not (seen := self._seen_in_training(times)).any() and "trajectory" in self.data.dims:
            first, last = times[0], times[-1]  # Another simulation: its dates are nominal, and all of it is new.
            if choice.start is None and choice.end is None and _is_set_of_forecasts(times):
                last, usual = first, times[1:] - first
        else:
            first, last = split.test_from, times[-1]
            if seen.any() and not seen[-1]:  # A model that training went on from may have seen later weather.
                first = max(first, times[np.flatnonzero(seen)[-1] + 1])
        if not self.model.dynamics.continuous:
            usual = np.append(usual[usual % self.model.interval == 0 * HOUR], self.model.interval)

        initial_times = within(times, (first, last), choice, calendar, "The data")

        def has_forecast(leads: np.ndarray) -> np.ndarray:
            return leads <= self.model.reach(self.data, initial_times, leads[-1])[:, None]

        offer = Offer(self.data.sizes.get("trajectory", 1), initial_times, usual, times, has_forecast)
        cases = Cases.choose(offer, choice, calendar)
        check_steps(cases.leads, self.stepping)
        return cases

    def overlap(self, cases: Cases) -> tuple[np.ndarray, np.ndarray]:
        times = cases.times_read()
        times = times[self._seen_in_training(times)]
        validated = (self.model.split.valid_from <= times) & (times < self.model.split.test_from)
        return times[~validated], times[validated]

    def climatology(self, events: Events) -> Climatology:
        return Climatology(self.data, self.layout, events, self.model.split.valid_from, self.model.climate())

    def stream(self, runs: np.ndarray, times: np.ndarray, leads: np.ndarray) -> Iterator[Tensor]:
        for fields in self.model.ensembles(self.data, runs, times, leads, self.members, self.seed, self.stepping):
            yield fields if fields.is_cuda else fields.cpu()  # Scores are sums in float64, which MPS lacks.

    def _usual_leads(self) -> np.ndarray:
        interval = self.model.interval.astype("m8[s]")
        return interval * USUAL_INTERVALS if interval > USUAL_LEADS[-1] else np.append(USUAL_LEADS, interval)

    def _seen_in_training(self, times: np.ndarray) -> np.ndarray:
        """Which of the data's `times` the model was trained or validated on."""
        model = self.model
        return overlap(model.seen, self.data, model.layout, times) if model.seen else times < model.split.test_from


def _is_set_of_forecasts(times: np.ndarray) -> bool:
    """Whether times such as 0, 1, 3, 6, 12 and 24 h are the leads of one start: their steps mostly differ."""
    return 2 * len(np.unique(np.diff(times))) > len(times)
