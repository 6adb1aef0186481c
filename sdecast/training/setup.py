"""From a dataset and settings to the periods to learn from, and a model that is ready to learn."""

import math
from typing import Any

import numpy as np
import torch
import xarray as xr

from ..config.settings import Config
from ..config.times import DAY, HOUR
from ..data.axes import spread_evenly, times_of
from ..data.layout import Layout
from ..data.opening import Paths
from ..data.series import Series, Split, statistics
from ..data.static import read_static, static_of
from ..nets.blueprint import Blueprint, choices_in, chosen_for
from ..nets.build import build
from ..nets.forecaster import Forecaster
from ..storage import ranks
from ..storage.sizes import require_memory
from .guide import fit_guide
from .period import Period
from .ranges import find_bounds


def open_periods(
    data: xr.Dataset, config: Config, source: Blueprint | None, device: torch.device
) -> tuple[Config, Split, Period]:
    """The settings with their automatic choices, the split, and the data before the test period."""
    layout, forcing = _layouts(data, config) if source is None else (source.layout, source.forcing)
    config, calendar = chosen_for(config, layout), layout.calendar
    _check_boundary(config.boundary, layout)
    times = times_of(data, calendar)
    split = Split.of(times, config.valid_from, config.test_from, calendar)
    if (count := (times < split.valid_from).sum()) < 2:
        raise ValueError(
            f"Training needs two or more times before valid_from ({calendar.show(split.valid_from)}), "
            f"but the data, which run from {calendar.span(times)}, have {count}."
        )
    _check_size(layout, config, device)
    times = times[times < split.test_from]
    states = Series.open(data, layout, times, exact_mask=source is None)
    driving = None if forcing is None else Series.open(data, forcing, times, exact_mask=source is None)
    return config, split, Period(states, driving, config.boundary > 0)


def _layouts(data: xr.Dataset, config: Config) -> tuple[Layout, Layout | None]:
    """Those of the state and of the forcing."""
    if not config.forcing:
        return Layout.of(data, config.variables, config.periodic), None
    forcing = Layout.of(data, config.forcing, config.periodic)
    if config.variables is None:
        data = data.drop_vars([str(feed.field.name) for feed in forcing.feeds(data)])
    layout = Layout.of(data, config.variables, config.periodic)
    if both := set(layout.names) & set(forcing.names):
        raise ValueError(f"{min(both)!r} is among both the variables and the forcing. Leave it out of one.")
    return layout, forcing


def _check_boundary(cells: int, layout: Layout) -> None:
    if not cells:
        return
    rim, (rows, columns) = layout.grid.rim(cells), layout.grid.shape
    if not (rim & layout.valid).any((1, 2)).all():
        raise ValueError(f"boundary is {cells}, but the grid has no edge with values: it wraps, or its edge is masked.")
    if not (~rim & layout.valid).any((1, 2)).all():
        raise ValueError(f"boundary is {cells}, which leaves no cell of the {rows}x{columns} grid to forecast.")


def _check_size(layout: Layout, config: Config, device: torch.device) -> None:
    floats_per_cell = 40.0 * len(layout.channels)
    for network in config.drift, config.posterior:
        for level, width in enumerate(network.widths if network.kind != "none" else ()):
            floats_per_cell += 12 * network.blocks * width / 4**level  # what two blocks keep for the backward pass
    size = 4 * config.batch_size / ranks.count() * math.prod(layout.grid.shape) * floats_per_cell
    require_memory(size, f"A batch of {config.batch_size:,}", "Lower batch_size, or coarsen the grid.", device)


def from_scratch(
    data: xr.Dataset,
    config: Config,
    split: Split,
    training: Period,
    static: tuple[tuple[str, ...], np.ndarray],
    resumed: dict[str, Any] | None,
    unit_hours: float | None = None,
) -> Forecaster:
    """A new model with the statistics of the training period. A `resumed` run keeps the choices in its record."""
    states, layout = training.states, training.states.layout
    interval = states.interval()
    names, fields = static
    if resumed is None:
        bounds = find_bounds(states, layout.ranges_in(data), config.bounds or {})
        choices: dict[str, Any] = {"bounds": bounds, "daily": bool(interval < DAY)}
    else:
        choices = choices_in(resumed)
    forcing = None if training.forcing is None else training.forcing.layout
    unit_hours = unit_hours or float(interval / HOUR)
    dynamics = build(Blueprint(config, layout, split, interval, unit_hours, names, forcing, **choices))
    dynamics.conditioning.fit_static(fields)
    dynamics.conditioning.fit_seasons(states.times, interval)

    normaliser, pairs = dynamics.normaliser, states.windows(interval, 1, "training")
    warped = states.mapped(lambda values: normaliser.warped(torch.from_numpy(values)).numpy())
    mean, std, change = statistics(warped, pairs, layout)
    sample = states.take(pairs[spread_evenly(len(pairs), 16)], 0)[:, 0]
    normaliser.fit(states.moments() if normaliser.warps else (mean, std), (mean, std), change, sample)
    if training.forcing is not None:
        _fit_forcing(dynamics, training.forcing)
    if config.boundary:
        fit_guide(dynamics, states)
    fit_envelope(dynamics, states)
    return dynamics


def fit_envelope(dynamics: Forecaster, states: Series) -> None:
    if dynamics.envelope is not None:
        normaliser = dynamics.normaliser
        blocks = (normaliser.encode(torch.from_numpy(block[:, 0])) for block in states.sample())
        dynamics.envelope.fit(blocks, normaliser.usual())


def static_fields(
    data: xr.Dataset, layout: Layout, static: Paths | xr.Dataset | None
) -> tuple[tuple[str, ...], np.ndarray]:
    """Those given, or else those in the data, and after them each distinct mask."""
    used = np.asarray(layout.valid.any(0))
    if static is None:
        names, fields = static_of(data, layout.grid, used=used)
    else:
        names, fields = read_static(static, layout.grid, used=used)
    masks: dict[bytes, int] = {}
    for channel, valid in enumerate(layout.valid):
        if not valid.all():
            masks.setdefault(valid.tobytes(), channel)
    mask_names = [f"the mask of {layout.channels[channel]}" for channel in masks.values()]
    return (*names, *mask_names), np.concatenate([fields, layout.valid[list(masks.values())]])


def _fit_forcing(dynamics: Forecaster, forcing: Series) -> None:
    mean, std = forcing.moments()
    cells: dict[str, Any] = {"axis": (1, 2), "keepdims": True, "where": forcing.layout.valid}
    spread = np.sqrt(mean.var(**cells) + np.square(std).mean(**cells))
    if not spread.all():
        name = forcing.layout.channels[spread.argmin()]
        raise ValueError(f"The forcing {name!r} has one value throughout the training period. Leave it out.")
    dynamics.given.forcing_mean.copy_(torch.from_numpy(mean.mean(**cells)))
    dynamics.given.forcing_std.copy_(torch.from_numpy(spread))
