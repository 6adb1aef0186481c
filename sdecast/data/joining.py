"""Joining what many files hold into one lazy dataset, on their timestamps, positions and levels."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

from ..config.times import Calendar
from .axes import check_distinct, dates_of, time_name
from .grid import Grid
from .lazy import Indices, as_slice, block, lazy, merge_versions
from .levels import KINDS, OWN_KIND, OWN_LEVELS, Levels, levels_of
from .names import Place, conversion_of, named_levels, units_of
from .opening import File, naming
from .plane import grid_coordinates, horizontal_dims
from .reader import PERIODS
from .values import Holes, range_attrs

Stacks = dict[Hashable, tuple[Levels, xr.Variable]]  # for each level dimension of the result, its levels and coordinate


@dataclass(frozen=True)
class Piece:
    """What one file holds of one variable."""

    file: File
    data: xr.Dataset
    field: xr.DataArray
    place: Place


@dataclass(frozen=True)
class _Part:
    """A piece on the result's grid and levels, with no coordinates but those of its other dimensions."""

    field: xr.DataArray
    dates: np.ndarray
    holes: Holes


def join(pieces: dict[str, list[Piece]]) -> xr.Dataset:
    """Each variable in time order, at the times that all have, in the layout of the first piece."""
    first = next(iter(pieces.values()))[0]
    with naming(first.file):
        time, grid = time_name(first.data), Grid.of(first.data)
        order = grid.positions_in(first.data)
    stacks: Stacks = {}
    fields = {}
    for name, own in pieces.items():
        parts = []
        for piece in own:
            with naming(piece.file):
                field = _reordered(_own_levels(piece), grid.positions_in(piece.data), order)
                field = _on_shared_levels(field, stacks)
                if (own_time := time_name(piece.data)) in field.dims and own_time != time:
                    field = field.rename({own_time: time})
                parts.append(_Part(field, dates_of(piece.data), Holes.of(piece.field)))
        with naming(*(piece.file for piece in own)):
            fields[name] = _concatenate(name, parts, time, tuple(order))
    with naming(*{piece.file: None for own in pieces.values() for piece in own}):
        data = xr.merge(_at_shared_times(fields, time), join="exact", compat="minimal")
    return data.drop_attrs(deep=False).assign_coords(grid_coordinates(first.data)).assign_attrs(first.data.attrs)


def on_grid_of(like: xr.Dataset, field: xr.DataArray) -> xr.DataArray:
    """The field with the names and order that `like` has for its grid, and none of its own coordinates for that."""
    grid = Grid.of(like)
    return _reordered(field, grid.positions_in(field), grid.positions_in(like))


def _reordered(field: xr.DataArray, theirs: Indices, ours: Indices) -> xr.DataArray:
    pairs = dict(zip(theirs, ours, strict=True))
    field = field.drop_vars([name for name, each in field.coords.items() if set(each.dims) & set(pairs)])
    field = field.isel({old: as_slice(theirs[old][np.argsort(ours[new])]) for old, new in pairs.items()})
    return field.rename({old: new for old, new in pairs.items() if old != new})


def _own_levels(piece: Piece) -> xr.DataArray:
    """The piece with no scalar or time coordinate, since a dataset shares those among its fields.

    Downloads differ in such things as expver, and each file may hold a single level of its own.
    """
    time, field, levels = time_name(piece.data), merge_versions(piece.field), named_levels(piece.field)
    stale = ("valid_range", "coordinates", "cell_measures", "_FillValue", "missing_value")
    attrs = {key: value for key, value in field.attrs.items() if key not in stale} | range_attrs(piece.field)
    if piece.place.index is not None:
        field = field.isel({levels.dim: piece.place.index}, missing_dims="ignore")
        attrs = {key: value for key, value in attrs.items() if key not in (OWN_LEVELS, OWN_KIND)}
    elif len(levels.values) == 1:
        attrs |= levels.attrs([0])
    if units := units_of(field):
        attrs["units"] = units
    kept = (time, "trajectory", *horizontal_dims(piece.data))
    field = field.squeeze([dim for dim, size in field.sizes.items() if size == 1 and dim not in kept])
    field = field.drop_vars([name for name, each in field.coords.items() if not each.dims or time in each.dims])
    field.attrs = attrs
    return field


