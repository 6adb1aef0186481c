"""Training: from a dataset to a model."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from tqdm import tqdm

from ..config.checks import pick_device
from ..config.presets import configure
from ..config.settings import Config
from ..config.stepping import Stepping
from ..config.times import HOUR, show_duration, show_span, show_time
from ..data.axes import spread_evenly, times_of
from ..data.fingerprint import fingerprint
from ..data.layout import Layout
from ..data.opening import Paths
from ..data.series import Series, Split, statistics
from ..data.static import read_static, static_of
from ..model.model import Model
from ..nets.build import build
from ..nets.dynamics import Dynamics
from ..nets.forecaster import Forecaster
from ..nets.precision import has_bfloat16
from ..storage import checkpoint, ranks
from ..storage.sizes import require_memory
from .calibration import calibrate
from .loop import Trainer
from .stages import plan
from .tuning import tune
from .validation import Validation

ARCHITECTURE = (
    "variables",
    "periodic",
    "method",
    "transport",
    "drift",
    "mirror",
    "posterior",
    "terms",
    "noise",
    "correlated",
)
STARTS, STABILITY_STARTS = 12, 4
LONG_HORIZON = 16  # intervals
CALIBRATION_SAMPLES = (64, 2), (12, LONG_HORIZON)  # starts and intervals
TUNING_COST, CALIBRATION_COST = 20, 7  # in validations of their own


def fit(
    data: xr.Dataset,
    config: Config | None = None,
    *,
    preset: str | None = None,
    static: Paths | xr.Dataset | None = None,
    init_from: Model | None = None,
    checkpoints: str | PathLike[str] | None = None,
    progress: bool = False,
    **settings: Any,
) -> Model:
    """Train a model, and return it as it was at its best validation score.

    Args:
        data: Gridded fields at a regular interval, which may have gaps. Its test period is never read.
        config: The settings. A `preset` overrides its fields, and keywords such as `minutes=2` override both.
        static: Fields such as orography, as files or a Dataset. By default, those that `data` holds.
        init_from: A model to go on from. Its networks, grid, variables, static fields and normalisation are kept.
        checkpoints: A folder in which to keep a checkpoint. If it holds one, that run is resumed.
        progress: Print the split and each validation, and show a progress bar on a terminal.
    """
    config = configure(config or inherited(init_from), preset, **settings)
    progress = progress and not ranks.rank()
    device, say = pick_device(config.device), tqdm.write if progress else lambda text: None
    layout = init_from.layout if init_from else Layout.of(data, config.variables, config.periodic)
    config, times = config.chosen_for(layout.grid), times_of(data)
    split = Split.of(times, config.valid_from, config.test_from)
    if (count := (times < split.valid_from).sum()) < 2:
        raise ValueError(
            f"Training needs two or more times before valid_from ({show_time(split.valid_from)}), "
            f"but the data, which run from {show_span(times)}, have {count}."
        )
    _check_size(layout, config, device)
    series = Series.open(data, layout, times[times < split.test_from])
    training, validation = series.cut(split.valid_from)
    interval = training.interval()
    stages, hours = plan(config, training, interval), float(interval / HOUR)

    if init_from is None:
        fields = static_of(data, layout.grid) if static is None else read_static(static, layout.grid)
        dynamics = _from_scratch(config, training, interval, fields)
    else:
        dynamics = _from_model(config, init_from, hours, static)
    dynamics.conditioning.fit_seasons(training.times)
    dynamics.to(device)
    if config.precision == "auto" and has_bfloat16(device):
        dynamics.precision = "bfloat16"
    seen = fingerprint(series) | ({"before": init_from.seen} if init_from else {})
    model = Model(dynamics, layout, config, split, interval, Stepping("euler", hours), seen=seen)

    short = Validation(model, validation, STARTS, config.horizon)
    samples = [Validation(model, validation, *size) for size in CALIBRATION_SAMPLES]
    calibrating = config.calibrate and config.method == "sde" and not config.deterministic
    finishing = TUNING_COST + calibrating * CALIBRATION_COST * sum(sample.size() for sample in samples) / short.size()
    folder = None if checkpoints is None else Path(checkpoints).expanduser()
    trainer = Trainer(model, stages, training, short, finishing, folder, say)
    rows, columns = layout.grid.shape
    say(
        f"Training {', '.join(layout.channels)} on a {rows}x{columns} grid, on {device}: "
        f"{len(training.windows(interval, 1, 'training')):,} pairs {show_duration(interval)} apart, "
        f"{show_span(training.times)}.\n"
        f"Validation starts at {show_time(split.valid_from)}, and the test period at {show_time(split.test_from)}."
    )
    if folder is not None and (folder / checkpoint.NAME).exists():
        _resume(trainer, folder, say)
    ranks.gathered(None)  # All have looked for a checkpoint before one is written.
    trainer.run(progress)

    if isinstance(dynamics, Dynamics) and stages[trainer.at.best_stage].solves:
        dynamics.drop_posterior()
    tune(model, short, Validation(model, validation, STABILITY_STARTS, LONG_HORIZON))
    step = show_duration(np.timedelta64(round(3600 * model.stepping.hours), "s"))
    say(f"Forecasts will use {model.stepping.method} with a step of {step}, in {dynamics.precision}.")
    if calibrating and isinstance(dynamics, Dynamics):
        ratios = calibrate(dynamics, model.stepping, *samples)
        say(f"Calibrated the noise: validation spread/skill is {ratios.min():.2f} to {ratios.max():.2f}.")
    model.config = replace(config, minutes=None, steps=[total or 0 for total in trainer.at.totals])
    return model


def inherited(model: Model | None) -> Config:
    """The default settings, with the networks of a `model` to go on from."""
    return Config(**{name: getattr(model.config, name) for name in ARCHITECTURE if model})


def _from_scratch(
    config: Config, training: Series, interval: np.timedelta64, static: tuple[list[str], np.ndarray]
) -> Forecaster:
    layout, pairs = training.layout, training.windows(interval, 1, "training")
    dynamics = build(layout, config, float(interval / HOUR), len(static[0]))
    sample = training.take(pairs[spread_evenly(len(pairs), 16)], 0)[:, 0]
    dynamics.normaliser.fit(*statistics(training, pairs, layout), sample)
    dynamics.conditioning.fit_static(*static)
    return dynamics


def _from_model(config: Config, source: Model, hours: float, static: object) -> Forecaster:
    for name in ARCHITECTURE[1:]:
        if (ours := getattr(config, name)) != (theirs := getattr(source.config, name)):
            raise ValueError(f"{name} is {ours}, but the model to go on from has {theirs}. Leave it out.")
    if static is not None or config.variables not in (None, source.config.variables, source.layout.names):
        raise ValueError("The model to go on from keeps its own variables and static fields. Leave them out.")
    dynamics = build(source.layout, config, hours, len(source.dynamics.conditioning.static))
    dynamics.take_over(source.dynamics)
    return dynamics


def _resume(trainer: Trainer, folder: Path, say: Callable[[str], None]) -> None:
    record, groups = checkpoint.read(folder)
    ours, theirs = asdict(trainer.model.config), asdict(Config(**record["config"]))
    if changed := [name for name in ours if name != "device" and ours[name] != theirs[name]]:
        name = changed[0]
        raise ValueError(f"The run in {folder} has {name} {theirs[name]}, so it cannot resume with {ours[name]}.")
    static = trainer.model.dynamics.conditioning.static.cpu()
    if record["seen"] != trainer.model.seen or not torch.equal(static, groups["weights"]["conditioning.static"]):
        raise ValueError(
            f"The run in {folder} began with other data, static fields or model to go on from. Give the same."
        )
    trainer.restore(record, groups)
    say(f"Resuming after {trainer.at.seconds:.0f} s, at step {trainer.at.step} of stage {trainer.at.stage + 1}.")


def _check_size(layout: Layout, config: Config, device: torch.device) -> None:
    if device.type == "cpu":
        floats_per_cell = 40 * len(layout.channels) + sum(
            12 * net.blocks * width / 4**level  # what two blocks keep for the backward pass
            for net in (config.drift, config.posterior)
            for level, width in enumerate(net.widths)
            if net.kind != "none"
        )
        size = 4 * config.batch_size / ranks.count() * math.prod(layout.grid.shape) * floats_per_cell
        require_memory(size, f"A batch of {config.batch_size:,}", "Lower batch_size, or coarsen the grid.")
