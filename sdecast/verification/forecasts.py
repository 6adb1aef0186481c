"""The two things that can be scored, behind one interface: a model, and a dataset of forecasts."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..config.checks import check_count, check_seed
from ..config.stepping import Stepping
from ..config.times import HOUR, Time, parse_time, show_duration, show_span, show_time
from ..data import roles
from ..data.axes import LEAD, at_times, leads_in, times_of
from ..data.fields import fields_of
from ..data.layout import Layout
from ..data.names import identify, locate
from ..forecasting.ensemble import batch_size, check_steps, stream_ensembles
from ..model.model import Model
from .cases import Cases, Leads, model_cases, seen_in_training, verifiable_leads, within
from .climatology import Climatology

NAMES = {
    "time": ("forecast_reference_time", "init_time", "initial_time", "time"),
    LEAD: roles.NAMES["lead"],
    "number": ("number", "realization", "member", "sample"),
}


class ModelForecasts:
    """Forecasts that a model makes from the data as they are needed."""

    def __init__(self, model: Model, data: xr.Dataset, members: int, seed: int, stepping: Stepping):
        check_count("members", members, least=2)
        check_seed(seed)
        self.model, self.data, self.layout = model, data, model.layout
        self.members, self.seed, self.stepping = members, seed, stepping
        self.group_size = max(1, batch_size(model.dynamics.device, model.layout.shape) // members)
        self.attrs: dict[str, Any] = {"seed": seed, "method": stepping.method, "dt_hours": stepping.hours}
        self._starts = functools.lru_cache(1)(lambda time: model.starts(at_times(data, np.array([time]))))

    def cases(self, leads: Leads | None, period: str, start: Time | None, end: Time | None, most: int) -> Cases:
        cases = model_cases(self.model, self.data, leads, period, start, end, most)
        check_steps(cases.leads, self.stepping)
        return cases

    def overlap(self, cases: Cases) -> tuple[np.ndarray, np.ndarray]:
        """The times that scoring reads and the model was trained on, and those that it was validated on."""
        times = cases.times_read()
        times = times[seen_in_training(self.model, self.data, times)]
        validated = (self.model.split.valid_from <= times) & (times < self.model.split.test_from)
        return times[~validated], times[validated]

    def climatology(self, cases: Cases) -> Climatology:
        return Climatology(self.data, self.layout, self.model.split.valid_from, self.model.climate())

    def stream(self, runs: np.ndarray, times: np.ndarray, leads: np.ndarray) -> Iterator[Tensor]:
        """The ensembles of these starts at one lead after another: (start, member, channel, y, x)."""
        starts = [self._starts(time)[run] for run, time in zip(runs, times, strict=True)]
        for fields in stream_ensembles(self.model.dynamics, starts, leads, self.members, self.seed, self.stepping):
            yield fields if fields.is_cuda else fields.cpu()  # Scores are sums in float64, which MPS lacks.


class StoredForecasts:
    """Forecasts in WeatherBench 2's or ECMWF's conventions, read one start and lead at a time."""

    group_size = 1

    def __init__(self, forecasts: xr.Dataset, data: xr.Dataset, variables: Sequence[str] | None):
        self.forecasts = forecasts = standard_forecasts(forecasts)
        self.members = forecasts.sizes.get("number", 1)
        first = self._state(0, 0, 0)
        self.layout = Layout.of(first, variables or _shared_variables(Layout.of(first), data))
        self.data = _matching_runs(data, forecasts)
        self.attrs: dict[str, Any] = {}

    def cases(self, leads: Leads | None, period: str, start: Time | None, end: Time | None, most: int) -> Cases:
        if period != "test":
            raise ValueError(f"Stored forecasts have no {period} period. Choose their initial times by start and end.")
        truth_times, times = np.sort(times_of(self.data)), np.sort(self.forecasts["time"].values)
        times = within(times, times[0] if start is None else start, times[-1] if end is None else end, "The forecasts")
        if not (known := np.isin(times, truth_times)).any():
            raise ValueError(
                f"The data ({show_span(truth_times)}) hold none of the forecasts' initial times ({show_span(times)}). "
                "Give data that cover the forecasts from their start."
            )
        stored = self.forecasts[LEAD].values
        if not (stored > 0 * HOUR).any():
            raise ValueError("The forecasts hold only a lead of zero, which is the initial state and has no score.")
        lead_times = verifiable_leads(leads, stored[stored > 0 * HOUR], times[known], truth_times)
        if len(absent := np.setdiff1d(lead_times, stored)):
            held = ", ".join(map(show_duration, np.sort(stored)[:12])) + ", ..." * (len(stored) > 12)
            raise ValueError(f"The forecasts have no lead of {show_duration(absent[0])}. They have {held}.")
        return Cases.choose(self.forecasts.sizes.get("trajectory", 1), times[known], lead_times, truth_times, most)

    def overlap(self, cases: Cases) -> tuple[np.ndarray, np.ndarray]:
        """Only our own files say where their test period starts, and nominal dates say nothing."""
        times, test_from = cases.times_read(), self.forecasts.attrs.get("test_from")
        if test_from is None or "trajectory" in self.data.coords:
            return times[:0], times[:0]
        return times[times < parse_time(test_from, "The forecasts' attribute test_from")], times[:0]

    def climatology(self, cases: Cases) -> Climatology:
        return Climatology(self.data, self.layout, self.forecasts["time"].values.min(), None)

    def stream(self, runs: np.ndarray, times: np.ndarray, leads: np.ndarray) -> Iterator[Tensor]:
        (run,), (time,), indexes = runs, times, self.forecasts.indexes
        for lead in leads:
            try:
                values = self.layout.read(self._state(run, indexes["time"].get_loc(time), indexes[LEAD].get_loc(lead)))
            except ValueError as error:
                where = f"from {show_time(time)} at lead {show_duration(lead)}"
                raise ValueError(f"The forecast {where} cannot be scored: {error}") from error
            yield torch.from_numpy(values[:, :, 0])

    def _state(self, run: int, time: int, lead: int) -> xr.Dataset:
        chosen = self.forecasts.isel({"trajectory": run, LEAD: lead}, drop=True, missing_dims="ignore")
        return chosen.isel(time=time)


def standard_forecasts(forecasts: xr.Dataset) -> xr.Dataset:
    """The forecasts with the dimensions time (the initial time) and prediction_timedelta, and number if any."""
    found = {
        ours: next((n for n in names if n in forecasts.dims or n in forecasts.coords), None)
        for ours, names in NAMES.items()
    }
    if found["time"] is None or found[LEAD] is None:
        missing = "time" if found["time"] is None else LEAD
        raise ValueError(
            f"These are not forecasts: they have no {'initial time' if missing == 'time' else 'lead time'}, named one "
            f"of {', '.join(NAMES[missing])}. They have {', '.join(map(str, {**forecasts.sizes, **forecasts.coords}))}."
        )
    times, leads = forecasts[found["time"]], forecasts[found[LEAD]]
    leads = leads.copy(data=leads_in(leads))
    if leads.dtype.kind != "m":
        raise ValueError(f"The lead times {found[LEAD]!r} have no unit of time. Give them one, such as units='hours'.")
    initial_times = times_of(xr.Dataset(coords={"time": np.atleast_1d(times)}))
    if "valid_time" in forecasts.coords and (forecasts["valid_time"].variable != times.variable + leads.variable).any():
        raise ValueError(f"valid_time is not {found['time']!r} plus {found[LEAD]!r}, so the initial time is unclear.")
    lead_times = np.atleast_1d(leads).astype("m8[ns]")
    if len(np.unique(lead_times)) < len(lead_times) or np.isnat(lead_times).any() or not leads.size:
        raise ValueError(f"The lead times {found[LEAD]!r} are empty, repeat, or have a missing value.")

    renamed = {theirs: ours for ours, theirs in found.items() if theirs in forecasts.dims and theirs != ours}
    labels = [found["time"], found[LEAD], "time", "valid_time"]
    forecasts = forecasts.drop_vars(labels, errors="ignore").rename(renamed)
    if LEAD in forecasts.dims:
        forecasts = forecasts[[name for name, field in forecasts.data_vars.items() if LEAD in field.dims]]
    forecasts = forecasts.expand_dims([dim for dim in ("time", LEAD) if dim not in forecasts.dims])
    return forecasts.assign_coords({"time": initial_times, LEAD: lead_times})


def _shared_variables(layout: Layout, data: xr.Dataset) -> list[str]:
    """The names of those of the forecasts' variables, or of their levels, that the data hold too."""
    fields, names, lacking = fields_of(data), [], []
    for variable in layout.variables:
        held = [locate(fields, variable.name, level) is not None for level in variable.levels or [None]]
        lacking += [channel for channel, found in zip(variable.channels, held, strict=True) if not found]
        levels = [f"{identify(variable.name)[0]}{level:g}hPa" for level in compress(variable.levels, held)]
        names += [variable.name] if all(held) else levels
    if not names:
        raise ValueError(
            f"The forecasts hold {', '.join(layout.channels)}, and the data {', '.join(fields)}: nothing is in both."
        )
    if lacking:
        warnings.warn(f"The data lack {', '.join(lacking)}, whose forecasts are not scored.", stacklevel=4)
    return names


def _matching_runs(data: xr.Dataset, forecasts: xr.Dataset) -> xr.Dataset:
    """The data's trajectories in the order of the forecasts'."""
    ours, theirs = (
        np.atleast_1d(each["trajectory"]) if "trajectory" in (*each.dims, *each.coords) else None
        for each in (data, forecasts)
    )
    if ours is None or theirs is None:
        if max(data.sizes.get("trajectory", 1), forecasts.sizes.get("trajectory", 1)) > 1:
            raise ValueError("Either the forecasts or the data have several trajectories, but not both. Select one.")
        return data
    if len(absent := np.setdiff1d(theirs, ours)):
        raise ValueError(f"The forecasts start from trajectory {absent[0]}, which the data lack.")
    return data.sel(trajectory=theirs) if "trajectory" in data.dims else data
