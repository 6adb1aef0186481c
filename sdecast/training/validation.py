"""Scoring a model while it trains, by real forecasts in the validation period."""

import numpy as np
import torch

from ..config.stepping import Stepping
from ..data.axes import spread_evenly
from ..forecasting.ensemble import batch_size
from ..nets.forecaster import Forecaster
from ..storage import ranks
from ..verification.metrics import ensemble_terms, finalise
from .losses import MEMBERS
from .period import Period
from .stages import longest_windows

STARTS = 12


class Validation:
    """The same starts and the same noise each time, so that scores differ only because the model does.

    It scores at 1, 2, 4, ... intervals, and at the longest lead up to `horizon` intervals that the period allows.
    """

    def __init__(self, dynamics: Forecaster, period: Period, starts: int, horizon: int):
        horizon, windows = longest_windows(period.states, dynamics.blueprint.interval, horizon, "validation")
        self.dynamics, self.period = dynamics, period
        self.windows = windows[spread_evenly(len(windows), starts)]
        self.intervals = np.union1d(2 ** np.arange(horizon.bit_length()), horizon)

    def size(self) -> int:
        """The intervals that it forecasts, over all starts."""
        return len(self.windows) * int(self.intervals[-1])

    @torch.no_grad()
    def __call__(self, stepping: Stepping, leads: int | None = None, tree: bool = False) -> dict[str, np.ndarray]:
        """Each score at the first `leads` leads, (lead, channel), in physical units. They are NaN after divergence."""
        mine = ranks.share(len(self.windows))
        size = max(1, batch_size(self.dynamics.device, self.dynamics.layout.shape) // MEMBERS)
        terms = []
        for first in range(0, len(mine), size):
            terms += self._terms(mine[first : first + size], self.intervals[:leads], stepping, tree)
        with np.errstate(invalid="ignore", over="ignore"):
            return finalise(np.mean([start for part in ranks.gathered(terms) for start in part], 0))

    def _terms(self, rows: range, intervals: np.ndarray, stepping: Stepping, tree: bool) -> list[list[np.ndarray]]:
        """For each of these windows, the terms of its scores at each lead."""
        dynamics, sample = self.dynamics, self.period.take(self.windows[rows], int(intervals[-1]))
        of_member = np.arange(len(rows)).repeat(MEMBERS)
        z, context = dynamics.started(sample.fields[of_member, 0], sample.times[of_member], sample.given, of_member)
        seeds = list(range(MEMBERS * rows.start, MEMBERS * rows.stop))
        states = dynamics.solve(z, context, intervals * dynamics.interval_hours, seeds, stepping, tree)
        forecasts = [dynamics.normaliser.decode(state).cpu().unflatten(0, (-1, MEMBERS)) for state in states]
        weights = torch.from_numpy(dynamics.blueprint.weights())
        return [
            [ensemble_terms(ahead[row], truth[n], weights) for ahead, n in zip(forecasts, intervals, strict=True)]
            for row, truth in enumerate(dynamics.normaliser.filled(sample.fields))
        ]


def overall(scores: dict[str, np.ndarray]) -> float:
    """One number in which a gain of 1% counts the same at every lead and in every channel. Lower is better."""
    crps = scores["crps"]
    return float(np.log(crps + 1e-3 * scores["rmse"]).mean()) if np.isfinite(crps).all() else np.inf
