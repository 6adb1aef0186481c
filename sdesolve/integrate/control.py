"""Step size control by step doubling: one step is compared with two half steps on the same path."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Floats: TypeAlias = Any
"""One NumPy number, or one for each member."""


@dataclass
class Controller:
    """Works on one step size or on an array of them. `order` is the scheme's strong order."""

    rtol: float
    atol: float
    dt_min: float
    order: float
    _warned: bool = False

    def errors(self, start: Tensor, coarse: Tensor, fine: Tensor) -> np.ndarray:
        """The root mean square error, in tolerances, of each step and member: (steps, members).

        `coarse` and `fine` stack consecutive steps from `start`. A member that is lost already holds nobody back.
        """
        coarse, fine = (x.detach().unsqueeze(-1).flatten(2) for x in (coarse, fine))
        ratio = (coarse - fine).abs().div_(fine.abs().mul_(self.rtol).add_(self.atol)).square_()
        errors = np.sqrt((ratio @ ratio.new_ones(ratio.shape[2])).cpu().numpy() / max(ratio.shape[2], 1))
        if not np.isfinite(errors).all():
            alive = torch.cat([start.reshape(fine[:1].shape), fine[:-1]]).isfinite().all(2).cpu().numpy()
            errors = np.where(alive, np.nan_to_num(errors, nan=1e30, posinf=1e30), 0)
        return errors

    def accepts(self, error: Floats, dt: Floats) -> Any:
        good, smallest = error <= 1, dt <= self.dt_min
        if not self._warned and (smallest & ~good).any():
            self._warned = True
            warnings.warn(f"The step fell to dt_min={self.dt_min}, and the tolerances are not met there.", stacklevel=1)
        return good | smallest

    def resized(self, error: Floats, taken: Floats, wanted: Floats) -> Floats:
        """The next step size. `taken` is much less than `wanted` where an output cut the step short."""
        factor = np.minimum(np.maximum(0.9 * np.maximum(error, 1e-10) ** (-1 / (self.order + 0.5)), 0.2), 4.0)
        kept = (error <= 1) & (taken < wanted / 2)
        return np.maximum(np.maximum(taken * factor, wanted * kept), self.dt_min)


def step_end(t: Floats, dt: Floats, first: Floats, span: Floats, limit: Floats) -> Floats:
    """About t + dt, but at most `limit`, and rounded down to a point that lies shallow in the Brownian tree."""
    unit = span * 2.0 ** np.floor(np.log2(dt / span / 4))
    return np.where(t + dt >= limit, limit, np.minimum(first + np.floor((t + dt - first) / unit) * unit, limit))
