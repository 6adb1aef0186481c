"""Fitting the guide of `Given`: a ridge regression of the state on its boundary, and on the time of day and year."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..data.axes import spread_evenly
from ..data.series import BLOCK, Series
from ..nets.forecaster import Forecaster
from ..nets.given import CYCLES, PATTERNS

MOST_STATES = 1500
FOLDS = 5  # of the period, end to end. Neighbouring states are too alike to test each other.
PENALTIES = 10.0 ** np.arange(-4, 1.1, 0.5)  # against the variance of a boundary cell


@torch.no_grad()
def fit_guide(dynamics: Forecaster, series: Series) -> None:
    """Set the patterns and the maps. Each channel gets the penalty that predicts its held-out folds best."""
    given = dynamics.given
    by_time = np.argwhere(np.ones((len(series.times), series.runs), bool))[:, ::-1]
    windows = by_time[spread_evenly(len(by_time), MOST_STATES)]
    on_boundary = torch.cat([given.on_boundary(block) for block in _anomalies(dynamics, series, windows)])

    # The patterns are the boundary's principal components, with all channels brought to one size.
    sizes = given.on_boundary(dynamics.normaliser.anomaly_size().expand(dynamics.layout.shape))
    components = torch.linalg.svd(on_boundary / sizes, full_matrices=False).Vh[:PATTERNS]
    given.patterns[:, : len(components)] = components.T / (sizes[:, None] * len(sizes) ** 0.5)
    predictors = given.predictors(on_boundary, dynamics.conditioning.clock(series.times[windows[:, 1]])).double()

    grams, moments = [], []
    for fold in np.array_split(np.arange(len(windows)), min(FOLDS, len(windows))):
        moment, done = torch.zeros(given.maps.shape, dtype=torch.float64), int(fold[0])
        for block in _anomalies(dynamics, series, windows[fold]):
            moment += torch.tensordot(predictors[done : done + len(block)].T, block.double(), 1)
            done += len(block)
        grams.append(predictors[fold].T @ predictors[fold])
        moments.append(moment)
    gram, moment = torch.stack(grams).sum(0), torch.stack(moments).sum(0)

    weights = torch.from_numpy(dynamics.blueprint.weights())
    errors = torch.zeros(len(PENALTIES), len(weights), dtype=torch.float64)
    for index, penalty in enumerate(PENALTIES):
        for held_gram, held_moment in zip(grams, moments, strict=True):
            maps = _ridge(gram - held_gram, moment - held_moment, penalty)
            # |X w - y|^2 = w' X'X w - 2 w' X'y + a constant
            squares = maps * (torch.tensordot(held_gram, maps, 1) - 2 * held_moment)
            errors[index] += (squares.sum(0) * weights).mean((-2, -1))
    for channel, index in enumerate(errors.argmin(0).tolist()):
        given.maps[:, channel] = _ridge(gram, moment[:, channel], PENALTIES[index])


def _anomalies(dynamics: Forecaster, series: Series, windows: np.ndarray) -> Iterator[Tensor]:
    normaliser, count = dynamics.normaliser, max(1, BLOCK // (4 * dynamics.normaliser.climate_mean.numel()))
    for first in range(0, len(windows), count):
        fields = torch.from_numpy(series.take(windows[first : first + count], 0)[:, 0])
        yield normaliser.encode(fields) - normaliser.usual()


def _ridge(gram: Tensor, moment: Tensor, penalty: float) -> Tensor:
    """The maps from X'X and X'y. A cycle is trusted as far as the states go round it, whatever the penalty."""
    count = gram[0, 0]
    penalties = torch.full((len(gram),), penalty, dtype=torch.float64)
    penalties[: 1 + CYCLES] = 0.02
    return torch.tensordot(torch.linalg.inv(gram + count * penalties.diag()), moment, 1)
