"""Arrays of (channel, y, x) as a dataset again, with the names, coordinates and attributes of a user's data."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from .grid import Positions
from .lazy import as_slice
from .levels import OWN_KIND, OWN_LEVELS
from .names import named_levels, units_of
from .plane import ANGLE_ATTRS, angle_names, grid_coordinates, mapping_name, plain_attrs
from .reader import Feed
from .roles import stated


def label(
    values: np.ndarray,
    dims: Sequence[str],
    feeds: list[Feed],
    positions: Positions,
    units: list[str],
    places: dict[str, xr.Variable] | None = None,
) -> xr.Dataset:
    """`values`, shaped (*dims, channel, *positions) and in `units`, as the fields that `feeds` would read them from.

    If the values are not on the fields' grid, `places` holds their coordinates.
    """
    by_channel = np.moveaxis(values, len(dims), 0)
    restore = {dim: as_slice(np.argsort(order)) for dim, order in positions.items()}
    levels = [named_levels(feed.field) for feed in feeds]
    # A scalar coordinate belongs to all of a dataset's fields, so two different ones become attributes.
    scalars = {each.name for each in levels if each.dim is None and each.name is not None}
    fields = {}
    for feed, own in zip(feeds, levels, strict=True):
        source = feed.field
        used = sorted({level for other in feeds if other.level_dim == feed.level_dim for level in other.levels})
        block = np.full((len(used), *by_channel.shape[1:]), np.nan, values.dtype)
        for channel, level, (scale, offset) in zip(feed.channels, feed.levels, feed.conversions, strict=True):
            block[used.index(level)] = (by_channel[channel] - offset) / scale

        attrs = described(source, units_of(source) or units[feed.channels[0]])
        attrs |= {key: source.attrs[key] for key in (OWN_LEVELS, OWN_KIND) if key in source.attrs}
        if len(set(feed.levels)) < len(used) or (own.values and own.dim is None and len(scalars) > 1):
            attrs |= own.attrs(feed.levels)
        if feed.level_dim is None:
            field = xr.DataArray(block[0], dims=[*dims, *positions], attrs=attrs)
        else:
            field = xr.DataArray(block, dims=[feed.level_dim, *dims, *positions], attrs=attrs)
            source = source.isel({feed.level_dim: used})

        spatial = [dim for dim in source.dims if dim == feed.level_dim or dim in positions]
        coordinates = _coordinates(source, spatial, scalars if len(scalars) == 1 else set(), on_grid=places is None)
        if (mapping := mapping_name(source)) in coordinates:
            field.attrs["grid_mapping"] = mapping
        field = field.isel(restore).transpose(*dims, *spatial, ...)
        fields[source.name] = field.assign_coords(coordinates).assign_coords(places or {})
    return xr.Dataset(fields).drop_encoding()


def described(field: xr.DataArray, units: str) -> dict[str, Any]:
    """The attributes that say what a field is. cfgrib's standard name "unknown" is none of CF's."""
    attrs = {"units": units, "long_name": stated(field, "long_name"), "standard_name": stated(field, "standard_name")}
    return {key: text for key, text in attrs.items() if text not in ("", "unknown")}


def _coordinates(
    field: xr.DataArray, spatial: list[Hashable], scalars: set[Any], on_grid: bool
) -> dict[Hashable, xr.Variable]:
    """The field's coordinates along the dimensions `spatial`, those of `scalars` that it has, and its grid's."""
    variables = grid_coordinates(field) if on_grid else {}
    for name, variable in field.coords.variables.items():
        if set(variable.dims) <= set(spatial) and (variable.dims or name in scalars):
            variables[name] = variable
    angles = dict(zip(angle_names(field) or (), ANGLE_ATTRS.values(), strict=False))
    coordinates = {}
    for name, variable in variables.items():
        values = np.int32(0) if name == mapping_name(field) else variable.values  # A mapping's value means nothing.
        coordinates[name] = xr.Variable(variable.dims, values, angles.get(name, {}) | plain_attrs(variable))
    return coordinates
