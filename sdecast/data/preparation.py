"""Writing a prepared store, a few megabytes at a time, so that a killed run goes on where it stopped."""

import hashlib
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from ..config.times import Duration, Time, end_of
from ..storage.chunks import Array
from ..storage.claim import claimed, protect_inputs
from ..storage.files import check_dataset_output
from ..storage.journal import Journal
from ..storage.sizes import require_memory
from ..storage.tiles import Box, Tiling
from .axes import RUNS, at_times, calendar_of, dates_of, times_of
from .conventions import as_data
from .fields import fields_of
from .grid import Grid
from .labels import described
from .layout import Layout
from .levels import KINDS, Levels
from .names import named_levels, split_names
from .opening import File, Paths, find_files, naming, open_parts
from .plane import mapping_name
from .reader import BLOCK, Reader
from .regrid import Regridder, regular_grid
from .sources import open_data, thin
from .static import Static, read_static, static_of
from .store import FORMAT, ORDER, VERSION
from .values import range_attrs

CHUNK = 4_000_000  # bytes: 14 GB make 3,500 files, and other programs still get one state in milliseconds


@dataclass(frozen=True)
class _Stored:
    """One variable of the store."""

    channels: slice
    sizes: dict[Hashable, int]  # of one state
    attrs: dict[str, Any]


