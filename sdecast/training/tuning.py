"""Finding the cheapest way to solve a model that leaves its scores alone, during training and after it."""

import math
from collections.abc import Callable

import numpy as np
import torch

from ..config.stepping import EVALUATIONS, Stepping
from ..model.model import Model
from ..nets.forecaster import Forecaster
from ..nets.precision import has_bfloat16
from ..storage import ranks
from .period import Sample
from .validation import Validation

SOLVER_SHARE = 0.1  # of the forecast's error, which the solver's own may reach in training
MOST_STEPS = 256
TOLERANCE = 1.01  # on the CRPS of each channel, at each lead
MARGIN = 1.15  # a step this much longer must still be stable
STABLE = 2.0  # times the converged solve's RMSE at the longest lead
STEPS = (1, 2, 3, 4, 6, 8, 12, 16, 18, 24, 32, 36, 48, 64, 96, 128)  # an interval; most divide the hours evenly


@torch.no_grad()
def refine_steps(dynamics: Forecaster, pairs: Sample) -> None:
    """Set `accurate_steps` by step doubling on `pairs` of states. A better drift earns finer steps."""
    if not dynamics.continuous:
        return
    states, context = dynamics.started(pairs.fields, pairs.times, pairs.given)
    z0, z1 = states.unbind(1)
    hours, steps = np.array([0, dynamics.interval_hours]), int(dynamics.accurate_steps)
    precision, dynamics.precision = dynamics.precision, "float32"
    while steps < MOST_STEPS:
        coarse, fine = (dynamics.follow(z0, context, hours, count)[1] for count in (steps, 2 * steps))
        excess = ((coarse - fine).norm() / (SOLVER_SHARE * (fine - z1).norm())).nan_to_num(math.inf).item()
        factor = ranks.gathered(excess)[0] ** (1 / 4)
        steps = min(MOST_STEPS, math.ceil(steps * min(2, max(0.8, factor))))
        if factor < 2:
            break
    dynamics.precision = precision
    dynamics.accurate_steps.fill_(steps)


def is_tuned(dynamics: Forecaster) -> bool:
    """Whether `tune` has anything to choose."""
    return dynamics.blueprint.config.steps_per_interval is None or _may_be_mixed(dynamics)


def _may_be_mixed(dynamics: Forecaster) -> bool:
    config = dynamics.blueprint.config
    return config.precision == "auto" and config.drift.kind != "none" and has_bfloat16(dynamics.device)


def tune(model: Model, short: Validation, long: Validation, out_of_time: Callable[[], bool] = lambda: False) -> None:
    """Set the model's stepping and precision. All solves that are compared see the same Brownian paths.

    The scores to keep are the better of a converged solve's and those of the stepping that training used.
    That stepping stays if time runs out.
    """
    dynamics, used = model.dynamics, model.stepping
    dynamics.precision = "float32"
    if not is_tuned(dynamics) or out_of_time():
        return
    fine = Stepping(used.method, used.hours / (2 if used.method == "rk4" else 8))
    target = TOLERANCE * np.fmin(short(used, tree=True)["crps"], short(fine, tree=True)["crps"])

    def accurate(stepping: Stepping) -> bool:
        # Most candidates fail at the first lead, which costs least. Leads count together, since they share noise.
        if not (short(stepping, 1, tree=True)["crps"] <= 1.02 * target[:1]).all():
            return False
        return bool(((short(stepping, tree=True)["crps"] / target).mean(0) <= 1).all())

    if model.config.steps_per_interval is None and not out_of_time():
        worst = STABLE * long(used)["rmse"][-1]
        for stepping in _candidates(dynamics, fine):
            if out_of_time():
                model.stepping = used
                break
            model.stepping = stepping
            longer = Stepping(stepping.method, MARGIN * stepping.hours)
            if accurate(stepping) and (long(longer)["rmse"][-1] <= worst).all():
                break
    if _may_be_mixed(dynamics):
        dynamics.precision = "bfloat16"
        if not accurate(model.stepping):
            dynamics.precision = "float32"


def _candidates(dynamics: Forecaster, fine: Stepping) -> list[Stepping]:
    """From the cheapest to those that cost twice as much as `fine`."""
    interval, scheme = dynamics.interval_hours, dynamics.blueprint.config.scheme
    methods = [scheme] if scheme else dynamics.schemes
    options = sorted((EVALUATIONS[method] * steps, steps, method) for method in methods for steps in STEPS)
    limit = 2 * EVALUATIONS[fine.method] * interval / fine.hours
    return [Stepping(method, interval / steps) for cost, steps, method in options if cost <= limit]
