"""Making a trained model ready to learn from other data."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ..config.settings import Config
from ..data.fields import fields_of
from ..data.grid import Grid
from ..data.layout import Layout, Variable
from ..data.names import conversion_of
from ..data.opening import Paths
from ..data.regrid import Regridder
from ..data.series import Split
from ..nets.blueprint import Blueprint, is_globe
from ..nets.build import build
from ..nets.dynamics import Dynamics
from ..nets.forecaster import Forecaster
from ..nets.sphere import SphereTransport
from ..nets.transfer import Match, carry_over
from .period import Period
from .setup import fit_envelope, from_scratch, static_fields

NETWORKS = ("periodic", "method", "transport", "drift", "mirror", "posterior", "terms", "noise", "correlated")
KEPT = (*NETWORKS, "pairs", "memory", "envelope", "forcing", "boundary", "bounds")
"""The settings that a model decides for a run that goes on with its own variables and grid."""

Static = Paths | xr.Dataset | None


def _require_same(names: tuple[str, ...], config: Config, source: Config) -> None:
    for name in names:
        if (ours := getattr(config, name)) != (theirs := getattr(source, name)):
            raise ValueError(f"{name} is {ours}, but the model to go on from has {theirs}. Leave it out.")


def copied(source: Forecaster, config: Config, split: Split, training: Period) -> Forecaster:
    """`source` for other data of its own layout, whose interval may differ."""
    _require_same(KEPT, config, source.blueprint.config)
    dynamics = build(replace(source.blueprint, config=config, split=split, interval=training.states.interval()))
    dynamics.take_over(source)
    dynamics.conditioning.fit_seasons(training.states.times, dynamics.blueprint.interval)
    fit_envelope(dynamics, training.states)
    return dynamics


def adapted(
    source: Forecaster,
    data: xr.Dataset,
    config: Config,
    split: Split,
    training: Period,
    static: Static,
    resumed: dict[str, Any] | None,
) -> Forecaster:
    """A model of the training period's variables and grid, with what `source` knows of them."""
    theirs, layout = source.blueprint, training.states.layout
    if not isinstance(source, Dynamics) or not _adaptable(theirs):
        raise ValueError(
            "The model to go on from keeps its own variables, grid and static fields. Only an SDE with the default "
            "kind of networks, no forcing or boundary, and a grid that does not wrap in y can change them."
        )
    _require_same(tuple(name for name in NETWORKS if name != "mirror"), config, theirs.config)
    if layout.grid != theirs.layout.grid and not (is_globe(layout.grid) and is_globe(theirs.layout.grid)):
        raise ValueError("The data lie on another grid than the model to go on from, and only global grids may differ.")
    matches = shared_channels(theirs.layout, layout, data)
    if not matches:
        raise ValueError(
            f"The model to go on from forecasts {', '.join(theirs.layout.channels)}, and none of these is among "
            f"the variables, {', '.join(layout.channels)}. Train from scratch."
        )
    if isinstance(source.transport, SphereTransport):
        config = replace(config, pairs=source.transport.pairs)
    fields = _joined_static(source, layout.grid, *static_fields(data, layout, static))
    ours = from_scratch(data, config, split, training, fields, resumed, theirs.unit_hours)
    assert isinstance(ours, Dynamics)
    # Each model warps a channel by its own data, so weights for such a channel mean nothing to the other.
    plain = {
        channel: match
        for channel, match in matches.items()
        if str(channel) not in ours.normaliser.warps and str(match.channel) not in source.normaliser.warps
    }
    carry_over(copy.deepcopy(source).cpu(), ours, plain)
    ours.conditioning.seasons.copy_(source.conditioning.seasons)
    ours.conditioning.fit_seasons(training.states.times, ours.blueprint.interval)
    fit_envelope(ours, training.states)
    return ours


def _adaptable(blueprint: Blueprint) -> bool:
    return not (blueprint.driven or blueprint.config.drift.kind == "paper" or all(blueprint.layout.grid.periodic))


def shared_channels(theirs: Layout, ours: Layout, data: xr.Dataset) -> dict[int, Match]:
    """Our channels that the source has too, under whatever names, levels and units `data` hold them."""
    fields = fields_of(data)
    places = [place for variable in ours.variables for place in variable.places(fields)]
    channel_at = {(place.name, place.index or 0): channel for channel, place in enumerate(places)}
    singles = [
        Variable(variable.name, variable.units, () if level is None else (level,), variable.level_kind)
        for variable in theirs.variables
        for level in variable.levels or [None]
    ]
    matches = {}
    for channel, single in enumerate(singles):
        try:
            [place] = single.places(fields)
            factor = conversion_of(fields[place.name], single.units)[0]
        except ValueError:  # The data lack it, or hold something of another kind under its name.
            continue
        if (own := channel_at.get((place.name, place.index or 0))) is not None:
            matches[own] = Match(channel, factor)
    return matches


def _joined_static(
    source: Forecaster, grid: Grid, names: tuple[str, ...], fields: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray]:
    """The source's static fields on `grid`, and then ours. One of ours replaces the source's of the same name."""
    kept = source.conditioning.static.cpu().numpy()
    if len(kept) and grid != source.layout.grid:
        kept = Regridder(source.layout.grid, grid)(kept)
    joined = dict(zip(source.blueprint.static, kept, strict=True)) | dict(zip(names, fields, strict=True))
    return tuple(joined), np.array(list(joined.values()), np.float32).reshape(-1, *grid.shape)
