"""What follows the last step, tuning, calibration and debiasing, and the validations that a run can afford for it."""

import time
from collections.abc import Callable

from ..config.times import MONTH, SECOND, show_duration
from ..forecasting.ensemble import batch_size
from ..model.model import Model
from ..nets.forecaster import Forecaster
from ..storage import ranks
from .budget import Budget
from .calibration import Forecasts, calibrate
from .debiasing import Debiasing
from .loop import VALIDATIONS
from .losses import MEMBERS
from .period import Period
from .step import training_stepping
from .tuning import is_tuned, tune
from .validation import STARTS, Validation

LONG_HORIZON = 16  # intervals
TUNING_COST, CALIBRATION_COST = 20, 7  # in validations of their own
MANY = 6  # times the starts, for the forecasts that calibration scores only once
STEP_GROWTH = 2  # A trained drift needs more solver steps than the untrained one that is timed.
LEAST_STEPS = 10  # One step costs about as much as forecasting one interval from each state of its batch.


class Finishing:
    """All of a run's validations, sized for `starts` in the one that chooses the weights."""

    def __init__(self, model: Model, training: Period, period: Period, starts: int):
        self.model, dynamics = model, model.dynamics
        self.short = Validation(dynamics, period, starts, model.config.horizon)
        self.stability = Validation(dynamics, period, max(1, starts // 3), LONG_HORIZON)
        self.few = _forecasts(dynamics, period, max(1, 2 * starts // 3))
        many = _forecasts(dynamics, period, MANY * starts)
        self.many = many if many.size() > self.few.size() else None
        self.debiasing = Debiasing(dynamics, training, starts)
        self.calibrating = model.config.calibrate and bool(dynamics.calibration())

    def calibration_cost(self) -> float:
        if not self.calibrating:
            return 0
        last = 0 if self.many is None else self.many.size()
        return (CALIBRATION_COST * self.few.size() + last) / self.short.size()

    def debiasing_cost(self) -> float:
        return self.debiasing.size() / (MEMBERS * self.short.size())

    def cost(self) -> float:
        """The work of `run`, counted in short validations."""
        tuning = TUNING_COST if is_tuned(self.model.dynamics) else 0
        return tuning + self.calibration_cost() + self.debiasing_cost()

    def run(self, budget: Budget, say: Callable[[str], None]) -> None:
        """Tune, calibrate and debias. If time is short, tuning gives way first, and then calibration."""
        model, dynamics = self.model, self.model.dynamics
        later = self.calibration_cost() + self.debiasing_cost()
        tune(model, self.short, self.stability, lambda: budget.is_spent(1 + later))
        length = round(3600 * model.stepping.hours) * SECOND
        step = f"{length / MONTH:.3g}mo" if model.layout.calendar.monthly else show_duration(length)
        say(f"Forecasts will use {model.stepping.method} with a step of {step}, in {dynamics.precision}.")
        if self.calibrating:

            def out_of_time(forecasts: Forecasts) -> bool:
                return budget.is_spent(forecasts.size() / self.short.size() + self.debiasing_cost())

            ratios = calibrate(dynamics, model.stepping, self.few, self.many, out_of_time)
            if ratios is None:
                say("The minutes ran out before the noise was calibrated, so ensembles may be too narrow or too wide.")
            else:
                span = f"{ratios.min():.2f} to {ratios.max():.2f}"
                say(f"Calibrated the noise: validation spread/skill is about {span}.")
        self.debiasing.run(model.stepping)


def _forecasts(dynamics: Forecaster, period: Period, starts: int) -> Forecasts:
    """So many long forecasts, and the short ones that cost half as much."""
    short = Validation(dynamics, period, 4 * starts, 2, warped=True)
    return Forecasts(short, Validation(dynamics, period, starts, LONG_HORIZON, warped=True))


def affordable_starts(model: Model, training: Period, period: Period, budget: Budget) -> int:
    """The validation starts that the budget allows, from the time of a short forecast. It refuses a hopeless job."""
    dynamics, config = model.dynamics, model.config
    if not budget.timed:
        return config.validation_starts or STARTS
    one_batch = max(1, batch_size(dynamics) // MEMBERS)
    probe = Validation(dynamics, period, min(STARTS, one_batch * ranks.count()), 1)
    for _ in range(2):  # The first compiles kernels.
        before = time.monotonic()
        probe(training_stepping(dynamics))
    unit = (time.monotonic() - before) / probe.size()

    overheads = {}
    for starts in [config.validation_starts] if config.validation_starts else range(1, STARTS + 1):
        finishing = Finishing(model, training, period, starts)
        overheads[starts] = (1 + VALIDATIONS + finishing.cost()) * finishing.short.size() * unit
    growth = STEP_GROWTH if config.steps_per_interval is None else 1
    return ranks.on_first(lambda: budget.choose(overheads, growth, LEAST_STEPS * config.batch_size * unit))
