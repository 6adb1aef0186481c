"""The channels of a result: a layout's own, and after them each SQG-like variable pooled over its surfaces."""

from typing import Any

import numpy as np

from ..data.layout import Layout, Variable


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
    return {
        "channel": layout.channels + [variable.name for variable in pooled],
        "unit": ("channel", layout.units + [variable.units for variable in pooled]),
        "pooled_in": ("channel", [pools.get(name, "") for name in layout.channels] + [""] * len(pooled)),
        "field": layout.channels,
        "y": ("y", np.array(grid.y), {"units": "degrees_north"} if grid.spherical else {}),
        "x": ("x", np.array(grid.x), {"units": "degrees_east"} if grid.spherical else {}),
    }
