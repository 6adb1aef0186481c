"""Fitting the noise to the validation period, whose errors are larger than those that training saw."""

from collections.abc import Callable

import numpy as np
import torch

from ..config.stepping import Stepping
from ..nets.forecaster import Forecaster
from .validation import Validation

PROBE = 0.3  # the change of each setting from which its effect is measured
RESTRAINT = (1e-4, 1e-3, 3e-3)  # penalties on the square of each setting, against that of log spread/skill
LARGEST_MOVE = 1.5
ROUNDS = 4
SPECKLE = 0.2  # the weight of the short waves' log power, against that of log spread/skill
CLOSE = 0.03


def calibrate(
    dynamics: Forecaster,
    stepping: Stepping,
    short: Validation,
    long: Validation,
    out_of_time: Callable[[], bool] = lambda: False,
) -> np.ndarray | None:
    """Bring spread/skill towards 1 at all leads by Gauss-Newton steps, and return it as (lead, channel).

    The settings are those of `Noise`, for each channel. `long` gives the leads that `short` does not reach.
    Noise in short waves is the cheapest spread, so a model that was trained for its spectra is held to them here too.
    If time runs out before their effects are measured, they stay as they were, and the result is None.
    """
    buffers = list(dynamics.calibration().values())
    later = long.intervals > short.intervals[-1]
    spectral = bool(dynamics.blueprint.config.spectral_weight)

    def apply(settings: np.ndarray) -> None:
        for buffer, values in zip(buffers, settings, strict=True):
            buffer.copy_(torch.from_numpy(values).float())

    def misses(settings: np.ndarray) -> np.ndarray:
        apply(settings)
        scores = short(stepping)
        if later.any():
            scores = {name: np.concatenate([scores[name], rows[later]]) for name, rows in long(stepping).items()}
        with np.errstate(divide="ignore"):
            spread = np.log(scores["spread_skill"])
        return np.concatenate([spread, SPECKLE * scores["speckle"]]) if spectral else spread

    settings = np.stack([buffer.cpu().double().numpy() for buffer in buffers])
    measured = []
    for probe in 0, *PROBE * np.eye(len(buffers))[..., None]:
        if out_of_time():
            apply(settings)
            return None
        measured.append(misses(settings + probe))
    best = measured[0]
    slopes = (np.stack(measured[1:]) - best) / PROBE  # (setting, lead, channel)
    for _ in range(ROUNDS if np.isfinite(slopes).all() else 0):
        if np.abs(best).max() < CLOSE or out_of_time():
            break
        normal = np.einsum("slc,tlc->cst", slopes, slopes) / len(best) + np.diag(RESTRAINT[: len(buffers)])
        pull = np.einsum("slc,lc->cs", slopes, best)[..., None] / len(best)
        move = -np.linalg.solve(normal, pull)[..., 0].T
        move /= np.maximum(1, np.abs(move).max(0) / LARGEST_MOVE)
        if not np.isfinite(result := misses(settings + move)).all():
            break
        surprise = result - best - np.einsum("slc,sc->lc", slopes, move)  # Broyden's update of the slopes
        slopes += move[:, None] * surprise / (np.square(move).sum(0) + 1e-3)
        if np.square(result).sum() < np.square(best).sum():
            settings, best = settings + move, result
    apply(settings)
    return np.exp(best[: len(short.intervals) + later.sum()])
