"""Fitting the noise to the validation period, whose errors are larger than those that training saw."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ..config.stepping import Stepping
from ..nets.forecaster import Forecaster
from .losses import MEMBERS
from .validation import Validation

PROBE = 0.3  # the change of each setting from which its effect is measured
RESTRAINT = (2e-4, 2e-3, 6e-3)  # penalties on the square of each setting, against that of log spread/skill
LARGEST_MOVE = 1.5
ROUNDS = 4
SPECKLE = 0.3  # the weight of the short waves' log power, against that of log spread/skill
CLOSE = 0.03


@dataclass(frozen=True)
class Forecasts:
    """Those that calibration scores. `long` gives the leads that `short` does not reach."""

    short: Validation
    long: Validation

    @property
    def later(self) -> np.ndarray:
        return self.long.intervals > self.short.intervals[-1]

    @property
    def leads(self) -> int:
        return len(self.short.intervals) + int(self.later.sum())

    def size(self) -> int:
        return self.short.size() + (self.long.size() if self.later.any() else 0)

    def misses(self, stepping: Stepping) -> np.ndarray:
        """What should be 0, (row, channel): a large ensemble's log spread/skill by lead, then short waves' log power.

        Noise in short waves is the cheapest spread, so a model that was trained for its spectra is held to them.
        """
        scores = self.short(stepping)
        if self.later.any():
            long = self.long(stepping)
            scores = {name: np.concatenate([rows, long[name][self.later]]) for name, rows in scores.items()}
        # Few members' own noise adds to their mean's error. Without it, the ratio is in proportion to the noise.
        squared = np.square(scores["spread_skill"])
        with np.errstate(divide="ignore"):
            spread = np.log(MEMBERS * squared / np.maximum(MEMBERS + 1 - squared, 0.1)) / 2
        if not self.short.dynamics.blueprint.config.spectral_weight:
            return spread
        return np.concatenate([spread, SPECKLE * scores["speckle"]])


def calibrate(
    dynamics: Forecaster,
    stepping: Stepping,
    few: Forecasts,
    many: Forecasts | None = None,
    out_of_time: Callable[[Forecasts], bool] = lambda forecasts: False,
) -> np.ndarray | None:
    """Bring spread/skill towards 1 at all leads by Gauss-Newton steps, and return it as (lead, channel).

    The settings are those of `Noise`, for each channel. A `few` forecasts are enough to measure their effects, since
    every trial has the same starts and noise. But their errors are not the typical ones. So `many`, at the same
    leads, are scored once, for a last step whose result is only estimated.
    If time runs out before the effects are measured, the settings stay as they were, and the result is None.
    """
    buffers = list(dynamics.calibration().values())

    def apply(settings: np.ndarray) -> None:
        for buffer, values in zip(buffers, settings, strict=True):
            buffer.copy_(torch.from_numpy(values).float())

    def misses(settings: np.ndarray, forecasts: Forecasts = few) -> np.ndarray:
        apply(settings)
        return forecasts.misses(stepping)

    settings = np.stack([buffer.cpu().double().numpy() for buffer in buffers])
    measured = []
    for probe in 0, *PROBE * np.eye(len(buffers))[..., None]:
        if out_of_time(few):
            apply(settings)
            return None
        measured.append(misses(settings + probe))
    best = measured[0]
    slopes = (np.stack(measured[1:]) - best) / PROBE  # (setting, row, channel)
    usable = np.isfinite(slopes).all()
    for _ in range(ROUNDS if usable else 0):
        if np.abs(best).max() < CLOSE or out_of_time(few):
            break
        move = _move(slopes, best)
        if not np.isfinite(result := misses(settings + move)).all():
            break
        surprise = result - best - _effect(slopes, move)  # Broyden's update of the slopes
        slopes += move[:, None] * surprise / (np.square(move).sum(0) + 1e-3)
        if np.square(result).sum() < np.square(best).sum():
            settings, best = settings + move, result
    if usable and many is not None and not out_of_time(many) and np.isfinite(typical := misses(settings, many)).all():
        move = _move(slopes, typical)
        settings, best = settings + move, typical + _effect(slopes, move)
    apply(settings)
    return np.exp(best[: few.leads])


def _move(slopes: np.ndarray, misses: np.ndarray) -> np.ndarray:
    """The change of the settings, (setting, channel), that best cancels the `misses`."""
    normal = np.einsum("slc,tlc->cst", slopes, slopes) / len(misses) + np.diag(RESTRAINT[: len(slopes)])
    pull = np.einsum("slc,lc->cs", slopes, misses)[..., None] / len(misses)
    move = -np.linalg.solve(normal, pull)[..., 0].T
    return move / np.maximum(1, np.abs(move).max(0) / LARGEST_MOVE)


def _effect(slopes: np.ndarray, move: np.ndarray) -> np.ndarray:
    return np.einsum("slc,sc->lc", slopes, move)
