"""The training loop: steps, validations and checkpoints, on one process or several."""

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

from ..config.stepping import EVALUATIONS, Stepping
from ..config.times import show_duration
from ..data.axes import spread_evenly
from ..data.series import Series
from ..model.model import Model
from ..nets.dynamics import Dynamics
from ..storage import checkpoint, ranks
from . import schedule
from .losses import Batch
from .optimisers import optimisers_for
from .stages import Stage, samples, step_counts
from .tuning import refine_steps
from .validation import Validation, overall

CHECKPOINT_SECONDS = 30.0
VALIDATIONS = 4  # in a run, shared among its stages
REFINING_STEPS = 20  # between two measurements of the solver steps that the drift needs
RETRIES = 3
SOLVING_RATE = 0.5  # of the learning rate, in the first stage through the solver, and of that again in the next


@dataclass
class Position:
    """How far a run has come. With the tensors, it is all that resuming needs."""

    totals: list[int | None]
    stage: int = 0
    step: int = 0
    seconds: float = 0.0
    stage_started: float = 0.0
    best_score: float | None = None
    best_stage: int = 0
    losses: list[float] = field(default_factory=list)


class Trainer:
    """Runs the stages, and leaves the model with the weights of its best validation.

    `finishing` is the work that follows training, counted in validations. Time is kept back for it.
    """

    def __init__(
        self,
        model: Model,
        stages: list[Stage],
        series: Series,
        validate: Validation,
        finishing: float,
        folder: Path | None,
        say: Callable[[str], None],
    ):
        self.model, self.stages, self.series, self.validate = model, stages, series, validate
        self.finishing, self.folder, self.say = finishing, folder, say
        self.at = Position(step_counts(model.config.steps, stages))
        self.optimisers = optimisers_for(model.dynamics, model.config)
        self.best: dict[str, Tensor] = {}
        self.weights = torch.from_numpy(model.layout.grid.weights()).float().to(model.dynamics.device)
        windows = stages[0].windows[spread_evenly(len(stages[0].windows), 4)]
        self.typical = model.dynamics.started(torch.from_numpy(series.take(windows, 1)), series.times[windows[:, 1]])
        self.validation_seconds = 0.0
        self.origin = self.saved = time.monotonic()

    def stepping(self) -> Stepping:
        """The stepping that training and validation use: the one configured, or else one that is accurate."""
        config, dynamics = self.model.config, self.model.dynamics
        if config.steps_per_interval is not None:
            return Stepping(config.scheme or dynamics.schemes[-1], dynamics.interval_hours / config.steps_per_interval)
        method, evaluations = dynamics.schemes[-1], int(dynamics.accurate_steps) * EVALUATIONS["rk4"]
        return Stepping(method, dynamics.interval_hours / (evaluations // EVALUATIONS[method]))

    def run(self, progress: bool) -> None:
        self.save()
        if None in self.at.totals:
            self._timed_validation(leads=1)  # compiles
            self._timed_validation()
        while self.at.stage < len(self.stages):
            self._run_stage(self.stages[self.at.stage], progress)
            self.at.stage, self.at.step, self.at.stage_started = self.at.stage + 1, 0, self._elapsed()
            self.optimisers = optimisers_for(self.model.dynamics, self.model.config)
            self.save()
        if self.at.best_score is None:
            raise FloatingPointError(
                "Every validation forecast diverged. Lower learning_rate or raise steps_per_interval."
            )
        self.model.dynamics.zero_grad()
        self.model.dynamics.load_state_dict(self.best)
        self.model.stepping = self.stepping()

    def _run_stage(self, stage: Stage, progress: bool) -> None:
        at, durations = self.at, []
        checks = max(1, round(VALIDATIONS * stage.share))
        source = samples(stage, self.series, (self.model.config.seed, at.stage), at.step)
        bar = tqdm(desc=stage.name, initial=at.step, leave=False, disable=None if progress else True)
        with closing(source), bar:
            while (total := at.totals[at.stage]) is None or at.step < total:
                before = time.monotonic()
                at.losses = [*at.losses[-99:], self._step(stage, *next(source))]
                at.step += 1
                if total is None:
                    if at.step == 1:  # which compiles kernels
                        at.stage_started = self._elapsed()
                    durations.append(time.monotonic() - before)
                    spent, allowed = self._elapsed() - at.stage_started, self._allowance(checks)
                    total = ranks.gathered(schedule.total_steps(at.step, durations, spent, allowed))[0]
                    at.totals[at.stage] = total
                if total is not None and at.step in schedule.validation_steps(total, checks):
                    self._check(stage)
                if time.monotonic() - self.saved > CHECKPOINT_SECONDS:
                    self.save()
                bar.total = total
                bar.set_postfix_str(f"loss {np.mean(at.losses):.4f}", refresh=False)
                bar.update()
        at.losses = []

    def _backward(self, stage: Stage, fields: np.ndarray, times: np.ndarray, seeds: list[int]) -> tuple[float, float]:
        """Give each parameter its gradient over all processes, and return the loss and the gradient's norm."""
        dynamics, loss = self.model.dynamics, self.weights.new_zeros(())
        dynamics.zero_grad()
        if seeds:
            batch = Batch(*dynamics.started(torch.from_numpy(fields), times), seeds, self.weights)
            loss = stage.loss(dynamics, batch, self.stepping()).sum() / stage.batch
            loss.backward()
        for parameter in dynamics.parameters():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients, loss = self._gradients(), loss.detach()
        ranks.add_up([loss, *gradients])
        return loss.item(), torch.nn.utils.get_total_norm(gradients).item()

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.model.dynamics.parameters() if parameter.grad is not None]

    def _step(self, stage: Stage, *sample: Any) -> float:
        dynamics, config, at = self.model.dynamics, self.model.config, self.at
        trouble = f"{stage.name} diverged at step {at.step + 1}. Lower learning_rate."
        adapts = stage.solves and config.steps_per_interval is None
        # Later changes would upset the timing from which the stage's length was chosen.
        if (
            stage.solves
            and at.step % REFINING_STEPS == 0
            and schedule.within(schedule.PLATEAU, at.step, at.totals[at.stage])
        ):
            refine_steps(dynamics, *self.typical)
        for _ in range(1 + RETRIES * adapts):
            try:
                loss, norm = self._backward(stage, *sample)
            except ValueError as error:
                raise FloatingPointError(f"{trouble} {error}") from error
            if math.isfinite(loss + norm):
                break
            dynamics.accurate_steps += 1 + dynamics.accurate_steps // 4  # This weather may be faster than the typical.
        else:
            raise FloatingPointError(f"{trouble} The loss or its gradient is not finite.")
        # Chaos gives a solve's gradients a heavy tail. Matching's are left alone: their rare large values, from
        # the ends of a bridge, are what holds the diffusion down.
        if stage.solves:
            torch._foreach_div_(self._gradients(), norm + 1e-12)
        total = at.totals[at.stage]
        if not stage.solves and isinstance(dynamics, Dynamics) and schedule.within(config.hold_noise, at.step, total):
            dynamics.noise.zero_grad()
        factor = schedule.rate(at.step, total, config.warm_up)
        factor *= SOLVING_RATE ** sum(earlier.solves for earlier in self.stages[: at.stage + 1])
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = factor * group["peak"]
            optimiser.step()
        return loss

    def _elapsed(self) -> float:
        return time.monotonic() - self.origin

    def _allowance(self, checks: int) -> float:
        """The seconds that this stage may spend on steps: its share of those left, less its validations."""
        left = 60 * (self.model.config.minutes or 0) - self.at.stage_started
        left = max(left - self.finishing * self.validation_seconds, left / 2)
        shares = [stage.share for stage in self.stages[self.at.stage :]]
        seconds = left * shares[0] / sum(shares)
        return max(seconds - checks * self.validation_seconds, seconds / 2)

    def _timed_validation(self, leads: int | None = None) -> dict[str, np.ndarray]:
        before = time.monotonic()
        scores = self.validate(self.stepping(), leads)
        self.validation_seconds = time.monotonic() - before
        return scores

    def _check(self, stage: Stage) -> None:
        """Validate, report, and keep the weights if they are the best so far."""
        if not stage.solves:
            refine_steps(self.model.dynamics, *self.typical)
        model, at, scores = self.model, self.at, self._timed_validation()
        score, loss = overall(scores), float(np.mean(at.losses))
        if math.isfinite(score) and (at.best_score is None or score < at.best_score):
            at.best_score, at.best_stage = score, at.stage
            self.best = {name: value.clone() for name, value in model.dynamics.state_dict().items()}
        leads = [show_duration(count * model.interval) for count in self.validate.intervals]
        crps = {
            lead: dict(zip(model.layout.channels, row, strict=True))
            for lead, row in zip(leads, scores["crps"].tolist(), strict=True)
        }
        record = {"stage": stage.name, "step": at.step, "seconds": round(self._elapsed(), 1), "loss": loss}
        model.history.append(record | {"validation_crps": crps if math.isfinite(score) else None})
        shown = "; ".join(
            f"at {lead}: " + ", ".join(f"{name} {value:.4g}" for name, value in crps[lead].items())
            for lead in dict.fromkeys([leads[0], leads[-1]])
        )
        result = f"validation CRPS {shown}" if math.isfinite(score) else "validation diverged"
        self.say(f"{stage.name:<15} step {at.step:>6} {self._elapsed():5.0f} s  loss {loss:.4f}  {result}")

    def save(self) -> None:
        self.saved, self.at.seconds = time.monotonic(), self._elapsed()
        if self.folder is None or ranks.rank():
            return
        groups = {"weights": self.model.dynamics.state_dict(), "best": self.best}
        for index, optimiser in enumerate(self.optimisers):
            states = optimiser.state_dict()["state"].items()
            groups[f"optimiser{index}"] = {f"{key}.{name}": x for key, state in states for name, x in state.items()}
        model = self.model
        record = {"config": asdict(model.config), "seen": model.seen, "history": model.history, "at": asdict(self.at)}
        checkpoint.write(self.folder, record, groups)

    def restore(self, record: dict[str, Any], groups: dict[str, dict[str, Tensor]]) -> None:
        self.at, self.model.history = Position(**record["at"]), record["history"]
        self.origin = time.monotonic() - self.at.seconds
        self.model.dynamics.load_state_dict(groups["weights"])
        self.best = groups.get("best", {})
        for index, optimiser in enumerate(self.optimisers):
            state: dict[int, dict[str, Tensor]] = {}
            for key, value in groups.get(f"optimiser{index}", {}).items():
                number, name = key.split(".")
                state.setdefault(int(number), {})[name] = value
            optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
