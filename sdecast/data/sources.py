"""Many files as one dataset: finding the variables asked for in each, and thinning."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from ..config.times import DAY, EPOCH, Duration, commonest_step, parse_duration, show_duration
from .axes import calendar_of, dates_of, time_coordinates, time_name, times_of
from .conventions import STATIC, as_data
from .fields import default_names, fields_of
from .joining import Piece, join, on_grid_of
from .lazy import as_slice, merge_versions
from .names import Place, identify, locate, missing, named_levels, preference, split_names
from .opening import File, Paths, find_files, naming, open_parts
from .static import static_fields
from .store import is_prepared

Part = tuple[File, xr.Dataset]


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
        The variables at their valid times, and the land-sea mask and orography if the files have them.
    """
    files, parts = find_files(paths, split_names(variables or ())), []
    for file in files:
        opened = open_parts(file)
        with naming(file):
            parts += [(file, as_data(part)) for part in opened]
    pieces = _find_pieces([(file, part) for file, part in parts if time_coordinates(part)] or parts, variables)
    if keep_names:
        pieces = _as_stored(pieces)
    first = next(iter(pieces.values()))[0]
    if all(len(own) == 1 and own[0].data is first.data and own[0].place == Place(name) for name, own in pieces.items()):
        with naming(first.file):
            times_of(first.data, calendar_of(first.data))
            data = xr.Dataset({name: merge_versions(own[0].field) for name, own in pieces.items()})
        data.attrs = dict(first.data.attrs)
    else:
        data = join(pieces)
    if time_name(data) in data.dims:
        _add_static_fields(data, parts)
    data.encoding["sources"] = [str(file) for file in files]
    return data if every is None else thin(data, every)


def thin(data: xr.Dataset, every: Duration) -> xr.Dataset:
    """The times that lie a multiple of `every` after the first midnight or, if none does, after the first time."""
    calendar = calendar_of(data)
    step, times = parse_duration(every, "every", calendar), times_of(data, calendar)
    interval = commonest_step(times) if len(times) > 1 else step
    if not step or step % interval:
        raise ValueError(f"every is {every!r}, but must be a multiple of the data's step, {show_duration(interval)}.")
    midnight = times.min() - (times.min() - EPOCH) % DAY
    for start in midnight, times.min():
        if len(kept := np.flatnonzero((times - start) % step == np.timedelta64(0, "s"))):
            break
    return data.isel({time_name(data): as_slice(kept)}, missing_dims="ignore")


def _add_static_fields(data: xr.Dataset, parts: list[Part]) -> None:
    for file, part in parts:
        with naming(file):
            for name, field in static_fields(part).items():
                if name not in data and (is_prepared(part) or identify(name)[0] in STATIC):
                    data[name] = on_grid_of(data, field).variable


def _find_pieces(parts: list[Part], variables: Sequence[str] | None) -> dict[str, list[Piece]]:
    contents, usual = [], []
    for file, data in parts:
        with naming(file):
            contents.append(fields := fields_of(data))
            usual += [] if variables else default_names(data, fields)
    available = {name: field for fields in contents for name, field in fields.items()}
    asked = [name for each in split_names(variables or (), available) for name in _with_levels(each, available)]
    pieces: dict[str, list[Piece]] = {}
    for name in dict.fromkeys(asked or usual):
        found = []
        for (file, data), fields in zip(parts, contents, strict=True):
            with naming(file):
                if (asked or name in fields) and (place := locate(fields, name)):
                    found.append(Piece(file, data, fields[place.name], place))
        if not found:
            with naming(*dict(parts)):
                raise missing(available, name)
        pieces[name] = _without_second_names(name, found)
    if not pieces:
        with naming(*dict(parts)):
            raise ValueError("No variable varies in both time and space.")
    return pieces


def _with_levels(name: str, available: Collection[str]) -> list[str]:
    """`name` or, if the files give each of its levels a field of its own, those: z500 and z850 for z."""
    quantity, level = identify(name)
    alike = {other: identify(other)[1] for other in available if identify(other)[0] == quantity}
    return list(alike) if level is None and alike and None not in alike.values() else [name]


def _without_second_names(name: str, pieces: list[Piece]) -> list[Piece]:
    """Leave out a piece whose times others hold under a better name, as z makes gh needless."""

    def rank(piece: Piece) -> tuple[bool, ...]:
        return piece.place.name != name, *preference(piece.place.name)

    def is_needless(piece: Piece) -> bool:
        better = [dates_of(other.data) for other in pieces if rank(other) < rank(piece)]
        return bool(better) and set(map(str, dates_of(piece.data))) <= set(map(str, np.concatenate(better)))

    return pieces if len(set(map(rank, pieces))) == 1 else [piece for piece in pieces if not is_needless(piece)]


def _as_stored(pieces: dict[str, list[Piece]]) -> dict[str, list[Piece]]:
    """The whole fields under their own names, unless those or their levels differ between files."""
    stored = [
        {(each.place.name, frozenset(named_levels(each.field).values)) for each in own} for own in pieces.values()
    ]
    kinds = set().union(*stored)
    if any(len(own) > 1 for own in stored) or len(dict(kinds)) < len(kinds):
        return pieces
    return {own[0].place.name: [replace(each, place=Place(each.place.name)) for each in own] for own in pieces.values()}
