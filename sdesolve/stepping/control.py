"""Step size control by step doubling: one step is compared with two half steps on the same path."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass
class Controller:
    """Works on one step size or on an array of them. `order` is the scheme's strong order."""

    rtol: float
    atol: float
    dt_min: float
    order: float
    _warned: bool = False

    def errors(self, start: Tensor, coarse: Tensor, fine: Tensor) -> np.ndarray:
        """Each member's root mean square error, in tolerances. A member that is already lost holds nobody back."""
        coarse, fine = (x.detach().reshape(len(x), -1) for x in (coarse, fine))
        ratio = (coarse - fine) / torch.maximum(coarse.abs(), fine.abs()).mul_(self.rtol).add_(self.atol)
        errors = torch.linalg.vector_norm(ratio, dim=1).cpu().numpy() / ratio.shape[1] ** 0.5
        if not np.isfinite(errors).all():
            alive = start.isfinite().reshape(len(start), -1).all(1).cpu().numpy()
            errors = np.where(alive, np.nan_to_num(errors, nan=1e30, posinf=1e30), 0)
        return errors

    def judge(self, error: np.ndarray, taken: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether a step is accepted, and the next size. `taken` is less than `wanted` where an output cut it short."""
        good, smallest = error <= 1, np.minimum(taken, wanted) <= self.dt_min
        if not self._warned and (smallest & ~good).any():
            self._warned = True
            warnings.warn(f"The step fell to dt_min={self.dt_min}, and the tolerances are not met there.", stacklevel=1)
        factor = np.minimum(np.maximum(0.8 * np.maximum(error, 1e-10) ** (-1 / (self.order + 0.5)), 0.2), 2.0)
        following = np.where(good & (taken < wanted / 2), np.maximum(wanted, taken * factor), taken * factor)
        return good | smallest, np.maximum(following, self.dt_min)


def step_end(t: np.ndarray, dt: np.ndarray, first: np.ndarray, span: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """About t + dt, but at most `limit`, and rounded down to a point that lies shallow in the Brownian tree."""
    unit = span * 2.0 ** np.floor(np.log2(dt / span / 4))
    return np.where(t + dt >= limit, limit, first + np.floor((t + dt - first) / unit) * unit)
