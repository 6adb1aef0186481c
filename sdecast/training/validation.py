"""Scoring a model while it trains, by real forecasts in the validation period."""

import numpy as np
import torch

from ..config.stepping import Stepping
from ..data.axes import spread_evenly
from ..forecasting.ensemble import batch_size
from ..nets.forecaster import Forecaster
from ..storage import ranks
from ..verification.metrics import ensemble_terms, finalise
from .losses import MEMBERS, short_waves
from .period import Period
from .stages import longest_windows

STARTS = 12
SPECTRAL_SHARE = 0.5  # At the default weight, twice the true power counts as 3.5% of CRPS.


class Validation:
    """The same starts and the same noise each time, so that scores differ only because the model does.

    It scores at 1, 2, 4, ... intervals, and at the longest lead up to `horizon` intervals that the period allows.
    If `warped`, it scores warped channels by their normal scores, which a few heavy showers cannot dominate.
    """

    def __init__(self, dynamics: Forecaster, period: Period, starts: int, horizon: int, warped: bool = False):
        horizon, windows = longest_windows(period.states, dynamics.blueprint.interval, horizon, "validation")
        self.dynamics, self.period, self.warped = dynamics, period, warped
        self.windows = windows[spread_evenly(len(windows), starts)]
        self.intervals = np.union1d(2 ** np.arange(horizon.bit_length()), horizon)

    def size(self) -> int:
        """The intervals that it forecasts, over all starts."""
        return len(self.windows) * int(self.intervals[-1])

    @torch.no_grad()
    def __call__(self, stepping: Stepping, leads: int | None = None, tree: bool = False) -> dict[str, np.ndarray]:
        """Each score at the first `leads` leads, (lead, channel), in physical units. They are NaN after divergence.

        "spectral_error" is the mean size of the logarithm of the members' power over the truth's, in short waves.
        "speckle" is that logarithm's mean over the shorter half of them.
        """
        mine = ranks.share(len(self.windows))
        size = max(1, batch_size(self.dynamics) // MEMBERS)
        parts = []
        for first in range(0, len(mine), size):
            parts.append(self._terms(mine[first : first + size], self.intervals[:leads], stepping, tree))
        terms, powers = zip(*(part for process in ranks.gathered(parts) for part in process), strict=True)
        with np.errstate(invalid="ignore", over="ignore"):
            ours, true = np.sum(powers, 0)
            excess = np.log(ours / true)
            shortest = excess[..., excess.shape[-1] // 2 :]
            spectral = {"spectral_error": np.abs(excess).mean(-1), "speckle": shortest.mean(-1)}
            return finalise(np.concatenate(terms).mean(0)) | spectral

    def _terms(self, rows: range, intervals: np.ndarray, stepping: Stepping, tree: bool) -> tuple[np.ndarray, ...]:
        """The terms of these windows' scores, (window, lead, ...), and their members' and their truths' total power."""
        dynamics, normaliser = self.dynamics, self.dynamics.normaliser
        sample = self.period.take(self.windows[rows], int(intervals[-1]), dynamics.blueprint.lags)
        of_member = np.arange(len(rows)).repeat(MEMBERS)
        fields, times = sample.fields[of_member, 0], sample.times[of_member]
        z, context = dynamics.started(fields, times, sample.given, of_member, sample.past)
        seeds = list(range(MEMBERS * rows.start, MEMBERS * rows.stop))
        hours = intervals * dynamics.interval_hours
        states = torch.stack(list(dynamics.solve(z, context, hours, seeds, stepping, tree)))
        forecasts, observed = normaliser.decode(states), normaliser.filled(sample.fields.to(dynamics.device))
        if self.warped:
            forecasts, observed = normaliser.warped(forecasts), normaliser.warped(observed)
        forecasts = forecasts.cpu().unflatten(1, (-1, MEMBERS))
        weights = torch.from_numpy(dynamics.blueprint.weights())
        terms = [
            [ensemble_terms(ahead[row], truth[n], weights) for ahead, n in zip(forecasts, intervals, strict=True)]
            for row, truth in enumerate(observed.cpu())
        ]
        truths = normaliser.encode(sample.fields[:, intervals.tolist()].to(dynamics.device))
        ours, true = (
            short_waves(normaliser.censored(z), weights.to(z), normaliser.periodic[1]) for z in (states, truths)
        )
        return np.array(terms), torch.stack([ours.sum(1) / MEMBERS, true.sum(0)]).cpu().double().numpy()


def overall(scores: dict[str, np.ndarray], spectral_weight: float | None = None) -> float:
    """One number in which a gain of 1% in CRPS counts the same at every lead and in every channel. Lower is better."""
    crps = scores["crps"]
    if not np.isfinite(crps).all():
        return np.inf
    score = np.log(crps + 1e-3 * scores["rmse"]).mean()
    if spectral_weight:
        score += SPECTRAL_SHARE * spectral_weight * scores["spectral_error"].mean()
    return float(score)
