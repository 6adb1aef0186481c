"""The training loop: which step comes next, when to validate, and what a checkpoint must hold."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..config.times import show_duration
from ..data.axes import spread_evenly
from ..model.model import Model
from ..storage import checkpoint, ranks
from . import schedule
from .budget import Budget
from .optimisers import Optimisers
from .period import NO_LAGS, Period, Sample
from .stages import Stage, samples
from .step import batch_of, find_gradient, training_stepping
from .tuning import refine_steps
from .validation import STARTS, Validation, overall

CHECKPOINT_SECONDS = 30.0
VALIDATIONS = 4  # in a run, shared among its stages
REFINING_STEPS = 20  # between two measurements of the solver steps that the drift needs
SOLVING_RATE = 0.5  # of the learning rate, in the first stage through the solver, and of that again in the next
TRIAL_WARM_UPS = 2  # A stage's rate is tried after so many times its warm-up, and as often again if it fails.
SETBACK = 0.3  # in log CRPS. The noise of a rate that suits costs a few percent, until it decays.
RETREAT = 0.2  # of a rate that has failed
BEFORE_TRAINING = -1  # as a stage


@dataclass
class Position:
    """How far a run has come, and what the clock decided. With the tensors, it is all that resuming needs."""

    totals: list[int | None]
    validation_starts: int = STARTS
    stage: int = 0
    step: int = 0
    seconds: float = 0.0
    stage_started: float = 0.0
    best_score: float | None = None
    best_stage: int = 0
    retreats: int = 0
    losses: list[float] = field(default_factory=list)


class Trainer:
    """Runs the stages from the position `at`, and leaves the model with the weights of its best validation.

    Each stage starts from the best weights so far, so none ends worse than it began.
    """

    def __init__(
        self,
        model: Model,
        stages: list[Stage],
        period: Period,
        validate: Validation,
        budget: Budget,
        at: Position,
        folder: Path | None,
        say: Callable[[str], None],
    ):
        self.model, self.dynamics, self.stages = model, model.dynamics, stages
        self.period, self.validate, self.budget = period, validate, budget
        self.at, self.folder, self.say = at, folder, say
        self.optimisers = Optimisers(self.dynamics, model.config)
        self.best: dict[str, Tensor] = {}
        self.weights = torch.from_numpy(self.dynamics.blueprint.weights()).float().to(self.dynamics.device)
        self.typical = period.take(stages[0].windows[spread_evenly(len(stages[0].windows), 4)], 1)
        self.saved = time.monotonic()

    def run(self, progress: bool, trained: bool = False) -> None:
        """If the model is `trained` already, the weights that it comes with compete with the later ones."""
        at = self.at
        if trained and at.best_score is None and (at.stage, at.step) == (0, 0):
            self._keep_if_best(self._timed_validation(), BEFORE_TRAINING)
        self.save()
        self.dynamics.compiler.expect_training(self.model.config.minutes, sum(filter(None, self.at.totals)))
        if self.dynamics.compiler.wanted:
            self.validate(training_stepping(self.dynamics), leads=1)  # A solve checks the compiler.
        if self.budget.timed:
            self._timed_validation()
        while self.at.stage < len(self.stages):
            self._run_stage(self.stages[self.at.stage], progress)
            self.at.stage += 1
            self.at.step, self.at.retreats, self.at.losses = 0, 0, []
            self.at.stage_started = self.budget.elapsed()
            self._return_to_best()
            self.save()
        if self.at.best_score is None:
            raise FloatingPointError(
                "Every validation forecast diverged. Lower learning_rate or raise steps_per_interval."
            )
        self.dynamics.zero_grad()
        self.dynamics.load_state_dict(self.best)
        self.model.stepping = training_stepping(self.dynamics)
        if not self._best_is_from_matching():
            self.dynamics.drop_posterior()

    def _best_is_from_matching(self) -> bool:
        return self.at.best_stage != BEFORE_TRAINING and not self.stages[self.at.best_stage].solves

    def _return_to_best(self) -> None:
        if self.best:
            self.dynamics.load_state_dict(self.best)
        self.optimisers = Optimisers(self.dynamics, self.model.config)

    def _run_stage(self, stage: Stage, progress: bool) -> None:
        at, durations = self.at, []
        checks = max(1, round(VALIDATIONS * stage.share))
        lags = self.dynamics.blueprint.lags if stage.solves else NO_LAGS  # Memory corrects a drift that is learned.
        source = samples(stage, self.period, lags, (self.model.config.seed, at.stage), at.step)
        bar = tqdm(desc=stage.name, initial=at.step, leave=False, disable=None if progress else True)
        with closing(source), bar:
            while (total := at.totals[at.stage]) is None or at.step < total:
                before = time.monotonic()
                at.losses = [*at.losses[-99:], self._step(stage, *next(source))]
                at.step += 1
                if self.budget.timed:
                    durations.append(time.monotonic() - before)
                    total = at.totals[at.stage] = self._timed_total(durations, checks)
                if total is not None and at.step in schedule.validation_steps(total, checks):
                    self._check(stage)
                elif stage.solves and at.step == (at.retreats + 1) * TRIAL_WARM_UPS * self.model.config.warm_up:
                    self._try_rate(stage)
                if time.monotonic() - self.saved > CHECKPOINT_SECONDS:
                    self.save()
                bar.total = total
                bar.set_postfix_str(f"loss {np.mean(at.losses):.4f}", refresh=False)
                bar.update()

    def _timed_total(self, durations: list[float], checks: int) -> int | None:
        """The stage's number of steps as the first process's clock has it, or None while it is too early to tell."""
        at, budget, total = self.at, self.budget, self.at.totals[self.at.stage]
        if at.step == 1:  # which compiles kernels
            at.stage_started = budget.elapsed()
        spent = budget.elapsed() - at.stage_started
        shares = [stage.share for stage in self.stages[at.stage :]]
        if total is not None and self.stages[at.stage].solves:
            # Its steps slow down as the drift sharpens. Cut short, it would leave the next stage little to build on.
            shares = [sum(shares)]
        allowed = budget.allowance(at.stage_started, shares, checks)
        if total is None:
            total = schedule.total_steps(at.step, durations, spent, allowed)
        else:
            passed = sum(step < at.step for step in schedule.validation_steps(total, checks))
            left = allowed + passed * budget.validation_seconds - spent
            total = schedule.shortened(total, at.step, durations, left, budget.slack)
        return ranks.gathered(total)[0]

    def _step(self, stage: Stage, sample: Sample | None, seeds: list[int]) -> float:
        dynamics, config = self.dynamics, self.model.config
        step, total = self.at.step, self.at.totals[self.at.stage]
        # Later changes would upset the timing from which the stage's length was chosen.
        if stage.solves and step % REFINING_STEPS == 0 and schedule.within(schedule.PLATEAU, step, total):
            refine_steps(dynamics, self.typical)
        batch = None if sample is None else batch_of(dynamics, sample, seeds, self.weights)
        loss = find_gradient(dynamics, stage, batch, step)
        if not stage.solves and schedule.within(config.hold_noise, step, total):
            for parameter in dynamics.noise_parameters():
                parameter.grad = None
        solving_stages = sum(earlier.solves for earlier in self.stages[: self.at.stage + 1])
        peak = SOLVING_RATE**solving_stages * RETREAT**self.at.retreats
        self.optimisers.step(peak * schedule.rate(step, total, config.warm_up))
        return loss

    def _timed_validation(self) -> dict[str, np.ndarray]:
        before = time.monotonic()
        scores = self.validate(training_stepping(self.dynamics))
        self.budget.validation_seconds = time.monotonic() - before
        return scores

    def _keep_if_best(self, scores: dict[str, np.ndarray], stage: int) -> float:
        at, score = self.at, overall(scores, self.model.config.spectral_weight)
        if math.isfinite(score) and (at.best_score is None or score < at.best_score):
            at.best_score, at.best_stage = score, stage
            self.best = {name: value.clone() for name, value in self.dynamics.state_dict().items()}
        return score

    def _try_rate(self, stage: Stage) -> None:
        """If the first steps have undone what was learned, go back, and spend the stage's time at a lower rate.

        The weights of SDE Matching are far from those that the CRPS wants, and a setback on the way there soon passes.
        """
        if self.at.best_score is None or self._best_is_from_matching():
            return
        if self._keep_if_best(self._timed_validation(), self.at.stage) > self.at.best_score + SETBACK:
            self._return_to_best()
            self.at.retreats += 1
            self.say(f"{stage.name} made validation far worse, and starts again at a lower learning rate.")

    def _check(self, stage: Stage) -> None:
        """Validate, report, and keep the weights if they are the best so far."""
        if not stage.solves:
            refine_steps(self.dynamics, self.typical)
        model, at, scores = self.model, self.at, self._timed_validation()
        score = self._keep_if_best(scores, at.stage)
        loss, seconds = float(np.mean(at.losses)), self.budget.elapsed()
        leads = [show_duration(count * model.interval) for count in self.validate.intervals]
        crps = {
            lead: dict(zip(model.layout.channels, row, strict=True))
            for lead, row in zip(leads, scores["crps"].tolist(), strict=True)
        }
        record = {"stage": stage.name, "step": at.step, "seconds": round(seconds, 1), "loss": loss}
        model.history.append(record | {"validation_crps": crps if math.isfinite(score) else None})
        shown = "; ".join(
            f"at {lead}: " + ", ".join(f"{name} {value:.4g}" for name, value in crps[lead].items())
            for lead in dict.fromkeys([leads[0], leads[-1]])
        )
        result = f"validation CRPS {shown}" if math.isfinite(score) else "validation diverged"
        self.say(f"{stage.name:<15} step {at.step:>6} {seconds:5.0f} s  loss {loss:.4f}  {result}")

    def save(self) -> None:
        self.saved, self.at.seconds = time.monotonic(), self.budget.elapsed()
        if self.folder is None or ranks.rank():
            return
        blueprint = self.dynamics.blueprint.to_json()
        record = {name: blueprint[name] for name in ("config", "bounds", "daily")}
        record |= {"seen": self.model.seen, "history": self.model.history, "at": asdict(self.at)}
        groups = {"weights": self.dynamics.state_dict(), "best": self.best, **self.optimisers.tensors()}
        checkpoint.write(self.folder, record, groups)

    def restore(self, record: dict[str, Any], groups: dict[str, dict[str, Tensor]]) -> None:
        self.model.history = record["history"]
        self.budget.resume_at(self.at.seconds)
        self.dynamics.load_state_dict(groups["weights"])
        self.best = groups.get("best", {})
        self.optimisers.restore(groups)
