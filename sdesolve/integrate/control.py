"""Step size control by step doubling: one step is compared with two half steps on the same path."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

type Floats = Any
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
        ideal = 0.9 * np.maximum(error, 1e-10) ** (-1 / (self.order + 0.5))
        size = taken * np.clip(ideal, 0.2, 4.0)
        cut_short = (error <= 1) & (taken < wanted / 2)
        return np.maximum(np.where(cut_short, np.maximum(size, wanted), size), self.dt_min)


def resolution(first: Floats, last: Floats) -> Floats:
    """The shortest step that the Brownian tree and float64 resolve, in a solve between two times."""
    return 2.0**-36 * np.abs(last - first) + 64 * np.spacing(np.maximum(np.abs(first), np.abs(last)))


def landing(end: Floats, first: Floats, last: Floats, limit: Floats) -> Floats:
    """The end of a step, or `limit` if it lies beyond that or would leave only a sliver before it."""
    return np.where(end >= limit - resolution(first, last) / 2, limit, end)


def step_end(t: Floats, dt: Floats, first: Floats, last: Floats, limit: Floats) -> Floats:
    """About t + dt, but at most `limit`, and rounded down to a point that lies shallow in the Brownian tree."""
    span = last - first
    unit = span * 2.0 ** np.floor(np.log2(dt / span / 4))
    shallow = first + np.floor((t + dt - first) / unit) * unit
    return landing(np.where(t + dt >= limit, limit, shallow), first, last, limit)
