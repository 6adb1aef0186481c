"""A trained forecast model: xarray in, xarray out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xarray as xr

from ..config.settings import Config
from ..config.stepping import Stepping
from ..config.times import HOUR, Duration, Time, parse_duration
from ..data.axes import at_times
from ..data.layout import Layout
from ..data.series import Split
from ..forecasting.between import interpolate
from ..forecasting.ensemble import stream_ensembles
from ..forecasting.given import Supply
from ..forecasting.request import Places, Request
from ..forecasting.starts import Start, read_starts
from ..nets.forecaster import Forecaster


@dataclass(eq=False, repr=False)
class Model:
    """What `sdecast.fit` and `sdecast.load` return.

    Attributes:
        dynamics: The networks and normalisation, a torch module. Its `blueprint` holds the settings.
        stepping: The scheme and step that forecasts use by default.
        history: One record for each validation during training.
        seen: A fingerprint of the data that it was trained and validated on.
    """

    dynamics: Forecaster
    stepping: Stepping
    history: list[dict[str, Any]] = field(default_factory=list)
    seen: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        rows, columns = self.layout.grid.shape
        return f"<sdecast.Model of {', '.join(self.layout.channels)} on {rows}x{columns}>"

    @property
    def config(self) -> Config:
        """The settings it was trained with."""
        return self.dynamics.blueprint.config

    @property
    def layout(self) -> Layout:
        """The grid and the variables."""
        return self.dynamics.layout

    @property
    def split(self) -> Split:
        """Where its validation and test periods start."""
        return self.dynamics.blueprint.split

    @property
    def interval(self) -> np.timedelta64:
        """The time between the states it was trained on."""
        return self.dynamics.blueprint.interval

    @property
    def driven(self) -> bool:
        """Whether its forecasts need forcing or a boundary."""
        return self.dynamics.blueprint.driven

    @property
    def inputs(self) -> list[str]:
        """The names of the variables that it reads: those that it forecasts, and then its forcing."""
        forcing = self.dynamics.blueprint.forcing
        return self.layout.names + (forcing.names if forcing else [])

    def forecast(
        self,
        initial: xr.Dataset,
        leads: Duration | Iterable[Duration],
        members: int = 24,
        seed: int = 0,
        method: str | None = None,
        dt: Duration | None = None,
        progress: bool = False,
        *,
        forcing: xr.Dataset | None = None,
        boundary: xr.Dataset | None = None,
        places: Places | None = None,
        past: xr.Dataset | None = None,
    ) -> xr.Dataset:
        """An ensemble forecast from each time (and trajectory) of `initial`.

        Args:
            initial: The model's variables, on its grid or a finer one, in any order of dimensions and coordinates.
                If it has a `number` dimension, the members start from those states in turn.
            leads: Any lead times, such as ["90min", "6h"] or "1h..5d". They come back in rising order.
            members: The size of each ensemble.
            seed: With a start's time and trajectory, and a member's number, it fixes that member's noise.
            method, dt: The solver's scheme and step. By default, the model's own.
            progress: Show a progress bar on a terminal.
            forcing, boundary: For a model that was trained with them, data or a forecast that cover every lead.
                They are interpolated in time, and regridded if need be.
            places: Pairs of latitude and longitude (on a plane, of y and x). The result holds only these points.
            past: Data that hold earlier states, from which no forecast starts. A model with memory uses those of the
                last few intervals before each start that it finds here or in `initial`.

        Returns:
            The variables with the names, units and spatial layout of `initial`, and the leading dimensions
            ([trajectory,] time, number, prediction_timedelta), where `time` is the initial time.
        """
        stepping = self.stepping_for(method, dt)
        request = Request(self.dynamics, initial, leads, members, seed, stepping, forcing, boundary, places, past)
        return request.in_memory(progress)

    def interpolate(
        self, data: xr.Dataset, times: Time | Iterable[Time] | None = None, step: Duration | None = None
    ) -> xr.Dataset:
        """The states between those of `data`, with its names, units and layout. Its own states come back as they are.

        Args:
            data: As for `forecast`. Each new state is found from the two around it that are one `interval` apart.
            times: The times wanted. One that lies in a gap or outside the data is refused.
            step: In place of `times`, every such step from the data's first time, except in gaps.
        """
        return interpolate(self.dynamics, data, times, step)

    def stepping_for(self, method: str | None = None, dt: Duration | None = None) -> Stepping:
        """The model's own scheme and step, with each replaced if it is given."""
        if method is not None and method not in self.dynamics.schemes:
            raise ValueError(f"method is {method!r}, but this model takes {', '.join(self.dynamics.schemes)}.")
        hours = self.stepping.hours if dt is None else float(parse_duration(dt, "dt", self.layout.calendar) / HOUR)
        if hours <= 0:
            raise ValueError(f"dt is {dt!r}, but must be at least one second.")
        return Stepping(method or self.stepping.method, hours)

    def starts(self, initial: xr.Dataset) -> list[Start]:
        """One start for each trajectory and time of `initial`, with time varying fastest."""
        return read_starts(self.dynamics, initial)

    def ensembles(
        self,
        data: xr.Dataset,
        runs: np.ndarray,
        times: np.ndarray,
        leads: np.ndarray,
        members: int,
        seed: int,
        stepping: Stepping,
    ) -> Iterator[torch.Tensor]:
        """Forecasts from these trajectories and times of `data`, which also drive them, at one lead after another.

        Each is (start, member, channel, y, x), on the model's device. A start whose forcing or boundary ends early
        goes on with the last that it has, so its forecast means nothing beyond its `reach`.
        """
        distinct, back = np.unique(times, return_inverse=True)
        supplies, by_time = self._supplies(data), []
        for time, reach in zip(distinct, self.reach(data, distinct, leads[-1]), strict=True):
            initial = at_times(data, np.array([time]), self.layout.calendar)
            by_time.append(read_starts(self.dynamics, initial, reach, *supplies, past=data))
        starts = [by_time[index][run] for run, index in zip(runs, back, strict=True)]
        return stream_ensembles(self.dynamics, starts, leads, members, seed, stepping)

    def reach(self, data: xr.Dataset, times: np.ndarray, lead: np.timedelta64) -> np.ndarray:
        """From each of `times`, the longest lead up to `lead` for which `data` hold the forcing and the boundary."""
        supplies = [supply for supply in self._supplies(data) if supply is not None]
        return np.array([min([lead, *(supply.reach(time, lead) for supply in supplies)]) for time in times])

    def _supplies(self, data: xr.Dataset) -> tuple[Supply | None, Supply | None]:
        return Supply.of_forcing(self.dynamics.blueprint, data), Supply.of_boundary(self.dynamics.blueprint, data)

    def static_fields(self) -> dict[str, np.ndarray]:
        """Each static field, (y, x), less its mean and over its standard deviation."""
        return dict(zip(self.dynamics.blueprint.static, self.dynamics.conditioning.static.cpu().numpy(), strict=True))

    def climate(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The training period's mean and standard deviation in physical units, each (channel, y, x), on the CPU."""
        return self.dynamics.normaliser.climate_mean.cpu(), self.dynamics.normaliser.climate_std.cpu()
