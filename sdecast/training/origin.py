"""Where a run's weights come from: nowhere, a model that it is told to go on from, or the packaged globe."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import xarray as xr

from ..config.settings import UNRECORDED, Config
from ..data.grid import GridMismatch
from ..model.model import Model
from ..nets.blueprint import chosen_for, is_globe
from ..nets.forecaster import Forecaster
from . import pretrained
from .adapting import KEPT, NETWORKS, Static, adapted, copied, shared_channels
from .period import Period
from .setup import from_scratch, open_periods, static_fields


@dataclass(frozen=True)
class Origin:
    """A model that is ready to learn, the data before its test period, and the model that it goes on from.

    `remark` tells the user of a start that they did not name.
    """

    dynamics: Forecaster
    data: Period
    source: Model | None
    remark: str | None = None


def inherited(model: Model | None) -> Config:
    """The default settings, with the networks of a `model` to go on from."""
    if model is None:
        return Config()
    names = NETWORKS if model.config.subsets else ("variables", *KEPT)
    return Config(**{name: getattr(model.config, name) for name in names})


def origin_of(
    data: xr.Dataset,
    config: Config,
    static: Static,
    source: Model | None,
    resumed: dict[str, Any] | None,
    device: torch.device,
) -> Origin:
    """The start of a run. One that is `resumed` keeps the automatic choices in its record."""
    if resumed is not None:
        stored = Config.from_json(resumed["config"])
        automatic = [name for name in UNRECORDED if getattr(config, name) is None]
        config = replace(config, **{name: getattr(stored, name) for name in automatic})

    if source is not None:
        config = replace(config, pretrained=False)
        if pretrained.is_packaged(source):
            config = pretrained.without_matching(config)
    elif config.pretrained:
        source = pretrained.globe()
        config = pretrained.settings_for(config)
    asked, config = config, replace(config, pretrained=bool(config.pretrained))

    if source is not None and _goes_on_unchanged(source, data, config, static):
        config, split, whole = open_periods(data, config, source.dynamics.blueprint, device)
        return Origin(copied(source.dynamics, config, split, whole.cut(split.valid_from)[0]), whole, source)
    if source is not None and not source.config.subsets:
        config = replace(config, variables=config.variables or source.layout.names)
    config, split, whole = open_periods(data, config, None, device)
    training, validation = whole.cut(split.valid_from)
    if source is not None:
        return Origin(adapted(source.dynamics, data, config, split, training, static, resumed), whole, source)

    layout = training.states.layout
    fresh = from_scratch(data, config, split, training, static_fields(data, layout, static), resumed)
    if not pretrained.may_suit(asked, layout) or not shared_channels(pretrained.globe().layout, layout, data):
        return Origin(fresh, whole, None)
    globe = pretrained.globe()
    config = chosen_for(pretrained.settings_for(asked), layout)
    taught = adapted(globe.dynamics, data, config, split, training, static, resumed)
    wins, remark = pretrained.trial(taught.to(device), fresh.to(device), validation)
    return Origin(taught, whole, globe, remark) if wins else Origin(fresh, whole, None, remark)


def _goes_on_unchanged(source: Model, data: xr.Dataset, config: Config, static: Static) -> bool:
    """A model that was trained on subsets is made to be adapted, and takes even its climate from the new data."""
    if source.config.subsets or static is not None:
        return False
    if config.variables not in (None, source.config.variables, source.layout.names):
        return False
    try:
        source.layout.reader(data)
    except GridMismatch:
        if not is_globe(source.layout.grid):
            raise
        return False
    return True
