"""The data of the training or the validation period: states, and the fields that drive them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..data.series import Series


@dataclass(frozen=True)
class Sample:
    """Windows of `fields` one interval apart, (window, time, channel, y, x), with what `Forecaster` takes as given."""

    fields: Tensor
    times: np.ndarray
    given: Tensor | None


@dataclass(frozen=True)
class Period:
    """`forcing` has the times and runs of `states`. With a `boundary`, the states are also their own boundary data."""

    states: Series
    forcing: Series | None = None
    boundary: bool = False

    def cut(self, time: np.datetime64) -> tuple["Period", "Period"]:
        """The part before `time`, and the rest."""
        forcing = (None, None) if self.forcing is None else self.forcing.cut(time)
        before, after = self.states.cut(time)
        return replace(self, states=before, forcing=forcing[0]), replace(self, states=after, forcing=forcing[1])

    def take(self, windows: np.ndarray, intervals: int) -> Sample:
        fields = torch.from_numpy(self.states.take(windows, intervals))
        given = [] if self.forcing is None else [torch.from_numpy(self.forcing.take(windows, intervals))]
        if self.boundary:
            given.append(fields)
        return Sample(fields, self.states.times[windows[:, 1]], torch.cat(given, 2) if given else None)
