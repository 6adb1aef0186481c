"""Writing a prepared store, a few megabytes at a time, so that a killed run goes on where it stopped."""

import hashlib
import itertools
import json
import math
import re
import shutil
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from ..config.times import Duration, Time, parse_time, show_span
from ..storage.chunks import Array, Store, create_zarr
from ..storage.files import ZARR_MARKERS, check_output, check_room, move_into_place, new_file
from ..storage.sizes import require_memory
from ..storage.tiles import Tiling
from .axes import RUNS, at_times, fields_of, times_of
from .grid import Grid
from .layout import Layout
from .names import OWN_LEVELS, levels_of, split_names
from .opening import File, Paths, find_files, naming, open_parts
from .reader import BLOCK, Reader
from .regrid import Regridder, regular_grid
from .sources import open_data, thin
from .static import Static, read_static, static_of
from .store import FORMAT, ORDER, PROGRESS, VERSION

CHUNK = 4_000_000  # bytes: 14 GB make 3,500 files, and other programs still get one state in milliseconds


@dataclass(frozen=True)
class _Array:
    """One variable of the store."""

    name: str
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
    out = Path(out).expanduser()
    check_output(out, overwrite, ZARR_MARKERS)
    files = [] if isinstance(source, xr.Dataset) else find_files(source, split_names(variables or ()))
    for file in files:
        if isinstance(file, Path) and file.resolve().is_relative_to(out.resolve()):
            raise ValueError(f"{out} is one of the sources. Choose another name for the store.")

    data = source if isinstance(source, xr.Dataset) else open_data(files, variables)
    data = _between(data, start, end)
    data = data if every is None else thin(data, every)
    layout = Layout.of(data, variables)
    reader, grid = layout.reader(data), _new_grid(layout.grid, resolution, like)
    state = 4 * len(layout.channels) * math.prod(grid.shape)
    require_memory(4 * state, "Regridding one state", "Choose a coarser grid.")
    regrid = None if grid == layout.grid else Regridder(layout.grid, grid)
    if static is None:
        names, values = static_of(data, layout.grid)
        values = regrid(values) if regrid else values
    else:
        names, values = read_static(static, grid, regrid=regrid is not None)
    frame, arrays = _describe(data, replace(layout, grid=grid), (names, values))

    largest = 4 * max(math.prod(array.sizes.values()) for array in arrays)
    length = max(1, min(CHUNK // largest, BLOCK // state, len(reader.times)))
    blocks = list(itertools.product(range(math.prod(reader.runs)), range(0, len(reader.times), length)))
    plan = _digest(frame, arrays, length, reader, files) if files else ""
    partial = out.with_name(f".{out.name}.partial")
    done = _finished_blocks(partial, plan, overwrite)
    check_room(out, (len(blocks) - done) * length * state, str(out), "Keep fewer times or variables, or regrid.")
    if not done:
        _create(partial, plan, frame, arrays, length)
    _write(partial, plan, reader, regrid, arrays, blocks, done, length, progress)

    check_output(out, overwrite, ZARR_MARKERS)
    with new_file(out) as staged:
        (partial / PROGRESS).unlink()
        partial.rename(staged)
    return open_data(out)


def _between(data: xr.Dataset, start: Time | None, end: Time | None) -> xr.Dataset:
    """The data from `start` to `end`, in time order."""
    times = kept = np.sort(times_of(data))
    if start is not None:
        kept = kept[kept >= parse_time(start, "start")]
    if end is not None:
        last = parse_time(end, "end")
        whole = isinstance(end, str) and re.fullmatch(r"\d{4}(-\d\d){0,2}", end)
        kept = kept[kept < np.datetime64(end) + 1 if whole else kept <= last]
    if not len(kept):
        raise ValueError(f"No time lies between start ({start}) and end ({end}). The data run from {show_span(times)}.")
    return at_times(data, kept)


def _new_grid(grid: Grid, resolution: float | None, like: Paths | xr.Dataset | None) -> Grid:
    if like is None:
        return grid if resolution is None else regular_grid(resolution, grid)
    if resolution is not None:
        raise ValueError("resolution and like both choose the new grid. Give one of them.")
    if not isinstance(like, xr.Dataset):
        like = open_parts(file := find_files(like)[0])[0]
        with naming(file):
            return Grid.of(like)
    return Grid.of(like)


def _describe(data: xr.Dataset, layout: Layout, static: Static) -> tuple[xr.Dataset, list[_Array]]:
    """The store's coordinates, attributes and static fields, and its variables."""
    y, x = np.array(layout.grid.y), np.array(layout.grid.x)
    plane: dict[str, Any] = {"y": y, "x": x}
    if layout.grid.spherical:
        x = x - 360 if x[-1] >= 360 else x
        plane = {"lat": ("lat", y, {"units": "degrees_north"}), "lon": ("lon", x, {"units": "degrees_east"})}
    runs = {dim: data[dim].values for dim in RUNS if dim in data.dims}
    frame = xr.Dataset(
        {name: (tuple(plane), values) for name, values in zip(*static, strict=True)},
        runs | {"time": times_of(data)} | plane,
        data.attrs | {FORMAT: VERSION, ORDER: [*layout.names, *static[0]]},
    )
    fields, arrays, first = fields_of(data), [], 0
    for variable in layout.variables:
        field = fields[variable.places(fields)[0].name]
        attrs: dict[str, Any] = {
            key: str(field.attrs[key]) for key in ("long_name", "standard_name") if key in field.attrs
        }
        sizes: dict[Hashable, int] = dict(zip(plane, layout.grid.shape, strict=True))
        if len(variable.levels) > 1:
            dim = levels_of(field)[0]
            if dim in frame.dims and tuple(frame[dim].values) != variable.levels:
                raise ValueError(f"{variable.name!r} has other levels than the rest. Pick single ones, such as z500.")
            units = str(field[dim].attrs.get("units", ""))
            frame.coords[dim] = (dim, list(variable.levels), {"units": "hPa" if units == "Pa" else units})
            sizes = {dim: len(variable.levels), **sizes}
        elif variable.levels:
            attrs[OWN_LEVELS] = variable.levels[0]
        if variable.units:
            attrs["units"] = variable.units
        arrays.append(_Array(variable.name, slice(first, first := first + len(variable.channels)), sizes, attrs))
    for name in (names := [*map(str, frame.variables), *layout.names]):
        if not re.fullmatch(r"[^./\\\0][^/\\\0]*", name):
            raise ValueError(f"The variable {name!r} cannot name a folder of a Zarr store. Rename it.")
        if names.count(name) > 1:
            raise ValueError(f"{name!r} names both a variable and a static field or coordinate. Rename one.")
    return frame, arrays


def _digest(frame: xr.Dataset, arrays: list[_Array], length: int, reader: Reader, files: list[File]) -> str:
    """What must be unchanged for a half-written store to be continued."""
    inside = (path for file in files if isinstance(file, Path) for path in (file, *sorted(file.glob("*"))))
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in inside]
    digest = hashlib.sha256(repr((arrays, length, stamps)).encode())
    for variable in frame.variables.values():
        digest.update(variable.values.astype(str if variable.dtype == object else variable.dtype).tobytes())
    digest.update(reader.states(np.zeros(2, int), np.array([0, len(reader.times) - 1])).tobytes())
    return digest.hexdigest()


def _finished_blocks(partial: Path, plan: str, overwrite: bool) -> int:
    record = json.loads((partial / PROGRESS).read_bytes()) if (partial / PROGRESS).exists() else {"done": 0}
    if not record["done"] or not record["plan"]:
        return 0
    if record["plan"] != plan and not overwrite:
        raise FileExistsError(
            f"{partial} is a half-written store of other data or settings. "
            "Repeat the command that began it, or pass --overwrite to start again."
        )
    return record["done"] if record["plan"] == plan else 0


def _record(partial: Path, plan: str, done: int) -> None:
    (draft := partial / f"{PROGRESS}.new").write_text(json.dumps({"plan": plan, "done": done}), encoding="utf-8")
    move_into_place(draft, partial / PROGRESS)


def _create(partial: Path, plan: str, frame: xr.Dataset, arrays: list[_Array], length: int) -> None:
    if partial.exists():
        _record(partial, plan, 0)
        shutil.rmtree(partial)
    runs, empty = {dim: frame.sizes[dim] for dim in RUNS if dim in frame.dims}, {}
    for array in arrays:
        sizes: dict[Any, int] = {**runs, "time": frame.sizes["time"], **array.sizes}
        chunks = Tiling(tuple(sizes.values()), (*[1] * len(runs), length, *array.sizes.values()))
        empty[array.name] = Array(tuple(sizes), chunks, array.attrs)
    create_zarr(partial, frame, empty, compress=False)
    _record(partial, plan, 0)


def _write(
    partial: Path,
    plan: str,
    reader: Reader,
    regrid: Regridder | None,
    arrays: list[_Array],
    blocks: list[tuple[int, int]],
    done: int,
    length: int,
    progress: bool,
) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Zarr remarks on the progress file.
        store = Store(partial)
    at_once = max(1, BLOCK // (4 * math.prod(reader.shape)))
    bar = tqdm(blocks[done:], "preparing", len(blocks), initial=done, unit="chunk", disable=None if progress else True)
    for count, (run, first) in enumerate(bar, done + 1):
        times, parts = np.arange(first, min(first + length, len(reader.times))), []
        for part in np.array_split(times, math.ceil(len(times) / at_once)):
            states = reader.states(np.full(len(part), run), part)
            parts.append(regrid(states) if regrid else states)
        states = np.concatenate(parts)
        for array in arrays:
            runs = np.unravel_index(run, store.arrays[array.name].shape[: -1 - len(array.sizes)])
            box = (*(slice(int(index), int(index) + 1) for index in runs), slice(first, first + len(times)))
            store.write(array.name, box, states[:, array.channels].reshape(*[1] * len(runs), -1, *array.sizes.values()))
        _record(partial, plan, count)
    store.tidy()
