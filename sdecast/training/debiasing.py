"""Giving the forecasts of warped channels the mean and the distribution of the data, at every lead.

A score that is a little too high or too widely spread decodes to far too much rain. No loss on single forecasts
sees that clearly, so it is measured on many, and taken out by a gain and a shift of the scores.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ..config.stepping import Stepping
from ..data.axes import spread_evenly
from ..forecasting.ensemble import batch_size
from ..nets.bounds import CORRECTED_LEADS, Warp
from ..nets.forecaster import Forecaster
from ..storage import ranks
from .period import Period
from .stages import longest_windows

# For each start of a validation: the forecasts to make, and the first and last lead that they serve, in intervals.
FORECASTS = (32, 1, 2), (6, 3, 12)
VALUES = 200_000  # of one channel, in each set of forecasts at one lead
LARGEST_GAIN, LARGEST_SHIFT = 2.0, 2.0


class Debiasing:
    """It forecasts from all over the training period, since one season's rain says little about the year's."""

    def __init__(self, dynamics: Forecaster, period: Period, starts: int):
        self.dynamics, self.period = dynamics, period
        self.sets: list[tuple[np.ndarray, range]] = []
        for count, first, last in FORECASTS if dynamics.normaliser.warps else ():
            last, windows = longest_windows(period.states, dynamics.blueprint.interval, last, "training")
            if last >= first:
                self.sets.append((windows[spread_evenly(len(windows), count * starts)], range(first, last + 1)))

    def size(self) -> int:
        """The intervals that it forecasts, over all members."""
        return sum(len(windows) * leads[-1] for windows, leads in self.sets)

    @torch.no_grad()
    def run(self, stepping: Stepping) -> None:
        pooled: dict[tuple[str, int], list[np.ndarray]] = defaultdict(list)
        for windows, leads in self.sets:
            for part in ranks.gathered(self._values(windows, leads, stepping)):
                for key, values in part.items():
                    pooled[key] += values
        for name, knot in sorted(pooled):
            scores, truth = torch.from_numpy(np.concatenate(pooled[name, knot], 1))
            warp = self.dynamics.normaliser.warp(int(name))
            if scores.isfinite().all():
                warp.correction[knot:] = torch.tensor(_correction(warp, scores, truth))

    def _values(self, windows: np.ndarray, leads: range, stepping: Stepping) -> dict[tuple[str, int], list[np.ndarray]]:
        """For each channel and corrected lead, this process's forecast scores and true values, each (2, value)."""
        dynamics, normaliser = self.dynamics, self.dynamics.normaliser
        weights, random = dynamics.blueprint.weights(), np.random.default_rng(0)
        cells = {}
        for name in normaliser.warps:  # drawn by their area
            chances = weights[int(name)].ravel()
            cells[name] = random.choice(len(chances), max(1, VALUES // len(windows)), p=chances / chances.sum())

        found, mine = defaultdict(list), ranks.share(len(windows))
        size, hours = batch_size(dynamics), dynamics.interval_hours * np.array(leads)
        for first in range(0, len(mine), size):
            rows = mine[first : first + size]
            sample = self.period.take(windows[rows], leads[-1], dynamics.blueprint.lags)
            z0, context = dynamics.started(sample.fields[:, 0], sample.times, sample.given, past=sample.past)
            for lead, z in zip(leads, dynamics.solve(z0, context, hours, list(rows), stepping), strict=True):
                knot = int(np.abs(np.array(CORRECTED_LEADS) - lead).argmin())
                both = torch.stack([normaliser.unscaled(z).cpu(), sample.fields[:, lead]]).flatten(-2).numpy()
                for name, chosen in cells.items():
                    found[name, knot].append(both[:, :, int(name), chosen].reshape(2, -1))
        return dict(found)


def _correction(warp: Warp, scores: Tensor, truth: Tensor) -> tuple[float, float]:
    """The gain that matches the quantiles between the bounds, and then the shift that matches the mean."""
    device, scores = warp.values.device, scores.sort().values
    truth = truth.clamp(warp.low, warp.high).sort().values
    inside = ((warp.low < truth) & (truth < warp.high)).nonzero()[:, 0]
    gain = 1.0
    if len(inside) > 100:
        ranks_inside = inside[np.linspace(0.02 * len(inside), 0.98 * len(inside), 25).astype(int)]
        ours, theirs = scores[ranks_inside], warp(truth[ranks_inside].to(device)).cpu()
        gain = (theirs.std() / ours.std()).nan_to_num(1).clamp(1 / LARGEST_GAIN, LARGEST_GAIN).item()
    low, high, target = -LARGEST_SHIFT, LARGEST_SHIFT, truth.double().mean().item()
    scaled = gain * scores.to(device)
    for _ in range(20):
        shift = (low + high) / 2
        if warp.inverse(scaled + shift).clamp(warp.low, warp.high).mean().item() < target:
            low = shift
        else:
            high = shift
    return gain, shift
