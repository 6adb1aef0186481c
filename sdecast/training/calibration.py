"""Fitting the noise to the validation period, whose errors are larger than those that training saw."""

import numpy as np
import torch

from ..nets.dynamics import Dynamics
from ..nets.stepping import Stepping
from .validation import Validation

PROBE = 0.3  # the change of each setting from which its effect is measured
RESTRAINT = (1e-3, 3e-3)  # penalties on the squares of inflation and tilt, against that of log spread/skill
LARGEST_MOVE = 1.5
ROUNDS = 2


def calibrate(dynamics: Dynamics, stepping: Stepping, validate: Validation) -> np.ndarray:
    """Bring spread/skill towards 1 at all leads by Gauss-Newton steps, and return it as (lead, channel).

    Each channel has two settings: the noise's size, and its tilt towards long waves, which grow for longer.
    """
    noise = dynamics.noise
    buffers = [noise.inflation] if noise.spectrum is None else [noise.inflation, noise.tilt]

    def misses(settings: np.ndarray) -> np.ndarray:
        for buffer, values in zip(buffers, settings, strict=True):
            buffer.copy_(torch.from_numpy(values))
        with np.errstate(divide="ignore"):
            return np.log(validate(stepping)["spread_skill"])

    settings = np.stack([buffer.cpu().double().numpy() for buffer in buffers])
    best, probes = misses(settings), PROBE * np.eye(len(buffers))[..., None]
    slopes = np.stack([(misses(settings + probe) - best) / PROBE for probe in probes])  # (setting, lead, channel)
    if np.isfinite(slopes).all():
        normal = np.einsum("slc,tlc->cst", slopes, slopes) / len(best) + np.diag(RESTRAINT[: len(buffers)])
        for _ in range(ROUNDS):
            pull = np.einsum("slc,lc->cs", slopes, best)[..., None] / len(best)
            trial = settings - np.linalg.solve(normal, pull)[..., 0].T.clip(-LARGEST_MOVE, LARGEST_MOVE)
            if not np.square(result := misses(trial)).sum() < np.square(best).sum():
                break
            settings, best = trial, result
    for buffer, values in zip(buffers, settings, strict=True):
        buffer.copy_(torch.from_numpy(values))
    return np.exp(best)
