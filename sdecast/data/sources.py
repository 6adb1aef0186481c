"""Many files as one dataset: picking variables by short name, joining on timestamps, and thinning."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

from ..config.times import Duration, commonest_step, parse_duration, show_duration
from .axes import TIME, fields_of, time_name, times_of
from .grid import Grid, find_name, horizontal_dims
from .lazy import Indices, as_slice, block, lazy, merge_versions
from .names import OWN_LEVELS, Place, conversion_of, identify, levels_of, locate, missing, split_names, units_of
from .opening import File, Paths, find_files, naming, open_parts
from .static import static_fields
from .store import is_prepared


@dataclass(frozen=True)
class _Piece:
    """What one file holds of one variable."""

    file: File
    data: xr.Dataset
    place: Place

    @property
    def field(self) -> xr.DataArray:
        return self.data[self.place.name]


def open_data(
    paths: Paths, variables: Sequence[str] | None = None, every: Duration | None = None, keep_names: bool = False
) -> xr.Dataset:
    """Open weather data lazily, as one dataset in the layout and units of the first file.

    Args:
        paths: NetCDF and GRIB files, Zarr stores, folders, glob patterns or URLs of Zarr stores. They may divide the
            data by time, by variable or both. Variables are joined on the times that all have.
        variables: The files' own names, or short ones such as z500 and t2m. By default, all that vary in time.
        every: Keep only times this far apart, such as "6h".
        keep_names: Return the fields that hold `variables` as the files name them, if the files agree.

    Returns:
        The variables, and the land-sea mask and orography if the files have them.
    """
    files = find_files(paths, split_names(variables or ()))
    parts = [(file, part) for file in files for part in open_parts(file)]
    pieces = _find_pieces([(file, part) for file, part in parts if find_name(part, TIME)] or parts, variables)
    if keep_names:
        pieces = _as_stored(pieces)
    first = next(iter(pieces.values()))[0]
    if all(len(own) == 1 and own[0].data is first.data and own[0].place == Place(name) for name, own in pieces.items()):
        with naming(first.file):
            times_of(first.data)
            data = xr.Dataset({name: merge_versions(first.data[name]) for name in pieces}, attrs=first.data.attrs)
    else:
        data = _join(pieces, first)
    for file, part in parts if time_name(data) in data.dims else ():
        with naming(file):
            for name, field in static_fields(part).items():
                if name not in data and (is_prepared(part) or identify(name)[0] in ("lsm", "orography")):
                    data[name] = _on_grid_of(data, field.reset_coords(drop=True))
    return data if every is None else thin(data, every)


def thin(data: xr.Dataset, every: Duration) -> xr.Dataset:
    """The times that lie a multiple of `every` after the first midnight or, if none does, after the first time."""
    step, times = parse_duration(every, "every"), times_of(data)
    interval = commonest_step(times) if len(times) > 1 else step
    if not step or step % interval:
        raise ValueError(f"every is {every!r}, but must be a multiple of the data's step, {show_duration(interval)}.")
    for start in times.min().astype("M8[D]"), times.min():
        if len(kept := np.flatnonzero((times - start) % step == np.timedelta64(0, "s"))):
            break
    return data.isel({time_name(data): as_slice(kept)}, missing_dims="ignore")


def _find_pieces(parts: list[tuple[File, xr.Dataset]], variables: Sequence[str] | None) -> dict[str, list[_Piece]]:
    contents = []
    for file, data in parts:
        with naming(file):
            contents.append(fields_of(data))
    available = {name: field for fields in contents for name, field in fields.items()}
    pieces: dict[str, list[_Piece]] = {}
    asked = split_names(variables or (), available)
    for name in dict.fromkeys(found for each in asked for found in _with_levels(each, available)) or available:
        for (file, data), fields in zip(parts, contents, strict=True):
            with naming(file):
                if (variables or name in fields) and (place := locate(fields, name)):
                    pieces.setdefault(name, []).append(_Piece(file, data, place))
        if name not in pieces:
            with naming(*dict(parts)):
                raise missing(available, name)
    if not pieces:
        with naming(*dict(parts)):
            raise ValueError("No variable varies in both time and space.")
    return pieces


def _with_levels(name: str, available: Collection[str]) -> list[str]:
    """`name` or, if the files give each of its levels a field of its own, those: z500 and z850 for z."""
    quantity, level = identify(name)
    alike = {other: identify(other)[1] for other in available if identify(other)[0] == quantity}
    return list(alike) if level is None and alike and None not in alike.values() else [name]


def _as_stored(pieces: dict[str, list[_Piece]]) -> dict[str, list[_Piece]]:
    """The whole fields under their own names, unless those differ between files or cannot share a dataset."""
    stored = [{(piece.place.name, frozenset(levels_of(piece.field)[1])) for piece in own} for own in pieces.values()]
    kinds = set().union(*stored)
    stacks = {levels for _, levels in kinds if len(levels) > 1}
    if any(len(own) > 1 for own in stored) or len(dict(kinds)) < len(kinds) or len(stacks) > 1:
        return pieces
    return {own[0].place.name: [_Piece(p.file, p.data, Place(p.place.name)) for p in own] for own in pieces.values()}


def _join(pieces: dict[str, list[_Piece]], first: _Piece) -> xr.Dataset:
    time, fields = time_name(first.data), {}
    stacked: xr.DataArray | None = None  # the first field with several levels
    for name, own in pieces.items():
        parts = []
        for piece in own:
            with naming(piece.file):
                part = _on_grid_of(first.data, _standing_alone(piece, time))
                if len(levels_of(part)[1]) > 1:
                    stacked = part if stacked is None else stacked
                    part = _on_levels_of(stacked, part)
                parts.append(part)
        with naming(*(piece.file for piece in own)):
            fields[name] = _concatenate(name, parts, time)
    with naming(*{piece.file: None for own in pieces.values() for piece in own}):
        others = {dim for field in fields.values() for dim in field.dims if dim != time}
        aligned = xr.align(*fields.values(), join="inner", exclude=others, copy=False)
        if not aligned[0].sizes[time]:
            raise ValueError(f"The variables {', '.join(pieces)} have no time in common.")
        return xr.merge(aligned, join="exact", compat="minimal").drop_attrs(deep=False).assign_attrs(first.data.attrs)


def _standing_alone(piece: _Piece, time: Hashable) -> xr.DataArray:
    """The piece with no coordinates but its dimensions and `time`, since a dataset shares them among its fields.

    Downloads differ in such things as expver, and each file may hold a single level of its own.
    """
    own_time, field = time_name(piece.data), merge_versions(piece.field)
    times_of(piece.data)
    dim, levels = levels_of(field)
    attrs = {key: value for key, value in field.attrs.items() if key != OWN_LEVELS}
    if piece.place.index is not None:
        field = field.isel({dim: piece.place.index}, missing_dims="ignore")
    elif len(levels) == 1:
        attrs[OWN_LEVELS] = levels[0]
    if units := units_of(field):
        attrs["units"] = units
    field = field.squeeze(
        [dim for dim, size in field.sizes.items() if size == 1 and dim not in (own_time, "trajectory")]
    )
    field = field.drop_vars([name for name in field.coords if name not in (*field.dims, own_time)])
    field.attrs = attrs
    return field.rename({own_time: time}) if own_time != time else field


def _on_grid_of(like: xr.Dataset, field: xr.DataArray) -> xr.DataArray:
    """The field with the names and order that `like` has for its grid."""
    grid, dims = Grid.of(like), horizontal_dims(like)
    theirs, ours = grid.positions_in(field), grid.positions_in(like)
    pairs = dict(zip(theirs, dims, strict=True))
    field = field.isel({old: as_slice(theirs[old][np.argsort(ours[new])]) for old, new in pairs.items()})
    field = field.rename({old: new for old, new in pairs.items() if old != new})
    return field.assign_coords({dim: like[dim].variable for dim in dims})


def _on_levels_of(like: xr.DataArray, field: xr.DataArray) -> xr.DataArray:
    (dim, ours), (their_dim, theirs) = levels_of(like), levels_of(field)
    if set(ours) != set(theirs):
        raise ValueError(
            f"{field.name!r} has the levels {theirs}, but {like.name!r} in another file has {ours}. "
            "Pick single levels by name, such as z500."
        )
    field = field.isel({their_dim: as_slice(np.array([theirs.index(level) for level in ours]))})
    return field.rename({their_dim: dim} if their_dim != dim else {}).assign_coords({dim: like[dim].variable})


def _concatenate(name: str, parts: list[xr.DataArray], time: Hashable) -> xr.DataArray:
    """One variable in time order, from files that hold different times. Each is decoded and converted by itself."""
    first = parts[0]
    if len({(frozenset({*part.dims, time}), tuple(levels_of(part)[1])) for part in parts}) > 1:
        raise ValueError(
            f"{name!r} has other levels or dimensions in one file than in another. "
            "Pick single levels by name, such as z500."
        )
    xr.align(*parts, join="exact", exclude=[time], copy=False)
    units = next(filter(None, map(units_of, parts)), "")
    own_times = [np.atleast_1d(part[time].values) for part in parts]
    times = times_of(xr.Dataset(coords={time: np.concatenate(own_times)}))
    order = np.argsort(times)
    owners = np.repeat(np.arange(len(parts)), list(map(len, own_times)))[order]
    positions = np.concatenate([np.arange(len(own)) for own in own_times])[order]
    read = partial(
        _read_parts, [(part.variable, *conversion_of(part, units)) for part in parts], time, owners, positions
    )
    sizes = {**({} if time in first.dims else {time: 1}), **first.sizes, time: len(times)}
    variable = lazy(sizes, read, first.attrs | ({"units": units} if units else {}))
    joined = xr.DataArray(variable, {**first.drop_vars([time]).coords, time: times[order]}, name=name)
    joined.encoding = {key: value for key, value in first.encoding.items() if key == "preferred_chunks"}
    return joined


def _read_parts(
    parts: list[tuple[xr.Variable, float, float]],
    time: Hashable,
    owners: np.ndarray,
    positions: np.ndarray,
    indices: Indices,
) -> np.ndarray:
    values = np.empty([len(each) for each in indices.values()], np.float32)
    before, owners, positions = (
        (slice(None),) * list(indices).index(time),
        owners[indices[time]],
        positions[indices[time]],
    )
    for owner in np.unique(owners):
        variable, scale, offset = parts[owner]
        found = block(variable, {**indices, time: positions[owners == owner]})
        values[*before, owners == owner] = found if (scale, offset) == (1, 0) else found * np.float64(scale) + offset
    return values
