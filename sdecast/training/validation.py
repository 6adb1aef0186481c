"""Scoring a model while it trains, by real forecasts over one interval of the validation period."""

import numpy as np
import torch

from ..data.series import Series, spread_evenly
from ..forecasting.ensemble import Start, run_ensembles
from ..model import Model
from ..verification.scores import ensemble_terms, finalise

PAIRS, MEMBERS = 12, 2  # The fair CRPS is unbiased from two members on.


class Validation:
    """The same pairs and the same noise each time, so that scores differ only because the model does."""

    def __init__(self, model: Model, series: Series):
        pairs = series.pairs(model.interval, "validation")
        pairs = pairs[spread_evenly(len(pairs), PAIRS)]
        self.model = model
        self.starts = [Start(series.values[run, None, index], series.times[index], str(run)) for run, index in pairs]
        self.truths = torch.from_numpy(series.values[pairs[:, 0], pairs[:, 1] + 1])

    def __call__(self) -> tuple[float, dict[str, float]]:
        """The CRPS over the typical change, averaged over channels, and each channel's CRPS in its own unit."""
        model, leads = self.model, np.array([self.model.interval])
        forecasts = torch.from_numpy(run_ensembles(model.dynamics, self.starts, leads, MEMBERS, 0, model.stepping))
        weights = torch.from_numpy(model.layout.grid.weights())
        terms = [ensemble_terms(each[:, 0], truth, weights) for each, truth in zip(forecasts, self.truths, strict=True)]
        crps = finalise(np.mean(terms, 0))["crps"]
        scale = model.dynamics.normaliser.scale.flatten().cpu().numpy()
        return float((crps / scale).mean()), dict(zip(model.layout.channels, crps.tolist(), strict=True))
