"""A trained forecast model: xarray in, xarray out."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xarray as xr

from ..config.settings import Config
from ..config.stepping import Stepping
from ..config.times import HOUR, Duration, Time, parse_duration, show_time
from ..data.axes import times_of
from ..data.layout import Layout
from ..data.series import Split
from ..forecasting.between import interpolate
from ..forecasting.ensemble import Start, climate_spread, run_ensembles
from ..forecasting.request import Request
from ..nets.forecaster import Forecaster
from ..storage.sizes import require_memory

IMPLAUSIBLE = 8  # standard deviations from the training climate, as a root mean square over the grid


@dataclass(eq=False, repr=False)
class Model:
    """What `sdecast.fit` and `sdecast.load` return.

    Attributes:
        dynamics: The networks and normalisation, a torch module.
        layout: The grid and the variables.
        config: The settings it was trained with.
        split: Where its validation and test periods start.
        interval: The time between the states it was trained on.
        stepping: The scheme and step that forecasts use by default.
        history: One record for each validation during training.
        seen: A fingerprint of the data that it was trained and validated on.
    """

    dynamics: Forecaster
    layout: Layout
    config: Config
    split: Split
    interval: np.timedelta64
    stepping: Stepping
    history: list[dict[str, Any]] = field(default_factory=list)
    seen: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        rows, columns = self.layout.grid.shape
        return f"<sdecast.Model of {', '.join(self.layout.channels)} on {rows}x{columns}>"

    def forecast(
        self,
        initial: xr.Dataset,
        leads: Duration | Iterable[Duration],
        members: int = 24,
        seed: int = 0,
        method: str | None = None,
        dt: Duration | None = None,
        progress: bool = False,
    ) -> xr.Dataset:
        """An ensemble forecast from each time (and trajectory) of `initial`.

        Args:
            initial: The model's variables, in its units and on its grid, in any order of dimensions and coordinates.
                If it has a `number` dimension, the members start from those states in turn.
            leads: Any lead times, such as ["90min", "6h"] or "1h..5d". They come back in rising order.
            members: The size of each ensemble.
            seed: With a start's time and trajectory, and a member's number, it fixes that member's noise.
            method, dt: The solver's scheme and step. By default, the model's own.
            progress: Show a progress bar on a terminal.

        Returns:
            The variables with the names, units and spatial layout of `initial`, and the leading dimensions
            ([trajectory,] time, number, prediction_timedelta), where `time` is the initial time.
        """
        request = Request.of(self, initial, leads, members, seed, self.stepping_for(method, dt))
        shape = (*request.shape, *self.layout.shape)
        require_memory(4 * math.prod(shape), str(request), "Stream it to a file with sdecast.write_forecast.")
        values = run_ensembles(self.dynamics, request.starts, request.leads, members, seed, request.stepping, progress)
        return request.labelled(request.fields(values.reshape(shape)))

    def interpolate(
        self, data: xr.Dataset, times: Time | Iterable[Time] | None = None, step: Duration | None = None
    ) -> xr.Dataset:
        """The states between those of `data`, with its names, units and layout. Its own states come back as they are.

        Args:
            data: As for `forecast`. Each new state is found from the two around it that are one `interval` apart.
            times: The times wanted. One that lies in a gap or outside the data is refused.
            step: In place of `times`, every such step from the data's first time, except in gaps.
        """
        return interpolate(self, data, times, step)

    def stepping_for(self, method: str | None = None, dt: Duration | None = None) -> Stepping:
        """The model's own scheme and step, with each replaced if it is given."""
        if method is not None and method not in self.dynamics.schemes:
            raise ValueError(f"method is {method!r}, but this model takes {', '.join(self.dynamics.schemes)}.")
        hours = self.stepping.hours if dt is None else float(parse_duration(dt, "dt") / HOUR)
        if hours <= 0:
            raise ValueError(f"dt is {dt!r}, but must be at least one second.")
        return Stepping(method or self.stepping.method, hours)

    def starts(self, initial: xr.Dataset) -> list[Start]:
        """One start for each trajectory and time of `initial`, with time varying fastest."""
        values, times = self.layout.read(initial), times_of(initial)
        names = np.atleast_1d(initial["trajectory"]) if "trajectory" in (*initial.coords, *initial.dims) else [""]
        starts = [
            Start(run[:, index], time, str(name))
            for name, run in zip(names, values, strict=True)
            for index, time in enumerate(times)
        ]
        self._check_plausible(starts, initial)
        return starts

    def climate(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The training period's mean and standard deviation in physical units, each (channel, y, x), on the CPU."""
        return self.dynamics.normaliser.climate_mean.cpu(), self.dynamics.normaliser.climate_std.cpu()

    def _check_plausible(self, starts: list[Start], initial: xr.Dataset) -> None:
        """Catch values in another unit, which attributes cannot do if they are absent or wrong."""
        mean, spread = self.climate()[0].double().numpy(), climate_spread(self.dynamics).cpu().numpy()
        for start in starts:
            distances = np.sqrt(np.square(start.states - mean).mean((-2, -1)).max(0)) / spread
            if distances[worst := distances.argmax()] > IMPLAUSIBLE:
                message = (
                    f"{self.layout.channels[worst]!r} at {show_time(start.time)} lies {distances[worst]:.0f} standard "
                    f"deviations from the training data: its mean is {start.states[:, worst].mean():.4g}, and theirs "
                    f"{mean[worst].mean():.4g}. Check its unit."
                )
                if not (self.layout.units[worst] and self.layout.units_in(initial)[worst]):
                    raise ValueError(message)
                warnings.warn(message, stacklevel=6)
                return
