"""Confidence intervals for scores whose neighbouring starts are correlated: a jackknife over blocks of starts."""

from collections.abc import Callable

import numpy as np
from scipy.special import stdtrit

from ..config.times import DAY

LEVEL = 0.95
MOST_BLOCKS = 24
SIGNED = ("bias", "acc")
AT_MOST_ONE = ("acc", "brier", "fair_brier")

Scores = dict[str, np.ndarray]


def blocks_of(runs: np.ndarray, times: np.ndarray, lead: np.timedelta64) -> np.ndarray:
    """For each start, a block below MOST_BLOCKS. Errors in different blocks are nearly independent.

    Trajectories are independent. Within one, forecasts that overlap share errors, so a block outlasts the lead by a
    day or more. Blocks also grow with the root of the period, which takes in slower regimes when there is room.
    """
    names, run = np.unique(runs, return_inverse=True)
    days = (times - times.min()) / DAY
    span = days.max()
    parts = max(1, int(min(MOST_BLOCKS / len(names), span / (lead / DAY + 1), 2 * span**0.5)))
    part = np.searchsorted(np.linspace(0, span, parts + 1)[1:-1], days, side="right")
    return (run * parts + part) % MOST_BLOCKS


def with_intervals(sums: np.ndarray, counts: np.ndarray, finalise: Callable[[np.ndarray], Scores]) -> Scores:
    """Each score, and as NAME_low and NAME_high its interval, from each block's summed terms and number of starts.

    Scores that cannot be negative get intervals that are even in the logarithm. One block gives NaN.
    """
    sums, counts = sums[counts > 0], counts[counts > 0]
    total, blocks = sums.sum(0), len(sums)
    result = finalise(total / counts.sum())
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        without = finalise((total - sums) / (counts.sum() - counts).reshape(-1, *[1] * total.ndim))
        factor = stdtrit(blocks - 1, (1 + LEVEL) / 2) * (blocks - 1) ** 0.5 if blocks > 1 else np.nan
        for name, value in list(result.items()):
            half = factor * without[name].std(0)
            ratio = np.exp(half / np.where(value > 0, value, 1))
            bounds = np.array([value - half, value + half] if name in SIGNED else [value / ratio, value * ratio])
            if name in AT_MOST_ONE:
                bounds = bounds.clip(-1, 1)
            result[f"{name}_low"], result[f"{name}_high"] = bounds
    return result
