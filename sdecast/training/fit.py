"""Training: from a dataset to a model."""

import base64
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import xarray as xr
from tqdm import tqdm

from ..config.checks import pick_device
from ..config.presets import configure
from ..config.settings import Config
from ..config.stepping import Stepping
from ..config.times import show_duration
from ..data.conventions import as_data
from ..data.fingerprint import fingerprint
from ..data.opening import Paths
from ..model.model import Model
from ..nets.precision import has_bfloat16
from ..storage import checkpoint, ranks
from ..storage.claim import claimed
from .budget import Budget
from .finishing import Finishing, affordable_starts
from .loop import Position, Trainer
from .origin import Origin, inherited, origin_of
from .period import Period
from .pretrained import is_packaged
from .ranges import describe_bounds
from .stages import plan, step_counts

FEW_STEPS = 100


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
        init_from: A model to go on from. Its networks are kept. The variables, static fields and, on a globe, the
            resolution may differ from its own.
        checkpoints: A folder in which to keep a checkpoint. If it holds one, that run is resumed.
        progress: Print the split and each validation, and show a progress bar on a terminal.
    """
    started = time.monotonic()
    config = configure(config or inherited(init_from), preset, **settings)
    folder = None if checkpoints is None else Path(checkpoints).expanduser()
    with nullcontext() if folder is None else ranks.held_by_first(claimed(folder)):
        return train_model(data, config, static, init_from, folder, resume=True, progress=progress, started=started)


def train_model(
    data: xr.Dataset,
    config: Config,
    static: Paths | xr.Dataset | None,
    init_from: Model | None,
    folder: Path | None,
    *,
    resume: bool,
    progress: bool,
    started: float,
) -> Model:
    """`fit`, for a run that `started` by time.monotonic(), and that has claimed its `folder`.

    Unless it is to `resume`, its first checkpoint replaces any that the folder holds.
    """
    progress = progress and not ranks.rank()
    say: Callable[[str], None] = tqdm.write if progress else lambda text: None
    data, device = as_data(data), pick_device(config.device)
    record, tensors = None, dict[str, dict[str, torch.Tensor]]()
    if resume and folder is not None and (folder / checkpoint.NAME).exists():
        record, tensors = checkpoint.read(folder)
    ranks.gathered(None)  # All have looked for a checkpoint before one is written.

    origin = origin_of(data, config, static, init_from, record, device)
    dynamics, config = origin.dynamics, origin.dynamics.blueprint.config
    training, validation = origin.data.cut(dynamics.blueprint.split.valid_from)
    stages = plan(config, training.states)
    dynamics.to(device)
    if config.precision == "auto" and has_bfloat16(device):
        dynamics.precision = "bfloat16"
    model = Model(dynamics, Stepping("euler", dynamics.interval_hours), seen=_fingerprint(origin))

    budget = Budget(config.minutes, started)
    if record is None:
        at = Position(step_counts(config.steps, stages), affordable_starts(model, training, validation, budget))
    else:
        _check_same_run(model, record, tensors["weights"], folder)
        at = Position(**record["at"])
    finishing = Finishing(model, training, validation, at.validation_starts)
    budget.finishing = finishing.cost()
    trainer = Trainer(model, stages, training, finishing.short, budget, at, folder, say)
    say(_introduction(model, training))
    if origin.remark:
        say(origin.remark)
    if record is not None:
        trainer.restore(record, tensors)
        say(f"Resuming after {at.seconds:.0f} s, at step {at.step} of stage {at.stage + 1}.")
    trainer.run(progress, trained=origin.source is not None)
    finishing.run(budget, say)
    steps = [total or 0 for total in at.totals]
    if budget.timed and sum(steps) < FEW_STEPS:
        say(f"The minutes allowed only {sum(steps)} steps, so the model has learned little. Give it more.")
    as_run = replace(config, minutes=None, steps=steps, validation_starts=at.validation_starts)
    dynamics.blueprint = replace(dynamics.blueprint, config=as_run)
    return model


def _fingerprint(origin: Origin) -> dict[str, Any]:
    data, source = origin.data, origin.source
    seen = fingerprint(data.states)
    if data.forcing is not None:
        seen["forcing_sha256"] = fingerprint(data.forcing)["sha256"]
    if source is None:
        return seen
    if is_packaged(source):
        return seen | {"simulated_sha256": source.seen["sha256"]}  # Real weather of its nominal dates is unseen.
    return seen | {"before": source.seen if source.layout == data.states.layout else _by_date_alone(source.seen)}


def _by_date_alone(seen: dict[str, Any]) -> dict[str, Any]:
    """The fingerprint without its values, which cannot be compared in another layout. Equal ones are no evidence."""
    if not seen:
        return seen
    zeros = base64.b64encode(bytes(len(base64.b64decode(seen["probes"])))).decode()
    return seen | {"probes": zeros, "before": _by_date_alone(seen.get("before", {}))}


def _introduction(model: Model, training: Period) -> str:
    blueprint, layout, calendar = model.dynamics.blueprint, model.layout, model.layout.calendar
    rows, columns = layout.grid.shape
    pairs = training.states.windows(model.interval, 1, "training")
    lines = [
        f"Training {', '.join(layout.channels)} on a {rows}x{columns} grid, on {model.dynamics.device}: "
        f"{len(pairs):,} pairs {show_duration(model.interval)} apart, {calendar.span(training.states.times)}.",
        f"Validation starts at {calendar.show(model.split.valid_from)}, "
        f"and the test period at {calendar.show(model.split.test_from)}.",
        f"Static fields: {', '.join(blueprint.static) or 'none'}.",
        f"Bounds: {describe_bounds(blueprint.bounds, layout)}.",
    ]
    if layout.masked:
        lines.append(f"Masked: {1 - layout.valid.mean():.1%} of the cells.")
    if blueprint.forcing is not None:
        lines.append(f"Forcing: {', '.join(blueprint.forcing.channels)}.")
    if model.config.boundary:
        lines.append(f"Boundary: the outer {model.config.boundary} cells follow the data.")
    return "\n".join(lines)


def _check_same_run(
    model: Model, record: dict[str, Any], weights: dict[str, torch.Tensor], folder: Path | None
) -> None:
    ours, theirs = asdict(model.config), asdict(Config.from_json(record["config"]))
    if changed := [name for name in ours if name != "device" and ours[name] != theirs[name]]:
        name = changed[0]
        raise ValueError(f"The run in {folder} has {name} {theirs[name]}, so it cannot resume with {ours[name]}.")
    static = model.dynamics.conditioning.static.cpu()
    if record["seen"] != model.seen or not torch.equal(static, weights["conditioning.static"]):
        raise ValueError(
            f"The run in {folder} began with other data, static fields or model to go on from. Give the same."
        )
