"""The channels of a result: a layout's own, and after them each SQG-like variable pooled over its surfaces."""

from typing import Any

import numpy as np

from ..data.layout import Layout, Variable
from ..data.names import identify
from ..data.plane import ANGLE_ATTRS


def pooled_variables(layout: Layout) -> list[Variable]:
    """Levels of the atmosphere differ too much in size to be pooled, but the surfaces of a periodic plane do not."""
    return [variable for variable in layout.variables if len(variable.levels) > 1 and all(layout.grid.periodic)]


def pooling(layout: Layout) -> np.ndarray:
    """The matrix, (result's channel, layout's channel), that appends the pooled means."""
    pools = [np.isin(layout.channels, each.channels) / len(each.channels) for each in pooled_variables(layout)]
    return np.vstack([np.eye(len(layout.channels)), *pools])


def coordinates(layout: Layout) -> dict[str, Any]:
    """Scores lie along `channel`. Maps cannot be pooled, and lie along `field`."""
    pooled, grid = pooled_variables(layout), layout.grid
    pools = {channel: variable.name for variable in pooled for channel in variable.channels}
    y_attrs, x_attrs = ANGLE_ATTRS.values() if grid.spherical else ({}, {})
    coordinates: dict[str, Any] = {
        "channel": layout.channels + [variable.name for variable in pooled],
        "unit": ("channel", layout.units + [variable.units for variable in pooled]),
        "pooled_in": ("channel", [pools.get(name, "") for name in layout.channels] + [""] * len(pooled)),
        "field": layout.channels,
        "y": ("y", np.array(grid.y), y_attrs),
        "x": ("x", np.array(grid.x), x_attrs),
    }
    if grid.cells:
        for name, angles in zip(ANGLE_ATTRS, grid.latlon(), strict=True):
            coordinates[name] = (("y", "x"), angles.astype(np.float32), ANGLE_ATTRS[name])
    return coordinates


def channels_named(layout: Layout, name: str) -> list[int]:
    """The layout's channels that `name` stands for: a channel, a variable, or any other name of one, such as z500."""
    owners = [(variable, level) for variable in layout.variables for level in variable.levels or [None]]
    found = [index for index, (variable, _) in enumerate(owners) if name in (variable.name, layout.channels[index])]
    quantity, wanted = identify(name)
    for index, (variable, level) in enumerate([] if found else owners):
        own_quantity, named = identify(variable.name)
        pressure = level if named is None and variable.level_kind in ("", "pressure") else named
        if own_quantity == quantity and wanted in (None, pressure):
            found.append(index)
    if not found:
        raise ValueError(f"{name!r} is not among the forecasts' variables, which are {', '.join(layout.channels)}.")
    return found
