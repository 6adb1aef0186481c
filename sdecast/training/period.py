"""The data of the training or the validation period: states, and the fields that drive them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..data.series import Series

NO_LAGS = np.array([], "m8[s]")


@dataclass(frozen=True)
class Sample:
    """Windows of `fields` one interval apart, (window, time, channel, y, x), with what `Forecaster` takes as given."""

    fields: Tensor
    times: np.ndarray
    given: Tensor | None
    past: Tensor | None = None


@dataclass(frozen=True)
class Period:
    """`forcing` has the times and runs of `states`. With a `boundary`, the states are also their own boundary data.

    `record` holds the states that a memory may look back to, which can lie before the period.
    """

    states: Series
    forcing: Series | None = None
    boundary: bool = False
    record: Series | None = None

    def cut(self, time: np.datetime64) -> tuple["Period", "Period"]:
        """The part before `time`, and the rest."""
        forcing = (None, None) if self.forcing is None else self.forcing.cut(time)
        before, after = self.states.cut(time)
        later = replace(self, states=after, forcing=forcing[1], record=self.states)
        return replace(self, states=before, forcing=forcing[0]), later

    def take(self, windows: np.ndarray, intervals: int, lags: np.ndarray = NO_LAGS) -> Sample:
        """The windows, and as their past the states so much earlier as `lags`."""
        fields = torch.from_numpy(self.states.take(windows, intervals))
        given = [] if self.forcing is None else [torch.from_numpy(self.forcing.take(windows, intervals))]
        if self.boundary:
            given.append(fields)
        times = self.states.times[windows[:, 1]]
        past = self._past(windows[:, 0], times[:, None] - lags) if len(lags) else None
        return Sample(fields, times, torch.cat(given, 2) if given else None, past)

    def _past(self, runs: np.ndarray, times: np.ndarray) -> Tensor:
        """Each run's states at its row of `times`, and NaN where there are none."""
        record = self.record or self.states
        indices = np.searchsorted(record.times, times)
        found = record.times[indices] == times
        past = np.full((*times.shape, *record.layout.shape), np.nan, np.float32)
        if found.any():
            past[found] = record.take(np.stack([runs[found.nonzero()[0]], indices[found]], 1), 0)[:, 0]
        return torch.from_numpy(past)
