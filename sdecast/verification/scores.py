"""Ensemble scores. Each forecast gives area means that add up; roots and ratios are taken once, at the end."""

import numpy as np
import torch
from torch import Tensor

METRICS = {"rmse": "RMSE", "crps": "CRPS", "spread_skill": "spread/skill"}


def fair_crps(members: Tensor, truth: Tensor) -> Tensor:
    """The unbiased CRPS at each point, with the members on axis 0. For one member it is the absolute error."""
    errors, count = members - truth, len(members)
    ranks = torch.arange(1 - count, count, 2).to(errors)
    pairs = torch.tensordot(ranks, errors.sort(0).values, 1) / max(1, count * (count - 1))
    return errors.abs().mean(0) - pairs


def gaussian_crps(mean: Tensor, std: Tensor, truth: Tensor) -> Tensor:
    """The CRPS of a normal distribution at each point (Gneiting et al. 2005)."""
    z = (truth - mean) / std
    crps = std * (z * torch.erf(z / 2**0.5) + (2 / np.pi) ** 0.5 * torch.exp(-z * z / 2) - np.pi**-0.5)
    return torch.where(std > 0, crps, (truth - mean).abs())


def ensemble_terms(members: Tensor, truth: Tensor, weights: Tensor) -> np.ndarray:
    """Area means of squared error, CRPS and variance, (3, channel), for members shaped (member, channel, y, x).

    The variance is unbiased and inflated by (M + 1) / M, so that a calibrated ensemble has spread/skill 1.
    """
    members, count = members.double(), len(members)
    variance = members.var(0) * (count + 1) / count if count > 1 else torch.zeros_like(members[0])
    return _area_means(members.mean(0) - truth, fair_crps(members, truth), variance, weights)


def gaussian_terms(mean: Tensor, std: Tensor, truth: Tensor, weights: Tensor) -> np.ndarray:
    """The same terms for a normal distribution at each point."""
    mean, std = mean.double(), std.double()
    return _area_means(mean - truth, gaussian_crps(mean, std, truth), std.square(), weights)


def _area_means(error: Tensor, crps: Tensor, variance: Tensor, weights: Tensor) -> np.ndarray:
    return (torch.stack([error.square(), crps, variance]) * weights).mean((-2, -1)).numpy()


def finalise(mean_terms: np.ndarray) -> dict[str, np.ndarray]:
    """The scores named in METRICS, from terms shaped (..., 3, channel) that are averaged over forecasts."""
    squared_error, crps, variance = np.moveaxis(mean_terms, -2, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return dict(zip(METRICS, (np.sqrt(squared_error), crps, np.sqrt(variance / squared_error)), strict=True))
