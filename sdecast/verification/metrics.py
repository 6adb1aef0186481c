"""The formulas of the scores. Each forecast gives area means that add up; roots and ratios are taken last."""

import numpy as np
import torch
from torch import Tensor

METRICS = {"rmse": "RMSE", "crps": "CRPS", "spread_skill": "spread/skill", "bias": "bias", "acc": "ACC"}
CONVENTIONS = {
    "fair": {metric: metric for metric in METRICS},
    "andrae": {name: f"andrae_{name}" if name in ("rmse", "crps", "spread_skill") else name for name in METRICS},
}
"""For each convention, the name under which a result holds each metric."""


def fair_crps(members: Tensor, truth: Tensor) -> Tensor:
    """The unbiased CRPS at each point, with the members on axis 0. For one member it is the absolute error."""
    errors = members - truth
    return errors.abs().mean(0) - _half_mean_distance(errors.sort(0).values)


def _half_mean_distance(rising: Tensor) -> Tensor:
    """Half the mean of |x_i - x_j| over distinct members, from the members in rising order."""
    count = len(rising)
    ranks = torch.arange(1 - count, count, 2).to(rising)
    return torch.tensordot(ranks, rising, 1) / max(1, count * (count - 1))


def gaussian_crps(mean: Tensor, std: Tensor, truth: Tensor) -> Tensor:
    """The CRPS of a normal distribution at each point (Gneiting et al. 2005)."""
    z = (truth - mean) / std
    crps = std * (z * torch.erf(z / 2**0.5) + (2 / np.pi) ** 0.5 * torch.exp(-z * z / 2) - np.pi**-0.5)
    return torch.where(std > 0, crps, (truth - mean).abs())


def area_mean(fields: Tensor, weights: Tensor) -> np.ndarray:
    """The mean over the last two axes, for `weights` of mean 1. Cells of weight 0 may hold anything."""
    return torch.where(weights > 0, fields * weights, 0).mean((-2, -1)).cpu().numpy()


def ensemble_terms(members: Tensor, truth: Tensor, weights: Tensor) -> np.ndarray:
    """Area means, (5, channel), for members shaped (member, channel, y, x).

    The terms are the squared error, the fair CRPS, the variance, the error, and the CRPS whose pair term divides by
    M^2. The variance is unbiased and inflated by (M + 1) / M, so that a calibrated ensemble has spread/skill 1.
    """
    count = len(members)
    # NumPy's vectorised sort is several times as fast as torch's on a CPU.
    rising = torch.from_numpy(np.sort(members.numpy(), 0)) if members.is_cpu else members.sort(0).values
    errors = rising.double() - truth
    error, absolute, pairs = errors.mean(0), errors.abs().mean(0), _half_mean_distance(errors)
    variance = errors.sub_(error).square_().sum(0) * (count + 1) / (count * max(1, count - 1))
    crps, biased_crps = absolute - pairs, absolute - pairs * (count - 1) / count
    return area_mean(torch.stack([error.square(), crps, variance, error, biased_crps]), weights)


def gaussian_terms(mean: Tensor, std: Tensor, truth: Tensor, weights: Tensor) -> np.ndarray:
    """The same terms for a normal distribution at each point."""
    mean, std = mean.double(), std.double()
    crps = gaussian_crps(mean, std, truth)
    return area_mean(torch.stack([(mean - truth).square(), crps, std.square(), mean - truth, crps]), weights)


def with_roots(terms: np.ndarray) -> np.ndarray:
    """One start's terms, followed by its own RMSE and spread/skill, which Andrae et al. average over starts."""
    scores = finalise(terms)
    return np.concatenate([terms, np.stack([scores["rmse"], scores["spread_skill"]], -2)], -2)


def finalise(mean_terms: np.ndarray) -> dict[str, np.ndarray]:
    """RMSE, CRPS, spread/skill and bias, from terms shaped (..., term, channel) that are averaged over starts."""
    squared_error, crps, variance, error, *_ = np.moveaxis(mean_terms, -2, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        spread_skill = np.sqrt(variance / squared_error)
    return {"rmse": np.sqrt(squared_error), "crps": crps, "spread_skill": spread_skill, "bias": error}


def in_both_conventions(mean_terms: np.ndarray) -> dict[str, np.ndarray]:
    """Those scores in both CONVENTIONS, from the results of `with_roots`, averaged over starts."""
    *_, crps, rmse, spread_skill = np.moveaxis(mean_terms, -2, 0)
    return finalise(mean_terms) | {"andrae_rmse": rmse, "andrae_crps": crps, "andrae_spread_skill": spread_skill}


def anomaly_terms(forecast: Tensor, truth: Tensor, usual: Tensor, weights: Tensor) -> np.ndarray:
    """Area means, (3, channel), of the product and the squares of two fields' departures from the `usual` one."""
    ours, theirs = forecast.double() - usual, truth.double() - usual
    return area_mean(torch.stack([ours * theirs, ours.square(), theirs.square()]), weights)


def anomaly_correlation(mean_terms: np.ndarray) -> dict[str, np.ndarray]:
    """The uncentred anomaly correlation. It is NaN for a forecast that has no anomaly."""
    product, forecast_square, truth_square = np.moveaxis(mean_terms, -2, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return {"acc": product / np.sqrt(forecast_square * truth_square)}


def brier_terms(chance: Tensor, happened: Tensor, weights: Tensor, members: int = 1) -> np.ndarray:
    """Area means, (2, event), of the Brier score and of its fair form (Ferro 2014).

    Where `chance` is the share of so many `members`, the fair form takes out the part that is due to their number.
    """
    brier = (chance - happened.double()).square()
    sampling = chance * (1 - chance) / (members - 1) if members > 1 else 0
    return area_mean(torch.stack([brier, brier - sampling]), weights)


def brier_scores(mean_terms: np.ndarray) -> dict[str, np.ndarray]:
    brier, fair = np.moveaxis(mean_terms, -2, 0)
    return {"brier": brier, "fair_brier": fair}


def rank_shares(members: Tensor, truth: Tensor, weights: Tensor) -> np.ndarray:
    """The share of the area where the truth lies above 0, 1, ..., M members, shaped (M + 1, channel).

    Where it ties with members, the cell is divided evenly among the ranks that it could take.
    """
    below, ties = (members < truth).sum(0), (members == truth).sum(0)
    share = (weights.double() / (ties + 1) / truth[0].numel()).flatten(1)
    steps = share.new_zeros(len(truth), len(members) + 2)
    steps.scatter_add_(1, below.flatten(1), share).scatter_add_(1, (below + ties + 1).flatten(1), -share)
    return steps.cumsum(1)[:, :-1].clamp(min=0).T.cpu().numpy()
