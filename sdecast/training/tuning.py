"""Finding the cheapest way to solve a model that leaves its scores alone, during training and after it."""

import math

import numpy as np
import torch
from torch import Tensor

from ..config.stepping import EVALUATIONS, Stepping
from ..model.model import Model
from ..nets.dynamics import Dynamics
from ..nets.forecaster import Forecaster
from ..nets.precision import has_bfloat16
from ..storage import ranks
from .validation import Validation

SOLVER_SHARE = 0.1  # of the forecast's error, which the solver's own may reach in training
MOST_STEPS = 256
TOLERANCE = 1.01  # on the CRPS of each channel, at each lead
MARGIN = 1.15  # a step this much longer must still be stable
STABLE = 2.0  # times the converged solve's RMSE at the longest lead
STEPS = (1, 2, 3, 4, 6, 8, 12, 16, 18, 24, 32, 36, 48, 64, 96, 128)  # an interval; most divide the hours evenly


@torch.no_grad()
def refine_steps(dynamics: Forecaster, pairs: Tensor, clock: Tensor) -> None:
    """Set `accurate_steps` by step doubling on `pairs` of states. A better drift earns finer steps."""
    if not isinstance(dynamics, Dynamics):
        return
    (z0, z1), hours, steps = pairs.unbind(1), np.array([0, dynamics.interval_hours]), int(dynamics.accurate_steps)
    precision, dynamics.precision = dynamics.precision, "float32"
    while steps < MOST_STEPS:
        coarse, fine = (dynamics.follow(z0, clock, hours, count)[1] for count in (steps, 2 * steps))
        excess = ((coarse - fine).norm() / (SOLVER_SHARE * (fine - z1).norm())).nan_to_num(math.inf).item()
        factor = ranks.gathered(excess)[0] ** (1 / 4)
        steps = min(MOST_STEPS, math.ceil(steps * min(2, max(0.8, factor))))
        if factor < 2:
            break
    dynamics.precision = precision
    dynamics.accurate_steps.fill_(steps)


def tune(model: Model, short: Validation, long: Validation) -> None:
    """Set the model's stepping and precision. All solves that are compared see the same Brownian paths.

    The scores to keep are the better of a converged solve's and those of the stepping that training used.
    """
    dynamics, config, used = model.dynamics, model.config, model.stepping
    interval = dynamics.interval_hours
    mixed = config.precision == "auto" and config.drift.kind != "none" and has_bfloat16(dynamics.device)
    dynamics.precision = "float32"
    if config.steps_per_interval is not None and not mixed:
        return
    fine = Stepping(used.method, used.hours / (2 if used.method == "rk4" else 8))
    known = {stepping: short(stepping, tree=True)["crps"] for stepping in (used, fine)}
    target = TOLERANCE * np.fmin(*known.values())

    def accurate(stepping: Stepping) -> bool:
        # Most candidates fail at the first lead, which costs least. Leads count together, since they share noise.
        first = short(stepping, 1, tree=True)["crps"]
        return bool(
            (first <= 1.02 * target[:1]).all() and ((short(stepping, tree=True)["crps"] / target).mean(0) <= 1).all()
        )

    if config.steps_per_interval is None:
        bound = STABLE * long(used)["rmse"][-1]
        methods = [config.scheme] if config.scheme else dynamics.schemes
        options = sorted((EVALUATIONS[method] * steps, steps, method) for method in methods for steps in STEPS)
        limit = EVALUATIONS[fine.method] * interval / fine.hours
        candidates = [Stepping(method, interval / steps) for cost, steps, method in options if cost <= 2 * limit]
        for stepping in candidates or [used]:
            model.stepping = stepping
            if (
                accurate(stepping)
                and (long(Stepping(stepping.method, MARGIN * stepping.hours))["rmse"][-1] <= bound).all()
            ):
                break
    if mixed:
        dynamics.precision = "bfloat16"
        if not accurate(model.stepping):
            dynamics.precision = "float32"
