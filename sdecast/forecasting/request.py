"""One forecast as it was asked for: its checked settings, its size, its batches, and the labels of its result."""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr
from tqdm import tqdm

from ..config.checks import check_count, check_seed
from ..config.stepping import Stepping
from ..config.times import HOUR, Duration
from ..data.axes import times_of
from ..data.conventions import as_data
from ..data.names import named_levels
from ..data.points import Points
from ..data.regrid import regridded
from ..nets.forecaster import Forecaster
from ..storage.sizes import require_memory
from ..storage.tiles import Box, Tiling, indices, sizes
from .download import Download
from .ensemble import batch_size, check_steps, stream_batch
from .given import Supply
from .schedule import parse_leads
from .starts import Start, read_starts

DIMS = ("trajectory", "time", "number", "prediction_timedelta")

Places = Sequence[tuple[float, float]]


class Request:
    """The arguments are those of `Model.forecast`. Batches are boxes of (trajectory, time, member)."""

    def __init__(
        self,
        dynamics: Forecaster,
        initial: xr.Dataset,
        leads: Duration | Iterable[Duration],
        members: int,
        seed: int,
        stepping: Stepping,
        forcing: xr.Dataset | None = None,
        boundary: xr.Dataset | None = None,
        places: Places | None = None,
        past: xr.Dataset | None = None,
    ):
        check_count("members", members)
        check_seed(seed)
        blueprint, layout = dynamics.blueprint, dynamics.layout
        self.dynamics, self.layout = dynamics, layout
        self.members, self.seed, self.stepping = int(members), int(seed), stepping
        self.leads = parse_leads(leads, layout.calendar)
        check_steps(self.leads, stepping)
        self.initial = regridded(as_data(initial), layout)
        self.times = times_of(self.initial, layout.calendar)
        self.past = self.initial
        if past is not None and blueprint.config.memory:
            self.past = regridded(as_data(past), layout)
        self.forcing = Supply.of_forcing(blueprint, initial if forcing is None else forcing)
        self.boundary = Supply.of_boundary(blueprint, initial if boundary is None else boundary)
        for name, data, supply in ("forcing", forcing, self.forcing), ("boundary", boundary, self.boundary):
            if data is not None and supply is None:
                raise ValueError(f"A {name} was given, but this model was trained without one. Leave it out.")
        dynamics.compiler.expect_forecast(math.prod(self.shape[:3]) * stepping.evaluations(self.leads[-1] / HOUR))
        self.points = None if places is None else Points(layout.grid, places, valid=layout.valid)
        self.state_shape = layout.shape if places is None else (len(layout.channels), len(places))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The lengths of DIMS."""
        return self.initial.sizes.get("trajectory", 1), len(self.times), self.members, len(self.leads)

    def __str__(self) -> str:
        runs, times, members, leads = self.shape
        return f"{runs * times:,} starts x {members:,} members x {leads:,} leads"

    @cached_property
    def starts(self) -> list[Start]:
        return read_starts(self.dynamics, self.initial, self.leads[-1], self.forcing, self.boundary, self.past)

    def batches(self, processes: int = 1) -> Tiling:
        """Batches that fit the device, and are enough to keep all `processes` busy."""
        fitting = batch_size(self.dynamics)
        return Tiling.of(self.shape[:3], min(fitting, math.ceil(math.prod(self.shape[:3]) / processes)))

    def solve(self, box: Box, slabs: Iterable[Box], advance: Callable[[int], Any]) -> Iterator[torch.Tensor]:
        """One batch's values, (*DIMS, *state_shape), for each of the `slabs` that tile the leads, on any device."""
        batch = [
            (self.starts[run * len(self.times) + time], number)
            for run, time, number in itertools.product(*map(indices, box))
        ]
        stream = stream_batch(self.dynamics, batch, self.leads, self.seed, self.stepping)
        for (leads,) in slabs:
            parts = []
            for fields in itertools.islice(stream, len(indices(leads))):
                parts.append(fields if self.points is None else torch.from_numpy(self.points(fields.cpu().numpy())))
                advance(len(batch))
            yield torch.stack(parts, 1).unflatten(0, sizes(box))

    def in_memory(self, progress: bool) -> xr.Dataset:
        shape = (*self.shape, *self.state_shape)
        require_memory(4 * math.prod(shape), str(self), "Stream it to a file with sdecast.write_forecast.")
        values, slabs = np.empty(shape, np.float32), Tiling.of(self.shape[3:], 1)
        with progress_bar(math.prod(self.shape), progress) as bar:
            for box in self.batches():
                downloads = map(Download, self.solve(box, slabs, bar.update))
                one_behind = itertools.pairwise(itertools.chain(downloads, [None]))  # so each copy overlaps a solve
                for slab, (download, _) in zip(slabs, one_behind, strict=True):
                    assert download is not None
                    values[box + slab] = download.numpy()
        return self.labelled(self.fields(values))

    @cached_property
    def sample(self) -> xr.Dataset:
        """One state of zeros with the result's names, attributes and spatial coordinates, and none of DIMS."""
        return self.fields(np.zeros((1, 1, 1, 1, *self.state_shape), np.float32)).squeeze(DIMS)

    def fields(self, values: np.ndarray) -> xr.Dataset:
        """Any part of the forecast, (*DIMS, *state_shape), with the names, units and layout of the initial data."""
        return self.layout.label(values, DIMS, self.initial, self.points)

    def auxiliary_coordinates(self, name: str) -> list[str]:
        """Those of a field in `sample`, without the scalar level that a Dataset lends it from another field."""
        levels = {feed.field.name: named_levels(feed.field).name for feed in self.layout.feeds(self.initial)}
        foreign = set(levels.values()) - {levels[name]}
        field = self.sample[name]
        return [str(each) for each in field.coords if each not in field.dims and each not in foreign]

    def labelled(self, dataset: xr.Dataset) -> xr.Dataset:
        """`dataset` with the whole forecast's coordinates and attributes. It has a trajectory only if the data do."""
        if "trajectory" in dataset.dims and "trajectory" not in self.initial.dims:
            dataset = dataset.squeeze("trajectory")
        blueprint, calendar = self.dynamics.blueprint, self.layout.calendar
        coordinates: dict[Any, Any] = {
            "time": ("time", calendar.dates(self.times), {"standard_name": "forecast_reference_time"}),
            "number": ("number", np.arange(self.members), {"standard_name": "realization"}),
            DIMS[3]: (DIMS[3], self.leads.astype("m8[ns]"), {"standard_name": "forecast_period"}),
            "valid_time": (DIMS[1::2], calendar.dates(self.times[:, None] + self.leads), {"standard_name": "time"}),
        }
        if "trajectory" in self.initial.coords:
            coordinates["trajectory"] = self.initial["trajectory"].variable
        attrs = {
            "Conventions": "CF-1.11",
            "source": "sdecast",
            "members": self.members,
            "seed": self.seed,
            "method": self.stepping.method,
            "dt_hours": self.stepping.hours,
            "test_from": calendar.show(blueprint.split.test_from),
        }
        if self.boundary is not None:
            attrs["boundary_cells"] = blueprint.config.boundary
            attrs["boundary_source"] = "another forecast" if self.boundary.is_forecast else "the given data"
        return dataset.assign_coords(coordinates).assign_attrs(attrs)

    def identity(self) -> dict[str, Any]:
        """Plain values that two requests share only if they give one result. The keys are words for a message."""
        dynamics = self.dynamics
        tensors = [*dynamics.state_dict().values(), dynamics.normaliser.scale]
        weights = (tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy() for tensor in tensors)
        courses = (course for start in self.starts for course in start.courses())
        return {
            "model": digest([*weights, asdict(dynamics.blueprint)]),
            "initial times": digest([self.times]),
            "initial states": digest(part for start in self.starts for part in (start.states, start.trajectory)),
            "earlier states": digest(states for start in self.starts for states in start.past),
            "forcing or boundary": digest(part for course in courses for part in (course.values, course.leads)),
            "names and layout": digest(
                [self.sample.to_dict(data=False), *map(np.asarray, self.sample.coords.values())]
            ),
            "leads": digest([self.leads]),
            "members": self.members,
            "seed": self.seed,
            "method": self.stepping.method,
            "dt": self.stepping.hours,
        }


def progress_bar(states: int, shown: bool) -> tqdm:
    return tqdm(desc="forecasting", total=states, unit="state", disable=None if shown else True)


def digest(parts: Iterable[Any]) -> str:
    """A checksum of arrays of numbers and plain values."""
    total = hashlib.sha256()
    for part in parts:
        array = isinstance(part, np.ndarray)
        total.update(part.tobytes() if array else json.dumps(part, sort_keys=True, default=str).encode())
    return total.hexdigest()
