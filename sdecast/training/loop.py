"""Training: from a dataset to a model."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from tqdm import tqdm

from ..checks import pick_device
from ..config import DEFAULT_MINUTES, Config
from ..data.layout import Layout, times_of
from ..data.series import Series, Split, climate, spread_evenly, typical_change
from ..model import Model
from ..nets.dynamics import Dynamics, hour_of_day
from ..nets.stepping import Stepping
from ..sizes import require_memory
from ..times import HOUR, show_duration, show_span, show_time
from .budget import Budget
from .muon import Muon
from .objective import Matching
from .validation import Validation

VALIDATIONS = 5
ADAM_SHARE = 0.3  # of the learning rate


def fit(data: xr.Dataset, config: Config | None = None, *, progress: bool = False, **settings: Any) -> Model:
    """Train a model by SDE Matching, and return it as it was at its best validation score.

    Args:
        data: Gridded fields at a regular interval, which may have gaps. Its test period is never read.
        config: The settings. Keywords such as `minutes=2` or `test_from="2021-05-01"` override its fields.
        progress: Print the split and each validation, and show a progress bar on a terminal.
    """
    config = replace(config or Config(), **settings)
    device, say = pick_device(config.device), tqdm.write if progress else lambda text: None
    times, layout = times_of(data), Layout.of(data, config.variables, config.periodic)
    split = Split.of(times, config.valid_from, config.test_from)
    if (count := (times < split.valid_from).sum()) < 2:
        raise ValueError(
            f"Training needs two or more times before valid_from ({show_time(split.valid_from)}), "
            f"but the data, which run from {show_span(times)}, have {count}."
        )
    _check_size(layout, config, device)
    training, validation = Series.read(data, layout, times[times < split.test_from]).cut(split.valid_from)
    interval = training.interval()
    pairs = training.pairs(interval, "training")

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = Model(
            Dynamics(layout, config.drift, float(interval / HOUR)),
            layout,
            config,
            split,
            interval,
            Stepping("euler", float(interval / HOUR) / config.steps_per_interval),
        )
        objective = Matching(model.dynamics, layout, config)
    validate = Validation(model, validation)
    sample = training.values[*pairs[spread_evenly(len(pairs), 64)].T]
    model.dynamics.normaliser.fit(*climate(training), typical_change(training, pairs, layout), sample)

    rows, columns = layout.grid.shape
    say(
        f"Training {', '.join(layout.channels)} on a {rows}x{columns} grid, on {device}: {len(pairs):,} pairs "
        f"{show_duration(interval)} apart, {show_span(training.times)}.\n"
        f"Validation starts at {show_time(split.valid_from)}, and the test period at {show_time(split.test_from)}."
    )
    _optimise(model, objective, _batches(training, pairs, config), validate, device, say, progress)
    return model


def _check_size(layout: Layout, config: Config, device: torch.device) -> None:
    if device.type == "cpu":
        floats_per_cell = sum(
            12 * net.blocks * width / 4**level  # what two blocks keep for the backward pass
            for net in (config.drift, config.posterior)
            for level, width in enumerate(net.widths)
        )
        size = 4 * config.batch_size * math.prod(layout.grid.shape) * floats_per_cell
        require_memory(size, f"A batch of {config.batch_size:,}", "Lower batch_size, or coarsen the grid.")


def _batches(series: Series, pairs: np.ndarray, config: Config) -> Iterator[tuple[torch.Tensor, ...]]:
    """(before, after, hour of day) without end, from one shuffle of the pairs after another."""
    random, hours, queue = np.random.default_rng(config.seed), hour_of_day(series.times), pairs[:0]
    while True:
        while len(queue) < config.batch_size:
            queue = np.concatenate([queue, random.permutation(pairs)])
        (run, index), queue = queue[: config.batch_size].T, queue[config.batch_size :]
        yield torch.from_numpy(series.values[run, index]), torch.from_numpy(series.values[run, index + 1]), hours[index]


def _optimisers(objective: Matching, rate: float) -> list[torch.optim.Optimizer]:
    others = dict(objective.named_parameters())
    kernels = [others.pop(name) for name in list(others) if name.endswith("weight") and ".head." not in name]
    return [Muon(kernels, rate), torch.optim.Adam(others.values(), ADAM_SHARE * rate, betas=(0.9, 0.99))]


def _optimise(
    model: Model,
    objective: Matching,
    batches: Iterator[tuple[torch.Tensor, ...]],
    validate: Validation,
    device: torch.device,
    say: Callable[[str], None],
    progress: bool,
) -> None:
    config = model.config
    devices = [device.index] if device.type == "cuda" else 1
    # Naming the environment keeps a one-device run from being taken for a rank of a SLURM or MPI job.
    fabric = Fabric(accelerator=device.type, devices=devices, plugins=[LightningEnvironment()])
    module = fabric.setup_module(objective)
    optimisers = _optimisers(objective, config.learning_rate)
    noise = torch.Generator(device).manual_seed(config.seed + 1)
    budget = Budget(config.minutes or (None if config.steps else DEFAULT_MINUTES), config.steps)
    best_score, best_step, best_weights = math.inf, 0, None
    step, stage, losses, used = 0, 0, [], 0.0

    style = "training: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1.0, bar_format=style, disable=None if progress else True) as bar:
        while used < 1:
            try:
                loss = module(*fabric.to_device(next(batches)), noise)
            except ValueError as error:
                raise FloatingPointError(
                    f"Training diverged at step {step + 1}. Lower learning_rate. {error}"
                ) from error
            # Gradients are not clipped: the rare large ones, from a bridge's ends, are what holds the diffusion down.
            fabric.backward(loss)
            rate = budget.rate(step)
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = rate * optimiser.defaults["lr"]
                optimiser.step()
                optimiser.zero_grad()
            step += 1
            losses.append(loss.item())
            bar.n = used = budget.used(step)
            bar.set_postfix_str(f"step {step}, loss {np.mean(losses[-100:]):.3f}", refresh=step % 10 == 1)
            if used < 1 and (int(used * VALIDATIONS) <= stage or not budget.affords_validation()):
                continue

            stage = int(used * VALIDATIONS)
            with budget.validating():
                score, report = _record(model, validate, step, float(np.mean(losses)), budget.elapsed())
            say(report)
            losses.clear()
            if score < best_score:
                best_score, best_step, best_weights = score, step, copy.deepcopy(model.dynamics.state_dict())

    if best_weights is None:
        raise FloatingPointError("Every validation forecast diverged. Lower learning_rate or raise steps_per_interval.")
    model.dynamics.load_state_dict(best_weights)
    say(f"Keeping the weights of step {best_step}.")


def _record(model: Model, validate: Validation, step: int, loss: float, seconds: float) -> tuple[float, str]:
    """Validate, add to the model's history, and return the score with a line to print."""
    try:
        score, crps = validate()
        units = model.layout.units
        text = ", ".join(f"{name} {x:.4g} {unit}".strip() for (name, x), unit in zip(crps.items(), units, strict=True))
    except FloatingPointError:
        score, crps, text = math.inf, None, "diverged"
    model.history.append({"step": step, "seconds": round(seconds, 1), "loss": loss, "validation_crps": crps})
    lead = show_duration(model.interval)
    return score, f"step {step:>6}  {seconds:5.0f} s  loss {loss:.3f}  validation CRPS at {lead}: {text}"