def _on_shared_levels(field: xr.DataArray, stacks: Stacks) -> xr.DataArray:
    """Fields with the same levels share a dimension. Other levels get another."""
    levels = levels_of(field)
    if levels.dim is None:
        return field
    alike = (
        dim for dim, (own, _) in stacks.items() if (own.kind, set(own.values)) == (levels.kind, set(levels.values))
    )
    if (dim := next(alike, None)) is None:
        dim = f"{levels.dim}_{len(stacks) + 1}" if levels.dim in stacks else levels.dim
        coordinate = (
            field[dim].variable if dim == levels.name else xr.Variable([dim], list(levels.values), KINDS[levels.kind])
        )
        stacks[dim] = levels, coordinate
    shared, coordinate = stacks[dim]
    field = field.isel({levels.dim: as_slice(np.array([levels.values.index(level) for level in shared.values]))})
    field = field.drop_vars([name for name, each in field.coords.items() if levels.dim in each.dims])
    return field.rename({levels.dim: dim} if levels.dim != dim else {}).assign_coords({dim: coordinate})


def _concatenate(name: str, parts: list[_Part], time: Hashable, plane: tuple[Hashable, ...]) -> xr.DataArray:
    """One variable in time order, from files that hold different times. Each is decoded and converted by itself."""
    first, fields = parts[0].field, [part.field for part in parts]
    levels = map(levels_of, fields)
    if (
        len({(frozenset({*each.dims, time}), own.values, own.kind) for each, own in zip(fields, levels, strict=True)})
        > 1
    ):
        raise ValueError(
            f"{name!r} has other levels or dimensions in one file than in another. "
            "Pick single levels by name, such as z500."
        )
    xr.align(*fields, join="exact", exclude=[time], copy=False)
    calendar = Calendar(Calendar.of(parts[0].dates[:1]).name)
    times = np.concatenate([calendar.times(part.dates) for part in parts])
    check_distinct(times, calendar)
    order, counts = np.argsort(times), [len(part.dates) for part in parts]
    owners = np.repeat(np.arange(len(parts)), counts)[order]
    positions = np.concatenate([np.arange(count) for count in counts])[order]

    attrs = dict(first.attrs)
    if units := next(filter(None, map(units_of, fields)), ""):
        attrs["units"] = units
    if periods := {period for field in fields for period in np.atleast_1d(field.attrs.get(PERIODS, []))}:
        attrs[PERIODS] = sorted(periods)
    if len({str(range_attrs(field)) for field in fields}) > 1:  # Each file's own range is applied as it is read.
        attrs = {key: value for key, value in attrs.items() if key not in ("valid_min", "valid_max")}
    sources = [(part.field.variable, part.holes, conversion_of(part.field, units)) for part in parts]
    sizes = {**({} if time in first.dims else {time: 1}), **first.sizes, time: len(times)}
    variable = lazy(sizes, partial(_read_parts, sources, time, plane, owners, positions), attrs)
    dates = xr.Variable([time], calendar.dates(times[order]), {} if time == "time" else {"standard_name": "time"})
    joined = xr.DataArray(variable, {**first.coords, time: dates}, name=name)
    joined.encoding = {key: value for key, value in first.encoding.items() if key == "preferred_chunks"}
    return joined


def _read_parts(
    sources: list[tuple[xr.Variable, Holes, tuple[float, float]]],
    time: Hashable,
    plane: tuple[Hashable, ...],
    owners: np.ndarray,
    positions: np.ndarray,
    indices: Indices,
) -> np.ndarray:
    """`owners` and `positions` say for each of the result's times which source holds it, and where."""
    values, dims = np.empty([len(each) for each in indices.values()], np.float32), list(indices)
    before = (slice(None),) * dims.index(time)
    owners, positions = owners[indices[time]], positions[indices[time]]
    for owner in np.unique(owners):
        variable, holes, (scale, offset) = sources[owner]
        found = block(variable, {**indices, time: positions[owners == owner]})
        found = holes.blank(found, tuple(map(dims.index, plane)))
        values[*before, owners == owner] = found if (scale, offset) == (1, 0) else found * np.float64(scale) + offset
    return values


def _at_shared_times(fields: dict[str, xr.DataArray], time: Hashable) -> list[xr.DataArray]:
    """The fields at the times that all have. Monthly ones meet by their months, wherever in them their dates lie."""
    dates = [field[time].values for field in fields.values()]
    calendars = list(map(Calendar.of, dates))
    calendar = calendars[0] if all(each.monthly for each in calendars) else Calendar(calendars[0].name)
    times = list(map(calendar.times, dates))
    shared = times[0][np.all([np.isin(times[0], each) for each in times], axis=0)]
    if not len(shared):
        raise ValueError(f"The variables {', '.join(fields)} have no time in common.")
    indices = [as_slice(np.searchsorted(each, shared)) for each in times]
    chosen = [field.isel({time: own}) for field, own in zip(fields.values(), indices, strict=True)]
    return [field.assign_coords({time: chosen[0][time].variable}) for field in chosen]