def prepare_data(
    source: Paths | xr.Dataset,
    out: str | PathLike[str],
    variables: Sequence[str] | None = None,
    start: Time | None = None,
    end: Time | None = None,
    every: Duration | None = None,
    resolution: float | None = None,
    like: Paths | xr.Dataset | None = None,
    static: Paths | xr.Dataset | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> xr.Dataset:
    """Check weather data, copy them into a Zarr store that is made for training, and open it.

    If a call is interrupted, the same call finishes its work. With a Dataset, which may have changed unseen, it
    starts again.

    Args:
        source: What `open_data` takes, or a Dataset.
        out: The store. Its name ends in .zarr.
        variables: The fields to keep, such as z500 and t2m. By default, all that vary in time.
        start: The first time to keep.
        end: The last time to keep. A year, month or day counts whole.
        every: Keep only times this far apart, such as "6h".
        resolution: Regrid conservatively to WeatherBench's grid of this many degrees.
        like: Regrid conservatively to the grid of this file or Dataset.
        static: The static fields to store. By default, those that `open_data` finds in the source.
        overwrite: Replace an existing store, or a half-written one of other data.
        progress: Show a progress bar on a terminal.
    """
    if "://" in str(out) or Path(out).suffix != ".zarr":
        raise ValueError(f"The store must be a local folder whose name ends in .zarr, but is {str(out)!r}.")
    if resolution is not None and like is not None:
        raise ValueError("resolution and like both choose the new grid. Give one of them.")
    out, names = Path(out).expanduser(), split_names(variables or ())
    protect_inputs([out], [*_inputs(source, names), *_inputs(like), *_inputs(static)])
    with claimed(out):
        check_dataset_output(out, overwrite)
        files = [] if isinstance(source, xr.Dataset) else find_files(source, names)
        data = _between(as_data(source) if isinstance(source, xr.Dataset) else open_data(files, variables), start, end)
        data = data if every is None else thin(data, every)

        layout = Layout.of(data, variables)
        reader, grid = layout.reader(data, exact_mask=True), _new_grid(layout.grid, resolution, like)
        require_memory(16 * len(layout.channels) * math.prod(grid.shape), "Regridding one state", "Go coarser.")
        regrid = None if grid == layout.grid else Regridder(layout.grid, grid, partly=bool(layout.grid.cells))
        anywhere = layout.valid.max(0)
        used = regrid(anywhere) > 0 if regrid else anywhere
        if static is None:
            fields = static_of(data, grid, regrid is not None, used)
        else:
            fields = read_static(static, grid, regrid is not None, used)
        frame, stored = _describe(data, replace(layout, grid=grid), fields)

        journal = Journal(out, _identity(frame, stored, reader, files) if files else None)
        with journal.opened():
            _write(journal, frame, stored, reader, regrid, overwrite, progress)
    return open_data(out)


def _inputs(source: Paths | xr.Dataset | None, names: Sequence[str] = ()) -> Sequence[File | xr.Dataset | None]:
    return [source] if source is None or isinstance(source, xr.Dataset) else find_files(source, names)


def _between(data: xr.Dataset, start: Time | None, end: Time | None) -> xr.Dataset:
    """The data from `start` to `end`, in time order."""
    calendar = calendar_of(data)
    times = kept = np.sort(times_of(data, calendar))
    if start is not None:
        kept = kept[kept >= calendar.parse(start, "start")]
    if end is not None:
        kept = kept[kept <= end_of(end, "end", calendar)]
    if not len(kept):
        span = calendar.span(times)
        raise ValueError(f"No time lies between start ({start}) and end ({end}). The data run from {span}.")
    return at_times(data, kept, calendar)


def _new_grid(grid: Grid, resolution: float | None, like: Paths | xr.Dataset | None) -> Grid:
    if like is None:
        return grid if resolution is None else regular_grid(resolution, grid)
    if isinstance(like, xr.Dataset):
        return Grid.of(like)
    file = find_files(like)[0]
    example = open_parts(file)[0]
    with naming(file):
        return Grid.of(example)


def _describe(data: xr.Dataset, layout: Layout, static: Static) -> tuple[xr.Dataset, dict[str, _Stored]]:
    """The store's coordinates, attributes and static fields, and its variables."""
    frame = layout.grid.frame()
    plane = dict(zip(frame.coords, layout.grid.shape, strict=False))
    on_grid = {"coordinates": " ".join(str(name) for name in frame.coords if name not in plane)}
    on_grid["grid_mapping"] = str(mapping_name(frame) or "")
    frame = frame.assign({name: (tuple(plane), values) for name, values in zip(*static, strict=True)})
    frame = frame.assign_coords({dim: data[dim].values for dim in RUNS if dim in data.dims} | {"time": dates_of(data)})
    frame.attrs = data.attrs | {FORMAT: VERSION, ORDER: [*layout.names, *static[0]]}

    fields, stored, first = fields_of(data), {}, 0
    for variable in layout.variables:
        field = fields[variable.places(fields)[0].name]
        attrs = (
            described(field, variable.units) | range_attrs(field) | {key: text for key, text in on_grid.items() if text}
        )
        levels, sizes = Levels(variable.level_kind, variable.levels), plane
        if len(levels.values) > 1:
            sizes = {_level_dim(frame, str(named_levels(field).dim), levels): len(levels.values), **plane}
        elif levels.values:
            attrs |= levels.attrs([0])
        stored[variable.name] = _Stored(slice(first, first + len(variable.channels)), sizes, attrs)
        first += len(variable.channels)
    for name in (names := [*map(str, frame.variables), *layout.names]):
        if not re.fullmatch(r"[^./\\\0][^/\\\0]*", name):
            raise ValueError(f"The variable {name!r} cannot name a folder of a Zarr store. Rename it.")
        if names.count(name) > 1:
            raise ValueError(f"{name!r} names both a variable and a static field or coordinate. Rename one.")
    return frame, stored


def _level_dim(frame: xr.Dataset, name: str, levels: Levels) -> str:
    """Add the levels to `frame`, under `name` unless other levels have that."""
    while name in frame.dims and tuple(frame[name].values) != levels.values:
        name += "_"
    frame.coords[name] = (name, list(levels.values), KINDS[levels.kind])
    return name


def _identity(frame: xr.Dataset, stored: dict[str, _Stored], reader: Reader, files: list[File]) -> dict[str, str]:
    """What must be unchanged for a half-written store to be continued."""

    def digest(parts: Iterable[object]) -> str:
        return hashlib.sha256(repr(list(parts)).encode()).hexdigest()

    inside = [path for file in files if isinstance(file, Path) for path in (file, *sorted(file.glob("*")))]
    ends = reader.states(np.zeros(2, int), np.array([0, len(reader.times) - 1]))
    return {
        "source files": digest((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in inside),
        "variables": digest([stored, CHUNK]),
        "times, grid or static fields": digest(variable.values.tolist() for variable in frame.variables.values()),
        "values": hashlib.sha256(ends.tobytes()).hexdigest(),
    }


def _write(
    journal: Journal,
    frame: xr.Dataset,
    stored: dict[str, _Stored],
    reader: Reader,
    regrid: Regridder | None,
    overwrite: bool,
    progress: bool,
) -> None:
    """A piece is some times of one run, and makes one chunk of each variable."""
    state_bytes = [4 * math.prod(each.sizes.values()) for each in stored.values()]
    length = max(1, min(CHUNK // max(state_bytes), BLOCK // sum(state_bytes), len(reader.times)))
    leading = {dim: frame.sizes[dim] for dim in (*RUNS, "time") if dim in frame.dims}
    pieces = Tiling(tuple(leading.values()), (*[1] * (len(leading) - 1), length))
    arrays = {}
    for name, each in stored.items():
        state = tuple(each.sizes.values())
        chunks = Tiling(pieces.shape + state, pieces.tile + state)
        arrays[name] = Array((*leading, *map(str, each.sizes)), chunks, each.attrs)

    if journal.resumed(resume=not (overwrite and journal.differences()), overwrite=overwrite) is None:
        journal.check_room(arrays, str(journal.out), "Keep fewer times or variables, or regrid.")
        journal.begin(frame, arrays)
    left, hidden = journal.left(len(pieces)), None if progress else True
    for piece in tqdm(left, "preparing", len(pieces), initial=len(pieces) - len(left), unit="chunk", disable=hidden):
        box = pieces[piece]
        states = _read(reader, regrid, piece // pieces.counts[-1], box)
        for name, each in stored.items():
            shape = (*pieces.tile[:-1], len(states), *each.sizes.values())
            journal.store.write(name, box, states[:, each.channels].reshape(shape))
        journal.commit(piece, range(0, piece))
    journal.finish(frame, arrays, overwrite)


def _read(reader: Reader, regrid: Regridder | None, run: int, box: Box) -> np.ndarray:
    """The states of one piece. A much finer source is read a few at a time."""
    times, parts = np.arange(box[-1].start, box[-1].stop), []
    at_once = max(1, BLOCK // (4 * math.prod(reader.shape)))
    for part in np.array_split(times, math.ceil(len(times) / at_once)):
        states = reader.states(np.full(len(part), run), part)
        parts.append(regrid(states) if regrid else states)
    return np.concatenate(parts)
