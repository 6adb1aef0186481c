"""One forecast as it was asked for: its checked settings, its size, and the labels of its result."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xarray as xr

from ..config.checks import check_count, check_seed
from ..config.stepping import Stepping
from ..config.times import Duration, show_time
from ..data.axes import times_of
from .ensemble import Start, check_steps
from .schedule import parse_leads

if TYPE_CHECKING:
    from ..model.model import Model

DIMS = ("trajectory", "time", "number", "prediction_timedelta")


@dataclass(frozen=True, eq=False)
class Request:
    model: "Model"
    initial: xr.Dataset
    times: np.ndarray
    leads: np.ndarray
    members: int
    seed: int
    stepping: Stepping

    @classmethod
    def of(
        cls,
        model: "Model",
        initial: xr.Dataset,
        leads: Duration | Iterable[Duration],
        members: int,
        seed: int,
        stepping: Stepping,
    ) -> "Request":
        check_count("members", members)
        check_seed(seed)
        lead_times = parse_leads(leads)
        check_steps(lead_times, stepping)
        return cls(model, initial, times_of(initial), lead_times, int(members), int(seed), stepping)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The lengths of DIMS."""
        return self.initial.sizes.get("trajectory", 1), len(self.times), self.members, len(self.leads)

    def __str__(self) -> str:
        runs, times, members, leads = self.shape
        return f"{runs * times:,} starts x {members:,} members x {leads:,} leads"

    @cached_property
    def starts(self) -> list[Start]:
        return self.model.starts(self.initial)

    @cached_property
    def sample(self) -> xr.Dataset:
        """One state of zeros with the result's names, attributes and spatial coordinates, and none of DIMS."""
        return self.fields(np.zeros((1, 1, 1, 1, *self.model.layout.shape), np.float32)).squeeze(DIMS)

    def fields(self, values: np.ndarray) -> xr.Dataset:
        """Any part of the forecast, (*DIMS, channel, y, x), with the names, units and layout of the initial data."""
        return self.model.layout.label(values, DIMS, self.initial)

    def labelled(self, dataset: xr.Dataset) -> xr.Dataset:
        """`dataset` with the whole forecast's coordinates and attributes. It has a trajectory only if the data do."""
        if "trajectory" in dataset.dims and "trajectory" not in self.initial.dims:
            dataset = dataset.squeeze("trajectory")
        coordinates: dict[Any, Any] = {
            "time": ("time", self.times, {"standard_name": "forecast_reference_time"}),
            "number": ("number", np.arange(self.members), {"standard_name": "realization"}),
            "prediction_timedelta": ("prediction_timedelta", self.leads, {"standard_name": "forecast_period"}),
            "valid_time": (DIMS[1::2], self.times[:, None] + self.leads, {"standard_name": "time"}),
        }
        if "trajectory" in self.initial.coords:
            coordinates["trajectory"] = self.initial["trajectory"].variable
        return dataset.assign_coords(coordinates).assign_attrs(
            Conventions="CF-1.11",
            source="sdecast",
            members=self.members,
            seed=self.seed,
            method=self.stepping.method,
            dt_hours=self.stepping.hours,
            test_from=show_time(self.model.split.test_from),
        )

    def identity(self) -> dict[str, Any]:
        """Plain values that two requests share only if they give one result. The keys are words for a message."""
        dynamics = self.model.dynamics
        tensors = [*dynamics.state_dict().values(), dynamics.normaliser.scale]
        weights = (tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy() for tensor in tensors)
        return {
            "model": digest([*weights, asdict(self.model.layout), asdict(self.model.config)]),
            "initial times": digest([self.times]),
            "initial states": digest(part for start in self.starts for part in (start.states, start.trajectory)),
            "names and layout": digest(
                [self.sample.to_dict(data=False), *map(np.asarray, self.sample.coords.values())]
            ),
            "leads": digest([self.leads]),
            "members": self.members,
            "seed": self.seed,
            "method": self.stepping.method,
            "dt": self.stepping.hours,
        }


def digest(parts: Iterable[Any]) -> str:
    """A checksum of arrays of numbers and plain values."""
    total = hashlib.sha256()
    for part in parts:
        array = isinstance(part, np.ndarray)
        total.update(part.tobytes() if array else json.dumps(part, sort_keys=True, default=str).encode())
    return total.hexdigest()
