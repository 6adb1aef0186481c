"""Scoring a model while it trains, by real forecasts in the validation period."""

import numpy as np
import torch

from ..config.stepping import Stepping
from ..data.axes import spread_evenly
from ..data.series import Series
from ..forecasting.ensemble import batch_size
from ..model.model import Model
from ..storage import ranks
from ..verification.metrics import ensemble_terms, finalise
from .losses import MEMBERS
from .stages import longest_windows


class Validation:
    """The same starts and the same noise each time, so that scores differ only because the model does.

    It scores at 1, 2, 4, ... intervals, and at the longest lead up to `horizon` intervals that the period allows.
    """

    def __init__(self, model: Model, series: Series, starts: int, horizon: int):
        horizon, windows = longest_windows(series, model.interval, horizon, "validation")
        self.model, self.series = model, series
        self.windows = windows[spread_evenly(len(windows), starts)]
        self.intervals = np.union1d(2 ** np.arange(horizon.bit_length()), horizon)

    def size(self) -> int:
        """The intervals that it forecasts, over all starts."""
        return len(self.windows) * int(self.intervals[-1])

    @torch.no_grad()
    def __call__(self, stepping: Stepping, leads: int | None = None, tree: bool = False) -> dict[str, np.ndarray]:
        """Each score at the first `leads` leads, (lead, channel), in physical units. They are NaN after divergence."""
        dynamics, intervals = self.model.dynamics, self.intervals[:leads]
        weights, mine = torch.from_numpy(self.model.layout.grid.weights()), ranks.share(len(self.windows))
        size, terms = max(1, batch_size(dynamics.device, self.model.layout.shape) // MEMBERS), []
        for first in range(0, len(mine), size):
            rows = mine[first : first + size]
            fields = torch.from_numpy(self.series.take(self.windows[rows], int(intervals[-1])))
            times = self.series.times[self.windows[rows, 1]]
            z, clock = dynamics.started(fields[:, 0].repeat_interleave(MEMBERS, 0), times.repeat(MEMBERS))
            seeds = range(MEMBERS * rows.start, MEMBERS * rows.stop)
            states = dynamics.solve(z, clock, intervals * dynamics.interval_hours, list(seeds), stepping, tree)
            forecasts = [dynamics.normaliser.decode(state).cpu().unflatten(0, (-1, MEMBERS)) for state in states]
            terms += [
                [ensemble_terms(ahead[row], truth[n], weights) for ahead, n in zip(forecasts, intervals, strict=True)]
                for row, truth in enumerate(fields)
            ]
        with np.errstate(invalid="ignore", over="ignore"):
            return finalise(np.mean([start for part in ranks.gathered(terms) for start in part], 0))


def overall(scores: dict[str, np.ndarray]) -> float:
    """One number in which a gain of 1% counts the same at every lead and in every channel. Lower is better."""
    crps = scores["crps"]
    return float(np.log(crps + 1e-3 * scores["rmse"]).mean()) if np.isfinite(crps).all() else np.inf
